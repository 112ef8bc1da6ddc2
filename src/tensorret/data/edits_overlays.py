"""Things drawn over or around a photo. One seed is one design, whichever photo it is put on."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_WORDS = (
    "when", "you", "finally", "see", "the", "whole", "city", "from", "above", "and", "nobody", "believes",
    "it", "was", "taken", "on", "monday", "breaking", "news", "live", "tonight", "best", "summer", "ever",
    "wait", "for", "this", "one", "weekend", "plans", "never", "again",
)  # fmt: skip
_BRANDS = ("PhotoVault", "StockHarbor", "PixMarket", "ImageDepot", "DailyLens", "SnapWire", "FrameBank")


def caption(image: Image.Image, design: np.random.Generator) -> Image.Image:
    """Large outlined lines at the top and the bottom, or a news banner."""
    image = image.copy()
    pen, (width, height) = ImageDraw.Draw(image), image.size
    top, bottom = _phrase(design, 4).upper(), _phrase(design, 4).upper()
    if design.random() < 0.6:
        for text, y, anchor in ((top, 0.03, "mt"), (bottom, 0.97, "mb")):
            font = _font(text, 0.94 * width, 0.16 * height)
            stroke = max(1, round(font.size / 14))
            pen.text((width / 2, y * height), text, "white", font, anchor, stroke_width=stroke, stroke_fill=0)
    else:
        small = _phrase(design, 9)
        pen.rectangle((0, 0.72 * height, width, 0.88 * height), _colour(design))
        pen.rectangle((0, 0.88 * height, width, height), "white")
        pen.text((0.03 * width, 0.8 * height), top, "white", _font(top, 0.9 * width, 0.12 * height), "lm")
        pen.text(
            (0.03 * width, 0.94 * height), small, "black", _font(small, 0.9 * width, 0.08 * height), "lm"
        )
    return image


def watermark(image: Image.Image, design: np.random.Generator) -> Image.Image:
    """An agency's translucent name, tiled at a slant over the whole picture."""
    side = max(image.size)
    text, opacity = f"© {design.choice(_BRANDS)}", int(design.integers(110, 180))
    step = side * design.uniform(0.28, 0.45)
    font = _font(text, 0.85 * step, step)
    layer = Image.new("LA", (side * 3 // 2, side * 3 // 2))
    pen = ImageDraw.Draw(layer)
    for row, y in enumerate(np.arange(0, layer.height, step / 2)):
        for x in np.arange(-(row % 2) * step / 2, layer.width, step):
            pen.text((x, y), text, (255, opacity), font, stroke_width=1, stroke_fill=(60, opacity))
    layer = layer.rotate(design.uniform(-35, 35), Image.Resampling.BILINEAR)
    image = image.copy()
    image.paste(layer, ((image.width - layer.width) // 2, (image.height - layer.height) // 2), layer)
    return image


def logo(image: Image.Image, design: np.random.Generator) -> Image.Image:
    """An opaque badge with plenty of corners, in a corner of the picture."""
    badge = Image.new("RGBA", (400, 400))
    pen = ImageDraw.Draw(badge)
    pen.rounded_rectangle((0, 0, 399, 399), 60, _colour(design), "white", 10)
    for _ in range(9):
        pen.polygon(
            design.uniform((40, 30), (360, 280), (3, 2)).ravel().tolist(), _colour(design, 256), "white"
        )
    name = str(design.choice(_BRANDS))
    pen.text((200, 335), name, "white", _font(name, 340, 90), "mm")
    side = max(1, round(min(image.size) * design.uniform(0.28, 0.4)))
    badge, margin = badge.resize((side, side), Image.Resampling.LANCZOS), side // 10
    x, y = (int(design.choice([margin, extent - side - margin])) for extent in image.size)
    image = image.copy()
    image.paste(badge, (x, y), badge)
    return image


def pattern(image: Image.Image, design: np.random.Generator) -> Image.Image:
    """Stickers and scribbles over about a fifth of the picture."""
    image = image.copy()
    pen, size = ImageDraw.Draw(image), np.array(image.size)
    for _ in range(12):
        x, y = design.random(2) * size
        radius = max(1, design.uniform(0.05, 0.11) * size.min())
        sides, turn = int(design.integers(3, 9)), int(design.integers(360))
        pen.regular_polygon((x, y, float(radius)), sides, turn, _colour(design, 256), "black")
    for _ in range(4):
        path = (design.random((4, 2)) * size).ravel().tolist()
        pen.line(path, _colour(design, 256), max(1, int(size.min()) // 90))
    return image


def screenshot(image: Image.Image, design: np.random.Generator) -> Image.Image:
    """The photo as a post in an app, among bars, icons and lines of text."""
    width, height = (600, 1024) if design.random() < 0.5 else (1024, 720)
    paper, ink = ("#16181c", "#e7e9ea") if design.random() < 0.4 else ("white", "#14171a")
    page = Image.new("RGB", (width, height), paper)
    pen, accent = ImageDraw.Draw(page), _colour(design)
    text, title = ImageFont.load_default(19), ImageFont.load_default(32)
    pen.rectangle((0, 0, width, 64), accent)
    pen.text((20, 32), str(design.choice(_BRANDS)), "white", title, "lm")
    pen.text((width - 20, 32), f"{design.integers(10, 24)}:{design.integers(10, 60)}", "white", text, "rm")
    pen.ellipse((20, 78, 68, 126), _colour(design, 256))
    pen.text((82, 102), _phrase(design, 3).title(), ink, text, "lm")
    left, right, top, bottom = (0, width, 140, 740) if width < height else (20, 700, 140, 600)
    for y in range(bottom + 16, height - 70, 30):
        pen.text((20, y), _phrase(design, 9), ink, text)
    for y in range(90, bottom, 36) if right < width else ():
        pen.text((right + 24, y), _phrase(design, 4), ink, text)
    for i in range(5):
        pen.regular_polygon((width * (i + 0.5) / 5, height - 32, 18), i + 3, 0, accent, ink)
    scale = min((right - left) / image.width, (bottom - top) / image.height)
    photo = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    page.paste(photo, ((left + right - photo.width) // 2, (top + bottom - photo.height) // 2))
    return page


OVERLAYS = {overlay.__name__: overlay for overlay in (caption, watermark, logo, pattern, screenshot)}


def _phrase(design: np.random.Generator, words: int) -> str:
    return " ".join(design.choice(_WORDS, words, replace=False))


def _colour(design: np.random.Generator, below: int = 170) -> tuple[int, ...]:
    return tuple(design.integers(0, below, 3).tolist())


def _font(text: str, width: float, height: float) -> ImageFont.FreeTypeFont:
    """Pillow's own font, which is the same on every machine, as large as fits."""
    font = ImageFont.load_default(100)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font.font_variant(size=max(4, min(height, 100 * width / font.getlength(text))))

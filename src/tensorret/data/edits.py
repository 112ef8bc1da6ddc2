"""The edits that turn a photo into a copy. Each takes and returns an RGB image."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from tensorret.data.edits_overlays import OVERLAYS

SEVERAL = "several"
BICUBIC = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class Props:
    """What an edit draws on.

    Attributes:
        backdrop: Loads an unrelated photo.
        design: Seeds the overlays. Images with the same value share their watermark, logo and so on.
    """

    random: np.random.Generator
    backdrop: Callable[[], Image.Image]
    design: Sequence[int]


Edit = Callable[[Image.Image, Props], Image.Image]


def jpeg(image: Image.Image, props: Props, quality: int = 5) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def thumbnail(image: Image.Image, props: Props, side: int = 160) -> Image.Image:
    return _resized(image, *[min(1, side / max(image.size))] * 2)


def blur(image: Image.Image, props: Props) -> Image.Image:
    """A Gaussian of 4 to 7 pixels on a side of 1,024."""
    return image.filter(ImageFilter.GaussianBlur(max(image.size) * props.random.uniform(0.004, 0.007)))


def crop(image: Image.Image, props: Props, area: float = 0.15) -> Image.Image:
    """Anywhere in the picture, be that only sky."""
    shape = props.random.uniform(0.8, 1.25)
    size = np.array(image.size)
    part = np.clip((size * area**0.5 * (shape, 1 / shape)).round(), 1, size).astype(int)
    x, y = props.random.integers(0, size - part + 1)
    return image.crop((int(x), int(y), int(x + part[0]), int(y + part[1])))


def zoom(image: Image.Image, props: Props) -> Image.Image:
    """Into the middle by 1.5 to 2.5 times, at the same size in pixels."""
    margin = (1 - 1 / props.random.uniform(1.5, 2.5)) / 2
    width, height = image.size
    box = (margin * width, margin * height, (1 - margin) * width, (1 - margin) * height)
    return image.resize(image.size, BICUBIC, box)


def mirror(image: Image.Image, props: Props) -> Image.Image:
    return ImageOps.mirror(image)


def rotation(image: Image.Image, props: Props) -> Image.Image:
    """By a right angle a quarter of the time, and otherwise by any, with or without losing the corners."""
    if props.random.random() < 0.25:
        return image.rotate(90 * int(props.random.integers(1, 4)), expand=True)
    expand, fill = props.random.random() < 0.5, str(props.random.choice(["black", "white"]))
    return image.rotate(props.random.uniform(5, 355), BICUBIC, expand, fillcolor=fill)


def aspect(image: Image.Image, props: Props) -> Image.Image:
    """One side squeezed to between a half and 0.7."""
    return _resized(image, *props.random.permutation([1, props.random.uniform(0.5, 0.7)]))


def viewpoint(image: Image.Image, props: Props) -> Image.Image:
    return _projected(image, Image.new("RGB", image.size), props.random.uniform(0, 0.25, (4, 2)))


def grey(image: Image.Image, props: Props) -> Image.Image:
    return ImageEnhance.Contrast(image.convert("L")).enhance(props.random.uniform(0.5, 1.5)).convert("RGB")


def dark(image: Image.Image, props: Props) -> Image.Image:
    return _toned(image, props.random.uniform(0.2, 0.35), props.random.uniform(1, 1.5))


def blown_out(image: Image.Image, props: Props) -> Image.Image:
    return _toned(image, props.random.uniform(2, 3), 1)


def inset(image: Image.Image, props: Props) -> Image.Image:
    """Pasted into another photo, at 25 to 40% of that one's long side."""
    canvas = props.backdrop()
    side = min(max(canvas.size) * props.random.uniform(0.25, 0.4), min(canvas.size))
    small = _resized(image, *[side / max(image.size)] * 2)
    x, y = props.random.integers(0, np.subtract(canvas.size, small.size) + 1)
    canvas.paste(small, (int(x), int(y)))
    return canvas


def camcording(image: Image.Image, props: Props) -> Image.Image:
    """Filmed off a screen in a dim room: perspective, a curved lens, moiré, glare, shake and noise."""
    import cv2

    random = props.random
    screen = ImageOps.expand(image, max(image.size) // 40, (12, 12, 14))
    room = _toned(ImageOps.fit(props.backdrop(), screen.size), 0.35, 1)
    shot = thumbnail(_projected(screen, room, random.uniform(0.02, 0.18, (4, 2))), props, 720)
    width, height = shot.size
    x, y = np.meshgrid(*(np.linspace(-1, 1, side, dtype=np.float32) for side in shot.size))
    radius = (x**2 + y**2) / 2
    bend = 1 + random.uniform(0.02, 0.06) * (radius - 0.5)
    columns, rows = (x * bend + 1) * (width - 1) / 2, (y * bend + 1) * (height - 1) / 2
    pixels = cv2.remap(np.asarray(shot), columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    light = (pixels / 255) ** random.uniform(0.7, 1.4) * random.uniform(0.8, 1.15, 3)
    across, down = random.uniform(40, 160, 2)
    moire = random.uniform(0.03, 0.08) * np.sin(across * x + down * y + 25 * radius)
    flicker = random.uniform(0.03, 0.1) * np.sin(random.uniform(4, 12) * y + random.uniform(0, 6))
    glare_x, glare_y = random.uniform(-0.7, 0.7, 2)
    glare = random.uniform(0.15, 0.4) * np.exp(-((x - glare_x) ** 2 + (y - glare_y) ** 2) / 0.15)
    light = light * ((1 + moire + flicker) * (1 - 0.35 * radius))[..., None] + glare[..., None] + 0.04
    shaken = cv2.blur(light, (5, 1) if random.random() < 0.5 else (1, 5))
    soft = cv2.GaussianBlur(shaken, (0, 0), random.uniform(0.6, 1.3))
    light = soft + random.normal(0, random.uniform(0.01, 0.03), light.shape)
    filmed = Image.fromarray((light.clip(0, 1) * 255).round().astype(np.uint8))
    return jpeg(filmed, props, int(random.integers(35, 65)))


def repost(image: Image.Image, props: Props) -> Image.Image:
    """Five or six milder edits in a row, as a picture gathers them on its way round the web."""
    random = props.random
    image = crop(image, props, random.uniform(0.4, 0.8))
    image = mirror(image, props) if random.random() < 0.5 else image
    image = _toned(image, random.uniform(0.7, 1.4), random.uniform(0.7, 1.4))
    image = EDITS[str(random.choice(["caption", "watermark", "logo", "screenshot"]))](image, props)
    return jpeg(thumbnail(image, props, int(random.integers(320, 640))), props, int(random.integers(20, 50)))


def _overlay(name: str) -> Edit:
    return lambda image, props: OVERLAYS[name](image, np.random.default_rng([*props.design, *name.encode()]))


_PLAIN: tuple[Edit, ...] = (
    *(jpeg, thumbnail, blur, crop, zoom, mirror, rotation, aspect, viewpoint),
    *(grey, dark, blown_out, inset, camcording, repost),
)
EDITS = {edit.__name__: edit for edit in _PLAIN} | {name: _overlay(name) for name in OVERLAYS}
EDIT_NAMES = (*EDITS, SEVERAL)

_FAMILIES = (
    ("crop", "zoom", "aspect", "viewpoint"),
    ("mirror", "rotation"),
    ("grey", "dark", "blown_out"),
    ("caption", "watermark", "logo", "inset"),
    ("jpeg", "thumbnail", "blur"),
)


def steps_of(name: str, random: np.random.Generator) -> tuple[str, ...]:
    """The edits that a name stands for. `several` is two or three of different kinds, at full strength."""
    if name != SEVERAL:
        return (name,)
    families = sorted(random.choice(len(_FAMILIES), random.integers(2, 4), replace=False))
    return tuple(str(random.choice(_FAMILIES[family])) for family in families)


def _resized(image: Image.Image, across: float, down: float) -> Image.Image:
    size = max(1, round(image.width * across)), max(1, round(image.height * down))
    return image.resize(size, Image.Resampling.LANCZOS)


def _toned(image: Image.Image, gain: float, gamma: float) -> Image.Image:
    return image.point([min(255, round(255 * gain * (level / 255) ** gamma)) for level in range(256)] * 3)


def _projected(image: Image.Image, canvas: Image.Image, inward: np.ndarray) -> Image.Image:
    """Draw an image on a canvas of its size, with its corners moved inward by [4, 2] shares of the sides."""
    import cv2

    unit = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    corners, moved = ((points * image.size).astype(np.float32) for points in (unit, abs(unit - inward)))
    backward = cv2.getPerspectiveTransform(moved, corners).ravel()[:8].tolist()
    warped = image.convert("RGBA").transform(image.size, Image.Transform.PERSPECTIVE, backward, BICUBIC)
    canvas.paste(warped, mask=warped)
    return canvas

"""Reading the tables that users bring: candidates, boxes and lists of names."""

import csv
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tensorret.core.errors import TensorretError
from tensorret.core.features import Box

HEADER_LINES = 30  # how far down a header may stand

_DELIMITERS = ",;\t|"
_TREC_ESCAPE = re.compile("%(?:20|09|25|C2%A0|E2%80%AF|E3%80%80)")  # white space, and the sign itself
_IMAGE = ("image", "imagename", "imagepath", "imageid", "filename", "filepath", "file", "path", "name")
_CANDIDATE_COLUMNS = {
    "query": ("query", "queryimage", "queryname", "querypath", "queryid", "qid"),
    "image": ("image", "candidate", "reference", "referenceid", "result", "docid", *_IMAGE),
    "rank": ("rank",),
    "score": ("score", "similarity"),
    "distance": ("distance", "dist"),
}
_BOX_COLUMNS = {
    "image": (*_IMAGE, "query"),
    "x1": ("x1", "xmin", "left", "x"),
    "y1": ("y1", "ymin", "top", "y"),
    "x2": ("x2", "xmax", "right"),
    "y2": ("y2", "ymax", "bottom"),
    "width": ("width", "w"),
    "height": ("height", "h"),
}

Lines = Iterator[tuple[int, str]]


class Candidate(NamedTuple):
    """One row of a shortlist. Among a query's rows, a lower `order` is better."""

    query: str
    image: str
    order: float
    line: int


def read_candidates(path: str | os.PathLike[str]) -> Iterator[Candidate]:
    """Stream a table with `query`, `image` and maybe `rank`, `score` or `distance`, or a TREC run."""
    head, rest = _head(path)
    layout = _find_header(path, head, _CANDIDATE_COLUMNS, lambda found: {"query", "image"} <= found)
    if layout is None:
        if not any(map(_is_trec, (text for _, text in head))):
            raise _no_header(path, head, "query,image and optionally rank or score, or give a TREC run")
        yield from _read_trec(path, itertools.chain(head, rest))
        return
    key = next((key for key in ("rank", "score", "distance") if key in layout.columns), None)
    for row in layout.rows(itertools.chain(head, rest)):
        order = row.line if key is None else row.number(key)
        yield Candidate(row.name("query"), row.name("image"), -order if key == "score" else order, row.line)


def read_boxes(path: str | os.PathLike[str]) -> dict[str, Box]:
    """Read `image,x1,y1,x2,y2`, with or without that header, or `image,x,y,width,height` with one."""
    head, rest = _head(path)
    corner = {"image", "x1", "y1"}
    layout = _find_header(
        path,
        head,
        _BOX_COLUMNS,
        lambda found: corner < found and ({"x2", "y2"} < found or {"width", "height"} < found),
    ) or _bare_boxes(path, head)
    boxes: dict[str, Box] = {}
    for row in layout.rows(itertools.chain(head, rest)):
        name, x1, y1 = row.name("image"), row.number("x1"), row.number("y1")
        if {"x2", "y2"} <= layout.columns.keys():
            box = (x1, y1, row.number("x2"), row.number("y2"))
        else:
            box = (x1, y1, x1 + row.number("width"), y1 + row.number("height"))
        if box[2] <= x1 or box[3] <= y1:
            raise _mistake(path, row.line, "the box is empty. It needs x1 < x2 and y1 < y2")
        if boxes.setdefault(name, box) != box:
            raise _mistake(path, row.line, f"{name} already has another box. Keep one for each image")
    return boxes


def read_names(path: str | os.PathLike[str]) -> list[str]:
    """Read one name a line, without repeats. Blank lines, `#` comments and a header are passed over."""
    return list(read_name_lines(path))


def read_name_lines(path: str | os.PathLike[str]) -> dict[str, int]:
    """The same names, each with the line on which it first stands."""
    titles = {*_IMAGE, *_CANDIDATE_COLUMNS["query"], "queries", "images"}
    names: dict[str, int] = {}
    for line, text in _lines(path):
        text = text.strip().rstrip(_DELIMITERS)
        name = clean_name(text[1:-1].replace('""', '"') if re.fullmatch('".*"', text) else text)
        if _title(name) in titles and not any("." in earlier for earlier in names):
            names.clear()  # what stands above a header is a title
        elif name and not name.startswith("# ") and _title(name) not in titles:
            names.setdefault(name, line)
    return names


def clean_name(text: str) -> str:
    """A path from a table, as `find_images` would name it."""
    return text.strip().replace("\\", "/").removeprefix("./")


@dataclass(frozen=True)
class _Layout:
    """Where a table's columns stand. Its rows follow line `header`."""

    path: str | os.PathLike[str]
    header: int
    delimiter: str
    columns: Mapping[str, int]
    titles: list[str]

    def rows(self, lines: Lines) -> Iterator["_Row"]:
        reader = csv.reader(
            (text for line, text in lines if line > self.header),
            delimiter=self.delimiter,
            skipinitialspace=True,
        )
        width, line = len(self.titles), self.header + 1
        try:
            for cells in reader:
                if self.header + reader.line_num > line:
                    raise _mistake(self.path, line, "a quotation mark is not closed on this line")
                if len(cells) > width and "".join(cells[width:]).strip():
                    cause = (
                        f"{len(cells)} values for {width} columns. Quote those that hold {self.delimiter!r}"
                    )
                    raise _mistake(self.path, line, cause)
                # The header recurs where files were joined.
                if "".join(cells).strip() and cells != self.titles and not _is_comment(cells):
                    yield _Row(self, cells, line)
                line += 1
        except csv.Error as error:
            raise _mistake(self.path, line, f"{error}. Check its quotation marks") from None


class _Row(NamedTuple):
    layout: _Layout
    cells: list[str]
    line: int

    def text(self, column: str) -> str:
        place = self.layout.columns[column]
        if place >= len(self.cells) or not (text := self.cells[place].strip()):
            raise _mistake(self.layout.path, self.line, f"no {column} is given. Fill it in or remove the row")
        return text

    def name(self, column: str) -> str:
        return clean_name(self.text(column))

    def number(self, column: str) -> float:
        text = self.text(column)
        if "," in text and self.layout.delimiter != ";" and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
            cause = f"the comma in {column} '{text}' could mark decimals or thousands. Write it without one"
            raise _mistake(self.layout.path, self.line, cause)
        return _number(self.layout.path, self.line, column, text)


def _number(path: str | os.PathLike[str], line: int, column: str, text: str) -> float:
    value = _parsed(text)
    if not math.isfinite(value):
        raise _mistake(path, line, f"{column} is '{text}'. It must be a finite number")
    return value


def _parsed(text: str) -> float:
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan


def _lines(path: str | os.PathLike[str]) -> Lines:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            yield from enumerate(file, 1)
    except OSError as error:
        raise TensorretError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise TensorretError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8').") from None


def _head(path: str | os.PathLike[str]) -> tuple[list[tuple[int, str]], Lines]:
    lines = _lines(path)
    return list(itertools.islice(lines, HEADER_LINES)), lines


def _splits(head: list[tuple[int, str]]) -> Iterator[tuple[int, str, list[str]]]:
    for (line, text), delimiter in itertools.product(head, _DELIMITERS):
        yield line, delimiter, next(csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True))


def _find_header(
    path: str | os.PathLike[str],
    head: list[tuple[int, str]],
    known: Mapping[str, tuple[str, ...]],
    enough: Callable[[set[str]], bool],
) -> _Layout | None:
    for line, delimiter, cells in _splits(head):
        titles = [_title(cell) for cell in cells]
        found = {key: [name for name in names if name in titles] for key, names in known.items()}
        found = {key: names for key, names in found.items() if names}
        if enough(set(found)):
            if twice := [names[0] for names in found.values() if titles.count(names[0]) > 1]:
                raise _mistake(path, line, f"two columns are called {twice[0]}. Rename one")
            return _Layout(path, line, delimiter, {k: titles.index(v[0]) for k, v in found.items()}, cells)
    return None


def _bare_boxes(path: str | os.PathLike[str], head: list[tuple[int, str]]) -> _Layout:
    titles = ["image", "x1", "y1", "x2", "y2"]
    for line, delimiter, cells in _splits(head):
        if len(cells) == len(titles) and "".join(cells).strip():
            if any(math.isfinite(_parsed(cell)) for cell in cells[1:]):
                return _Layout(path, line - 1, delimiter, {key: i for i, key in enumerate(titles)}, titles)
            if all(cells):  # a header of unknown names, whose columns may mean anything
                break
    raise _no_header(path, head, ",".join(titles))


def _is_trec(text: str) -> bool:
    fields = text.split()
    return len(fields) == 6 and fields[1].upper() in ("Q0", "0") and fields[3].isdigit()


def _read_trec(path: str | os.PathLike[str], lines: Lines) -> Iterator[Candidate]:
    """As in trec_eval, the score decides and the rank does not."""
    for line, text in lines:
        if _is_trec(text):
            query, _, image, _, score, _ = (
                _TREC_ESCAPE.sub(lambda m: unquote(m[0]), f) for f in text.split()
            )
            yield Candidate(clean_name(query), clean_name(image), -_number(path, line, "score", score), line)
        elif text.strip() and not text.startswith("#"):
            raise _mistake(path, line, "a line of a TREC run must read: query Q0 image rank score tag")


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not "".join(cells[1:]).strip()


def _title(cell: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", cell.lower())


def _no_header(path: str | os.PathLike[str], head: list[tuple[int, str]], wanted: str) -> TensorretError:
    for line, text in head:
        if text.strip():
            return _mistake(path, line, f"{text.strip()[:60]!r} is not a known header. Start with {wanted}")
    return TensorretError(f"{path} is empty. Start it with {wanted}.")


def _mistake(path: str | os.PathLike[str], line: int, cause: str) -> TensorretError:
    return TensorretError(f"{path}, line {line}: {cause}.")

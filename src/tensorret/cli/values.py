"""Turning typed text into values, and checking values against the type of their key.

Hydra's grammar would stumble over ordinary paths, and make a number of a folder named 2024. So the
text of a key that takes a path or a name is read as it stands, and only other keys go through it.
"""

import os
import re
import types
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from tensorret.cli.arguments import typed_path
from tensorret.core.errors import TensorretError

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "a name", Path: "a path"}


def read_values(key: str, text: str, hint: Any, sweep: bool) -> list[Any]:
    """The values that `key=text` asks for: one, or under `-m` one for each run."""
    if not text:
        raise TensorretError(f"{key}= has no value. Give it one, with no space after the equals sign.")
    if text == "null":
        return [None]
    if takes(hint, Path, str):
        many = takes_many(hint)
        parts = _swept(text, many) if sweep and key != "output" else [text]
        return [escaped(_several(part) if many else _unquoted(part)) for part in parts]
    if takes_many(hint) and not sweep and not text.startswith(("[", "$")):
        text = f"[{text}]"
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if not override.is_sweep_override():
            return [override.value()]
        if not sweep:
            raise TensorretError(f"{key}={text} lists several values. Add -m to run once for each.")
        return [read_values(key, each, hint, False)[0] for each in override.sweep_string_iterator()]
    except HydraException:
        if takes(hint, int, float, bool):
            raise TensorretError(f"{key} must be {_describe(hint)}, not '{text}'.") from None
        return [escaped(text)]  # a stage's setting may be a path too


def escaped(value: Any) -> Any:
    """Plain values in the form from which OmegaConf reads them back: paths as text, `${` as itself."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    if isinstance(value, str | Path):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return value


def checked(key: str, value: Any, hint: Any) -> Any:
    """A config's value as the type of its key. Paths become absolute."""
    try:
        return _converted(value, hint)
    except TypeError:
        shown = "null" if value is None else repr(value)
        raise TensorretError(f"{key} must be {_describe(hint)}, not {shown}.") from None


def takes(hint: Any, *kinds: type) -> bool:
    """Whether a type hint mentions one of the given types."""
    return hint in kinds or any(takes(part, *kinds) for part in typing.get_args(hint))


def takes_many(hint: Any) -> bool:
    return any(typing.get_origin(option) in (list, tuple, Sequence) for option in _options(hint))


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)


def _converted(value: Any, hint: Any) -> Any:
    for option in _options(hint):
        with suppress(TypeError):
            return _as(value, option)
    raise TypeError


def _as(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (list, tuple, Sequence) and value is not None:
        items = value if isinstance(value, list | tuple) else [value]
        if origin is tuple and parts[-1] is not Ellipsis and len(items) != len(parts):
            raise TypeError
        return (tuple if origin is tuple else list)(_converted(item, parts[0]) for item in items)
    if origin is typing.Literal and value in parts:
        return value
    if kind in (Path, str) and (isinstance(value, Path) or type(value) in (str, int)):
        return typed_path(str(value)) if kind is Path else str(value)
    if kind is Any or type(value) is (origin or kind):
        return value
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # as in 1e5
        return int(value)
    raise TypeError


def _describe(hint: Any) -> str:
    def nouns() -> Iterator[str]:
        for option in _options(hint):
            origin, parts = typing.get_origin(option), typing.get_args(option)
            if origin is typing.Literal:
                yield from map(str, parts)
            elif origin is tuple and parts[-1] is not Ellipsis:
                yield f"a list of {len(parts)}, each {_describe(parts[0])}"
            elif origin in (list, tuple, Sequence):
                yield f"a list, each item {_describe(parts[0])}"
            elif option is not type(None):
                yield _NOUNS.get(option, str(option))

    return " or ".join(nouns())


def _exists(text: str) -> bool:
    return bool(text) and os.path.lexists(typed_path(text))


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(r"""(['"])((?:\\\1|(?!\1).)+)\1""", text, re.DOTALL)
    return quoted[2].replace(f"\\{quoted[1]}", quoted[1]) if quoted and not _exists(text) else text


def _several(text: str) -> list[str]:
    """One path, or several as `[a,b]`, or as `a,b` where each of those exists."""
    if _exists(text):
        return [text]
    if text.startswith("[") and text.endswith("]"):
        with suppress(yaml.YAMLError):
            listed = yaml.load(text, yaml.BaseLoader)  # which knows quotes, and makes no numbers
            if isinstance(listed, list) and all(isinstance(item, str) for item in listed):
                return listed
        return [part.strip() for part in text[1:-1].split(",")]
    return text.split(",") if all(map(_exists, text.split(","))) else [_unquoted(text)]


def _swept(text: str, many: bool) -> list[str]:
    """Under `-m`, commas part the runs, except within the name of a file that exists or within a list."""
    if _exists(text) or _unquoted(text) != text:
        return [text]
    return re.split(r"(?<=\]),(?=\[)", text) if many and text.startswith("[") else text.split(",")

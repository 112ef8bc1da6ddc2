"""Reading a pickle of plain data without running anything that it asks for."""

import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorret.core.errors import TensorretError


def read_plain_pickle(path: Path) -> Any:
    """Load dicts, lists, strings and numbers. A NumPy array of numbers comes back as a flat iterable."""
    try:
        return _Restricted(io.BytesIO(path.read_bytes())).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise TensorretError(f"{path} is not a pickle of plain data: {error}. Get it again.") from None


class _Kind:
    """Stands in for a dtype. NumPy's own would accept a state that turns bytes into object pointers."""

    def __init__(self, code: str, *flags: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "iuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Numbers:
    """Stands in for an array."""

    def __init__(self, data: bytes = b"", kind: _Kind | None = None, *layout: object) -> None:
        self.values = np.frombuffer(data, kind.dtype).tolist() if kind else []

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.values = _Numbers(state[4], state[2]).values

    def __iter__(self) -> Iterator[float]:
        return iter(self.values)


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": _Kind,
            "numpy.ndarray": _Numbers,
            "numpy._reconstruct": lambda *shape: _Numbers(),
            "numpy._frombuffer": _Numbers,
            "numpy.scalar": lambda kind, data: _Numbers(data, kind).values[0],
            # Protocol 2 spells bytes in these two ways.
            "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
            "__builtin__.bytes": lambda: b"",
        }
        if (key := f"{module.partition('.')[0]}.{name}") not in stand_ins:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return stand_ins[key]

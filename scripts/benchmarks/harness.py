"""Timing contenders side by side. A suite is a module whose `run(setting)` yields `Race`s."""

import ctypes
import gc
import importlib.util
import re
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from workers import Finished

OURS = "tensorret"


@dataclass(frozen=True)
class Setting:
    """What every suite is given.

    Attributes:
        data: Holds `oxford-dev`, `affine-dev`, `categories-dev` and `grabcut`.
        quick: Use tiny inputs, to check that the suite runs.
    """

    data: Path
    device: torch.device
    quick: bool = False


@dataclass(frozen=True)
class Timing:
    """Seconds for one unit of work in each round, the peak memory, and any accuracy.

    The peak is that above the start of a call, or that of a whole process; 0 where it was not measured.
    """

    seconds: list[float]
    peak_bytes: int = 0
    accuracy: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Race:
    """One piece of work, timed for `OURS` and its peers.

    Attributes:
        target: The speed-up that is aimed for, over the fastest of `rivals`.
        rivals: The peers that the target is about; by default all.
        limit: The seconds for one unit that are aimed for.
        absent: Peers that are not installed.
    """

    work: str
    unit: str
    timings: dict[str, Timing] = field(default_factory=dict)
    target: float | None = None
    rivals: tuple[str, ...] = ()
    limit: float | None = None
    absent: tuple[str, ...] = ()
    note: str = ""


def installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def race(
    work: str,
    contenders: Mapping[str, Callable[[], Any] | None],
    *,
    unit: str = "call",
    count: int | Mapping[str, int] = 1,
    rounds: int = 5,
    warm: bool = True,
    target: float | None = None,
    accuracy: Callable[[str, Any], str] | None = None,
    rivals: tuple[str, ...] = (),
    limit: float | None = None,
    note: str = "",
) -> Race:
    """Time the contenders in turns, so that a drift in the machine's speed meets them all alike.

    Args:
        contenders: None stands for an absent peer. One that returns a `Finished` is measured by it.
        count: How many units one call does, for all or by name: a slow peer may be given fewer.
        warm: Call each once before timing.
        accuracy: Describes a contender's result, given its name.
    """
    present = {name: call for name, call in contenders.items() if call is not None}
    seconds: dict[str, list[float]] = {name: [] for name in present}
    peaks, results = dict.fromkeys(present, 0), {}
    for turn in range(-warm, rounds):
        for name, call in present.items():
            results.pop(name, None)
            gc.collect()
            if turn == -warm:
                _release_memory()
            time.sleep(0.05)  # lets the last contender's threads stop spinning
            before = _reset_peak()
            start = time.perf_counter()
            result = results[name] = call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            taken, peak = time.perf_counter() - start, memory("VmHWM") - before
            if isinstance(result, Finished):
                taken, peak = result.seconds, result.peak_bytes
            if turn >= 0:
                seconds[name].append(taken / (count if isinstance(count, int) else count[name]))
            peaks[name] = max(peaks[name], peak)
    notes = {name: accuracy(name, result) if accuracy else "" for name, result in results.items()}
    timings = {name: Timing(seconds[name], peaks[name], notes[name]) for name in present}
    absent = tuple(name for name in contenders if name not in present)
    return Race(work, unit, timings, target, rivals, limit, absent, note)


def memory(kind: str) -> int:
    """Bytes of this process under a name such as `VmHWM`; 0 where the system is not Linux."""
    status = Path("/proc/self/status")
    found = status.exists() and re.search(rf"{kind}:\s+(\d+) kB", status.read_text())
    return int(found[1]) * 1024 if found else 0


def _release_memory() -> None:
    """Memory that the allocator has kept from earlier work would hide a contender's own."""
    with suppress(AttributeError, OSError, TypeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)


def _reset_peak() -> int:
    with suppress(OSError):  # Linux only
        Path("/proc/self/clear_refs").write_text("5")
    return memory("VmHWM")

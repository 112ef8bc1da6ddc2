"""Timing contenders side by side. A suite is a module whose `run(setting)` yields `Race`s."""

import gc
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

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
    """Seconds for one unit of work in each round, the peak memory above the start, and any accuracy."""

    seconds: list[float]
    peak_bytes: int = 0
    accuracy: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Race:
    """One piece of work, timed for `OURS` and its peers, with the speed-up that is aimed for."""

    work: str
    unit: str
    timings: dict[str, Timing] = field(default_factory=dict)
    target: float | None = None


def race(
    work: str,
    contenders: Mapping[str, Callable[[], Any]],
    *,
    unit: str = "call",
    count: int = 1,
    rounds: int = 5,
    warm: bool = True,
    target: float | None = None,
    accuracy: Callable[[str, Any], str] | None = None,
) -> Race:
    """Time the contenders in turns, so that a drift in the machine's speed meets them all alike.

    Args:
        count: How many units one call does.
        warm: Call each once before timing.
        accuracy: Describes a contender's result, given its name.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    peaks, results = dict.fromkeys(contenders, 0), {}
    for turn in range(-warm, rounds):
        for name, call in contenders.items():
            results.pop(name, None)
            gc.collect()
            time.sleep(0.05)  # lets the last contender's threads stop spinning
            before = _reset_peak()
            start = time.perf_counter()
            results[name] = call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            if turn >= 0:
                seconds[name].append((time.perf_counter() - start) / count)
            peaks[name] = max(peaks[name], _peak() - before)
    notes = {name: accuracy(name, result) if accuracy else "" for name, result in results.items()}
    return Race(work, unit, {n: Timing(seconds[n], peaks[n], notes[n]) for n in contenders}, target)


def _reset_peak() -> int:
    with suppress(OSError):  # Linux only
        Path("/proc/self/clear_refs").write_text("5")
    return _peak()


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

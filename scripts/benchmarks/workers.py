"""Giving a peer every core, and measuring whole processes."""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2

# A child's peak memory starts at its parent's, so a small process stands between them.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, peak * (1 if sys.platform == "darwin" else 1024), done.stdout]))
sys.exit(done.returncode)
"""

_work: Callable[[Any], Any]


@dataclass(frozen=True)
class Finished:
    """A process that has run, and what it printed."""

    seconds: float
    peak_bytes: int
    output: str


def python(*arguments: object) -> Finished:
    """Run a fresh interpreter to its end."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return Finished(*json.loads(done.stdout))


def tensorret(command: str, **keys: object) -> Finished:
    return python("-m", "tensorret", command, *(f"{key}={value}" for key, value in keys.items()))


@contextmanager
def forked(work: Callable[[Any], Any], processes: int) -> Iterator[Callable[[Iterable[Any]], list[Any]]]:
    """Yield a map over single-threaded workers, which inherit what `work` uses.

    That keeps the cores busier than a peer's own threads do, and spares it the GIL.
    """
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)  # a child could not stop threads that it has not inherited
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _adopt, (work,)) as pool:
        pool.submit(int).result()  # forks now, before any clock runs
        cv2.setNumThreads(threads)
        yield lambda items: list(pool.map(_call, items))


def _adopt(work: Callable[[Any], Any]) -> None:
    from threadpoolctl import threadpool_limits  # the GPU check uses the harness without the peers

    global _work
    _work = work
    threadpool_limits(1)


def _call(item: Any) -> Any:
    return _work(item)

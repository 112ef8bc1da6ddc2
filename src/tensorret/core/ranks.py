"""Sharing work between the processes that torchrun starts.

Rank 0 runs the command, and alone writes the index and the output. The other ranks wait for jobs.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from tensorret.core import progress
from tensorret.core.errors import TensorretError

T = TypeVar("T")
R = TypeVar("R")

PATIENCE = timedelta(hours=24)  # the others wait while rank 0 learns or reports; a dead rank shows at once

_leading: ContextVar[bool] = ContextVar("leading", default=False)


def lead(command: Callable[[], object], device: str = "auto") -> None:
    """Call this on every rank. Rank 0 runs the command with the others' help; without torchrun, alone."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        command()
        return
    _join(device)
    try:
        if distributed.get_rank():
            progress.show(False)
            while (order := _broadcast(None)) is not None:
                _gather(_attempt(order[0], order[1][distributed.get_rank() :][:1]))
            return
        token = _leading.set(True)
        try:
            command()
        except Exception:
            with contextlib.suppress(TensorretError):  # the failure may be that a rank has gone
                _broadcast(None)
            raise
        finally:
            _leading.reset(token)
        _broadcast(None)
    finally:
        distributed.destroy_process_group()


def count() -> int:
    """How many ranks `spread` would use. Inside a job there is one."""
    return distributed.get_world_size() if _leading.get() else 1


def spread(work: Callable[[T], R], jobs: Iterable[T], here: Callable[[T], R] | None = None) -> Iterator[R]:
    """Map over the ranks, one job each at a time, in order. `work` and the jobs are pickled.

    Args:
        here: What this rank calls in place of `work`.
    """
    jobs, here = iter(jobs), here or work
    while turn := list(itertools.islice(jobs, count())):
        if len(turn) == 1:
            yield here(turn[0])
            continue
        _broadcast((work, turn))
        for outcome in _gather(_attempt(here, turn[:1])):
            if isinstance(outcome, Exception):
                raise outcome
            yield from outcome


def _join(device: str) -> None:
    backend = "gloo"
    if device != "cpu" and torch.cuda.is_available():
        if device not in ("auto", "cuda"):
            raise TensorretError(
                f"Under torchrun each rank takes its own GPU. Use device=cuda, not {device}."
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count():  # NCCL cannot share a card
            backend = "nccl"
    # torchrun's store outlives a restart, so each attempt keeps its addresses under a prefix of its own.
    store, rank, size = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)


def _attempt(work: Callable[[T], R], jobs: list[T]) -> list[R] | Exception:
    """A failure travels as a value, so that no rank is left waiting."""
    token = _leading.set(False)
    try:
        return [work(job) for job in jobs]
    except Exception as error:
        return error
    finally:
        _leading.reset(token)


def _broadcast(order: Any) -> Any:
    box = [order]
    with _connected():
        distributed.broadcast_object_list(box, src=0)
    return box[0]


def _gather(outcome: Any) -> list[Any]:
    outcomes: list[Any] = [None] * distributed.get_world_size()
    with _connected():
        distributed.gather_object(outcome, None if distributed.get_rank() else outcomes, dst=0)
    return outcomes


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TensorretError(
            f"Lost touch with another rank: {str(error).splitlines()[0]}\n"
            "Start the job again: index and rerank resume from what was committed."
        ) from None

"""Progress on stderr, with a rate and the time left. Silent until `show` turns it on."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

QUIET_SECONDS = 1.0  # a step that ends sooner prints nothing
LOG_SECONDS = 5.0  # between lines, where stderr is a file or a pipe

_shown = False
_busy = False


def show(enabled: bool = True) -> None:
    """Turn progress and notices on or off for this process."""
    global _shown
    _shown = enabled


def notice(message: str) -> None:
    """Say one line about what the run is doing."""
    if _shown:
        print(("\r\x1b[K" if sys.stderr.isatty() else "") + message, file=sys.stderr, flush=True)


@contextmanager
def track(description: str, total: int | None, unit: str = "images") -> Iterator[Callable[[int], None]]:
    """Yield a function that takes how many more units are done. Only the outermost step is shown."""
    global _busy
    if _busy or not _shown:
        yield lambda count: None
        return
    terminal = sys.stderr.isatty()
    start = time.monotonic()
    due, done, printed = start + QUIET_SECONDS, 0, 0

    def status() -> str:
        rate = done / (time.monotonic() - start)
        if total is None:
            return f"{description}: {done:,} {unit}, {rate:,.1f}/s"
        left = timedelta(seconds=round(max(total - done, 0) / rate)) if rate else "?"
        return f"{description}: {done:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left"

    def advance(count: int) -> None:
        nonlocal due, done, printed
        done += count
        if time.monotonic() >= due:
            due, printed = time.monotonic() + (0.2 if terminal else LOG_SECONDS), done
            print(f"\r\x1b[K{status()}" if terminal else f"{status()}\n", end="", file=sys.stderr, flush=True)

    _busy = True
    try:
        yield advance
    finally:
        _busy = False
        if printed and (terminal or printed < done):
            notice(status())

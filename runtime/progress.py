"""Tell the user, once, why a first call takes long."""

from __future__ import annotations

import contextlib
import gc
import logging
import threading
import time
from collections.abc import Iterator

from stp.runtime import cache

QUIET_SECONDS = 5.0  # in all: a model compiles many kernels, each of them quickly

_spent = 0.0
_told = threading.Event()


@contextlib.contextmanager
def working(task: str) -> Iterator[None]:
    """Around planning or compiling. Both make many objects and few cycles: collecting them added a third."""
    global _spent
    start, timer = time.monotonic(), threading.Timer(max(0, QUIET_SECONDS - _spent), _tell, [task])
    if not _told.is_set():
        timer.start()
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        timer.cancel()
        if collecting:
            gc.enable()
        _spent += time.monotonic() - start


def _tell(task: str) -> None:
    if not _told.is_set():
        _told.set()
        folder = cache.directory()
        later = f"Later runs reuse the results if they can be written to {folder}" if folder else "The cache is off"
        logging.getLogger("stp").warning(
            "stp is %s, as for the first call of each product and derivative. %s.", task, later
        )

"""A process pool for functions that hold the GIL, such as scikit-fmm's."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing.synchronize import Barrier
from threading import BrokenBarrierError, Lock, Thread
from typing import Any

_lock = Lock()


def map_in_processes(function: Callable, process_count: int, *arguments: Any) -> list:
    """Like `map` on sequences, in a pool of `process_count` processes that lives until exit.

    A new process imports the main module again unless it is a package's `__main__`, as in the bundles'
    commands. In any other program, for fewer than 2 processes, and if a process cannot start or was killed,
    `function` runs in the calling thread.
    """
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_safe = spec and spec.name.endswith(".__main__") and multiprocessing.parent_process() is None
    if process_count > 1 and is_safe:
        with suppress(BrokenExecutor, OSError):
            with _lock:
                pool = _create_pool(process_count)
            if pool:
                return list(pool.map(function, *arguments))
    return list(map(function, *arguments))


@cache
def _create_pool(process_count: int) -> ProcessPoolExecutor | None:
    """Return a pool that has spawned all its processes, or None if one cannot be spawned.

    The executor spawns a process for a task if none is idle. If it does so while it shuts down after a
    killed process, Python 3.11 waits for the new process forever at exit.
    """
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(process_count)
    pool = ProcessPoolExecutor(process_count, context, _initialize_process, (barrier,))
    try:
        for _ in range(process_count):
            pool.submit(os.getpid)
    except OSError:
        barrier.abort()
        pool.shutdown(cancel_futures=True)
        return None
    return pool


def _initialize_process(barrier: Barrier) -> None:
    """Leave Ctrl-C to the parent, exit if it is killed, and block on `barrier` until all have started."""

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=exit_with_parent, daemon=True).start()
    with suppress(BrokenBarrierError):
        barrier.wait()

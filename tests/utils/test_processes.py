import multiprocessing.connection
import operator
import os
import signal
import sys
from multiprocessing.context import SpawnProcess
from types import SimpleNamespace

import pytest

from custom_components.utils.processes import map_in_processes


@pytest.mark.parametrize(("main_module", "is_parallel"), [("monai.bundle.__main__", True), ("script", False)])
def test_processes_start_only_if_they_would_not_run_the_main_module(monkeypatch, main_module, is_parallel):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", SimpleNamespace(name=main_module))
    assert map_in_processes(pow, 2, [2, 3, 4], [3, 2, 1]) == [8, 9, 4]
    (process_id,) = map_in_processes(operator.call, 2, [os.getpid])
    assert (process_id != os.getpid()) == is_parallel


def test_calling_thread_replaces_a_killed_process(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", SimpleNamespace(name="monai.bundle.__main__"))
    (process_id,) = map_in_processes(operator.call, 3, [os.getpid])
    (process,) = (child for child in multiprocessing.active_children() if child.pid == process_id)
    os.kill(process_id, signal.SIGKILL)
    multiprocessing.connection.wait([process.sentinel])
    assert map_in_processes(pow, 3, [2, 3], [3, 2]) == [8, 9]


def test_all_processes_are_spawned_for_the_first_task(monkeypatch):
    """A process that is spawned later, while the pool shuts down, would block the exit."""
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", SimpleNamespace(name="monai.bundle.__main__"))
    previous = set(multiprocessing.active_children())
    assert map_in_processes(abs, 4, [-1]) == [1]
    assert len(set(multiprocessing.active_children()) - previous) == 4


def test_pool_is_shut_down_if_a_process_cannot_be_spawned(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", SimpleNamespace(name="monai.bundle.__main__"))
    processes, start_process = [], SpawnProcess.start

    def start_only_one_process(process):
        if processes:
            raise BlockingIOError
        processes.append(process)
        start_process(process)

    monkeypatch.setattr(SpawnProcess, "start", start_only_one_process)
    assert map_in_processes(operator.call, 5, [os.getpid]) == [os.getpid()]
    assert processes[0].exitcode == 0

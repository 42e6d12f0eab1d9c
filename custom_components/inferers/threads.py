"""Running PyTorch in several threads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from threading import Barrier, local

import torch


@contextmanager
def create_thread_pool(thread_count: int, cores_per_thread: int) -> Iterator[ThreadPoolExecutor]:
    """Yield an executor whose threads each run PyTorch operators on `cores_per_thread` cores.

    Tasks that have not started when the block ends are cancelled.
    """
    core_count, barrier = torch.get_num_threads(), Barrier(thread_count)

    def limit_cores(_: int) -> None:
        torch.get_num_threads()  # a thread's first call applies the process's default
        torch.set_num_threads(cores_per_thread)
        barrier.wait()  # so that each thread gets one of these tasks

    executor = ThreadPoolExecutor(thread_count)
    try:
        list(executor.map(limit_cores, range(thread_count)))
        torch.set_num_threads(core_count)  # `limit_cores` has also changed the default of new threads
        yield executor
    finally:
        barrier.abort()
        executor.shutdown(cancel_futures=True)


class ThreadLocalNetwork:
    """Calls a copy of `network` that belongs to the calling thread. All copies share the weights.

    A network may store feature maps in its attributes, which concurrent calls would overwrite.
    """

    def __init__(self, network: torch.nn.Module) -> None:
        self.network, self._local = network, local()

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        if not hasattr(self._local, "network"):
            weights = {id(tensor): tensor for tensor in (*self.network.parameters(), *self.network.buffers())}
            self._local.network = deepcopy(self.network, weights)
        return self._local.network(inputs)

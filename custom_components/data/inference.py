"""The dataset of inference, in which a failed case does not stop the others."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from custom_components.data.distributed import get_rank, partition_for_rank
from custom_components.errors import BundleError
from custom_components.inferers.threads import create_thread_pool
from custom_components.outputs.results import ResultWriter
from custom_components.reading.cases import Case, SkippedInput, find_single_case
from custom_components.reading.scans import read_scan


def count_background_cases() -> int:
    """Return how many cases are loaded, and how many written, while one is predicted.

    Fewer than four cores are fully used by the network, so more cases would only take memory.
    """
    return min(torch.get_num_threads() // 4, 3)


@contextmanager
def record_case_errors(writer: ResultWriter, case: Case) -> Iterator[None]:
    """Record a `BundleError` or an allocation failure in the block as the failure of `case`."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, BundleError):
            # PyTorch's CPU allocator raises a plain `RuntimeError`.
            if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(cause):
                cause = BundleError("does not fit in the available memory")
            else:
                cause = cause.__cause__
        if cause is None:
            raise
        writer.record_failure(case, cause)


class InferenceDataset:
    """Yields this rank's preprocessed cases, without collation. Threads prefetch `count_background_cases`.

    Args:
        data: cases, items with an "image" path, and skipped inputs, which only the cohort table lists.
        transform: the preprocessing. It receives the "case", its "scan", and its path as "image".
        writer: decides whether a case is segmented, and records failures.
    """

    def __init__(
        self,
        data: Sequence[Case | dict | SkippedInput],
        transform: Callable[[dict], dict],
        writer: ResultWriter,
    ) -> None:
        self.transform, self.writer = transform, writer
        self.skipped = [item for item in data if isinstance(item, SkippedInput)]
        self.data = [
            item if isinstance(item, Case) else find_single_case(item["image"])
            for item in data
            if not isinstance(item, SkippedInput)
        ]

    def __iter__(self) -> Iterator[dict]:
        self.writer.check_writable()
        for entry in self.skipped if get_rank() == 0 else ():
            self.writer.record_skipped(entry.name, entry.reason)
        cases = partition_for_rank(self.data, allow_empty=True)
        prefetch_count = count_background_cases()
        # Prefetching leaves some cores for the cases that are predicted and written meanwhile.
        concurrent_count = min(len(cases), prefetch_count + 2) if cases and prefetch_count else 1
        cores_per_thread = max(torch.get_num_threads() // concurrent_count, 1)
        with create_thread_pool(max(prefetch_count, 1), cores_per_thread) as executor:
            pending: deque[Future] = deque()
            for index in range(len(cases)):
                for case in cases[index + len(pending) : index + prefetch_count + 1]:
                    pending.append(executor.submit(self._load_case, case))
                yield from filter(None, [pending.popleft().result()])  # keeps no reference afterwards

    def _load_case(self, case: Case) -> dict | None:
        with record_case_errors(self.writer, case):
            if self.writer.prepare(case):
                return self.transform({"image": str(case.path), "case": case, "scan": read_scan(case)})
        return None

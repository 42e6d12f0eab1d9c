"""Parallel prediction and blending of the windows of one image."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Self

import numpy as np
import torch

from custom_components.inferers.column import Predictor
from custom_components.inferers.threads import create_thread_pool
from custom_components.inferers.window_grid import SlidingWindowGrid, WindowIndex

#: The number of voxels in a batch on a GPU, and in the windows of all threads on a CPU.
BATCH_VOXELS = 2**22
#: While one thread builds graphs on the host, the batches of the others keep the GPU busy.
GPU_THREAD_COUNT = 3
#: A window, its weighted probabilities, and the other windows that overlap its foreground.
WindowResult = tuple[WindowIndex, torch.Tensor, list[WindowIndex]]


class WindowBlender(ExitStack):
    """A context manager that adds the weighted probabilities of windows to `output`.

    On a CPU, each core predicts its own window, which is faster than dividing each operator among the cores.
    On a GPU, windows are predicted in batches, and both volumes stay on the device if they fit. Results are
    added in the order of submission, so `output` does not depend on the timing of the threads.

    Args:
        image: the (C, x, y, z) image, on the CPU.
        output: (class_count, x, y, z) zeros on the CPU, which hold the result at the end of the block.
        grid: the windows.
        predictor: runs the network. Several threads call it at once.
        device: the network's device.
        padding_value: the image value outside the volume.

    Attributes:
        visited: the windows that have been predicted.
        foreground_windows: those that contain foreground.
    """

    def __init__(
        self,
        image: torch.Tensor,
        output: torch.Tensor,
        grid: SlidingWindowGrid,
        predictor: Predictor,
        device: torch.device,
        padding_value: float,
    ) -> None:
        super().__init__()
        self.image, self.output, self.grid = image, output, grid
        self.predictor, self.padding_value = predictor, float(padding_value)
        self.visited: set[WindowIndex] = set()
        self.foreground_windows: list[WindowIndex] = []
        self.batch_size, window_count = 1, max(BATCH_VOXELS // int(np.prod(grid.roi_size)), 1)
        self.thread_count = min(torch.get_num_threads(), window_count)
        if device.type == "cuda":
            free_bytes = torch.cuda.mem_get_info(device)[0]
            self.batch_size, self.thread_count = window_count, GPU_THREAD_COUNT if free_bytes > 12e9 else 1
            if image.nbytes + output.nbytes < free_bytes / 4:
                self.image, self.output = image.to(device), torch.zeros_like(output, device=device)
                self.callback(output.copy_, self.output)

    def __enter__(self) -> Self:
        cores_per_thread = max(torch.get_num_threads() // self.thread_count, 1)
        # The additional thread blends. The caller's operators would compete with the others for all cores.
        self.executor = self.enter_context(create_thread_pool(self.thread_count + 1, cores_per_thread))
        return self

    def expand_from_seeds(self, seeds: Iterable[WindowIndex], threshold: float, min_voxels: float) -> None:
        """Blend `seeds`, and recursively each window that `find_neighbors` gives for `threshold`."""
        self.executor.submit(self._expand, seeds, threshold, min_voxels).result()

    def _expand(self, seeds: Iterable[WindowIndex], threshold: float, min_voxels: float) -> None:
        queue = [window for window in seeds if window not in self.visited]
        self.visited.update(queue)
        pending: deque[Future[list[WindowResult]]] = deque()
        while queue or pending:
            while queue and len(pending) < 2 * self.thread_count:
                windows, queue = queue[: self.batch_size], queue[self.batch_size :]
                pending.append(self.executor.submit(self._predict_batch, windows, threshold, min_voxels))
            for window, probabilities, neighbors in pending.popleft().result():
                self.foreground_windows.append(window)
                self.output[:, *self.grid.get_box(window)].add_(probabilities)
                queue += [neighbor for neighbor in neighbors if neighbor not in self.visited]
                self.visited.update(neighbors)

    def _predict_batch(
        self, windows: list[WindowIndex], threshold: float, min_voxels: float
    ) -> list[WindowResult]:
        """Return the result of each of `windows` that has a probability above `threshold`."""
        shape, device = (len(windows), len(self.image), *self.grid.roi_size), self.image.device
        batch = torch.full(shape, self.padding_value, device=device)
        crops = [self.image[:, *self.grid.get_box(window)] for window in windows]
        for patch, crop in zip(batch, crops, strict=True):
            patch[*map(slice, crop.shape)] = crop
        probabilities = self.predictor(batch)
        foregrounds = (probabilities.sum(1) > threshold).cpu().numpy()
        results = []
        for window, crop, values, foreground in zip(windows, crops, probabilities, foregrounds, strict=True):
            box = tuple(map(slice, crop.shape[1:]))
            if foreground[box].any():
                weighted = values[:, *box] * self.grid.compute_weights(window, device)
                neighbors = (
                    self.grid.find_neighbors(window, foreground[box], min_voxels) if threshold >= 0 else ()
                )
                results.append((window, weighted, list(neighbors)))
        return results

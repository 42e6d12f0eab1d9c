"""The inferer of the spine bundle."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import nn
from torch.nn.functional import avg_pool3d, interpolate

from custom_components.inferers.column_tracking import ColumnTracker
from custom_components.inferers.instances import cluster_votes
from custom_components.inferers.precision import create_autocast
from custom_components.inferers.sparse_sliding_window import (
    SparseSlidingWindowInferer,
    allocate_output,
    convert_to_logits,
)
from custom_components.inferers.window_grid import SlidingWindowGrid
from custom_components.networks.vertebra_network import CROP_SIZE, CROP_STEP
from custom_components.transforms.levels import INSTANCES_KEY, VertebraInstances
from custom_components.utils.boxes import crop_with_padding
from custom_components.utils.scan import AIR_HU


class VertebraInferer(SparseSlidingWindowInferer):
    """For a `VertebraNetwork` with level heads: track the column, separate its vertebrae and classify them.

    The metadata of the logits then has `VertebraInstances`, for `LabelVertebraed`. Any other network, and a
    batch of several images, runs as in the base class.

    Args:
        column_roi_size: the size of the windows along the column.
        options: the arguments of the base class. `refine_column` halves the stride along the column.
    """

    def __init__(self, column_roi_size: Sequence[int] = (80, 80, 80), **options: Any) -> None:
        super().__init__(**options)
        self.column_roi_size = tuple(column_roi_size)

    def __call__(self, inputs: torch.Tensor, network: nn.Module) -> torch.Tensor:  # type: ignore[override]
        if getattr(network, "offset_head", None) is None or len(inputs) > 1:
            return super().__call__(inputs, network)
        with torch.no_grad(), create_autocast(next(network.parameters()).device, self.amp):
            image = inputs.as_subclass(torch.Tensor)[0].cpu()
            probabilities, instances = self._predict_vertebrae(image, self._copy_network(network))
        meta = getattr(inputs, "meta", {}) | {INSTANCES_KEY: instances}
        operations = getattr(inputs, "applied_operations", None)
        return MetaTensor(convert_to_logits(probabilities)[None], meta=meta, applied_operations=operations)

    def _predict_vertebrae(self, image: torch.Tensor, network: Any) -> tuple[torch.Tensor, VertebraInstances]:
        stride = max(round(self.column_roi_size[2] * (0.3 if self.refine_column else 0.6)), 1)
        tracker = ColumnTracker(image, partial(_predict_window, network), self.column_roi_size, stride)
        tracker.track_from_seeds(self._sort_seeds(image[0]), self.exhaustive)
        probabilities, spacing = allocate_output(1, image.shape[1:]), float(network.input.spacing)
        voxels, votes = np.empty((0, 3), int), np.empty((0, 3))
        if tracker.windows:
            box, output = tracker.blend_windows()
            probabilities[0][box] = output[0].cpu()
            indices = (output[0] > 0.5).nonzero()
            voxels = indices.cpu().numpy() + [side.start for side in box]
            votes = voxels * spacing + output[1:, *indices.T].T.cpu().numpy()
        numbers, count = cluster_votes(votes, spacing**3 / 1000)
        groups = [voxels[numbers == number] for number in range(1, count + 1)]
        scores = _classify_vertebrae(network.level_classifier, image, [group.mean(0) for group in groups])
        return probabilities, VertebraInstances(groups, scores)

    def _sort_seeds(self, hu: torch.Tensor) -> list[np.ndarray]:
        """Return the starts of the windows with bone, nearest first to the usual position of the spine."""
        grid = SlidingWindowGrid(hu.shape, self.column_roi_size, self.column_roi_size[0] // 4)
        windows = grid if self.exhaustive else self._find_seeds(hu, grid, 1)
        last_start = np.maximum(np.subtract(hu.shape, grid.roi_size), 0)
        starts = [np.minimum(np.multiply(window, grid.stride), last_start) for window in windows]
        bone = np.argwhere((hu[::4, ::4, ::4] > self.seed_above_hu).numpy()) * 4
        target = (np.median(bone, axis=0) if len(bone) else 0) - np.array(grid.roi_size) / 2
        return sorted(starts, key=lambda start: float(np.linalg.norm((start - target) * (2, 1, 1))))


def _predict_window(network: Any, window: torch.Tensor) -> torch.Tensor:
    logits, offsets = network.predict_with_offsets(window[None].to(network.input.spacing.device))
    offsets = interpolate(offsets.contiguous(), logits.shape[2:], mode="trilinear")
    return torch.cat([logits.sigmoid(), offsets], dim=1)[0]


def _classify_vertebrae(
    classifier: nn.Module, image: torch.Tensor, centroids: list[np.ndarray]
) -> np.ndarray:
    """Return (vertebrae, classes) log-probabilities, averaged over each crop and its mirror image."""
    if not centroids:
        return np.empty((0, 0))
    size = np.multiply(CROP_SIZE, CROP_STEP)
    starts = np.rint(np.array(centroids) - (size - 1) / 2).astype(int)
    windows = (torch.from_numpy(crop_with_padding(image.numpy(), start, size, AIR_HU)) for start in starts)
    crops = torch.stack([avg_pool3d(window.float(), CROP_STEP) for window in windows])
    crops = crops.to(next(classifier.parameters()).device)
    return ((classifier(crops).log_softmax(1) + classifier(crops.flip(2)).log_softmax(1)) / 2).cpu().numpy()

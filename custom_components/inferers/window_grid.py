"""The grid of overlapping windows that covers a volume."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

import numpy as np
import torch

from custom_components.utils.boxes import Box

WindowIndex = tuple[int, ...]


class SlidingWindowGrid:
    """Windows of one size that start at the origin, with a stride of `roi_size` minus `overlap`.

    Args:
        shape: the shape of the volume.
        roi_size: the window size; -1 spans an axis. The last windows may extend beyond the volume.
        overlap: the number of voxels that adjacent windows share; limited to half a window.
    """

    def __init__(self, shape: Sequence[int], roi_size: Sequence[int], overlap: int) -> None:
        self.shape = tuple(shape)
        self.roi_size = tuple(n if size < 0 else size for size, n in zip(roi_size, shape, strict=True))
        self.overlap = tuple(min(overlap, size // 2) for size in self.roi_size)
        self.stride = tuple(np.subtract(self.roi_size, self.overlap).tolist())
        self.counts = tuple(np.maximum(-(np.subtract(self.overlap, self.shape) // self.stride), 1).tolist())

    def __iter__(self) -> Iterator[WindowIndex]:
        return product(*map(range, self.counts))

    def get_box(self, window: WindowIndex) -> Box:
        """Return the part of the volume that `window` covers."""
        return tuple(
            slice(index * stride, min(index * stride + size, length))
            for index, stride, size, length in zip(
                window, self.stride, self.roi_size, self.shape, strict=True
            )
        )

    def compute_weights(self, window: WindowIndex, device: torch.device) -> torch.Tensor:
        """Return the blend weights of `window`'s box. They taper across each overlap, and sum to 1."""
        x, y, z = (
            _compute_profile(side.stop - side.start, overlap, index > 0, index < count - 1, device)
            for index, side, overlap, count in zip(
                window, self.get_box(window), self.overlap, self.counts, strict=True
            )
        )
        return x[:, None, None] * y[:, None] * z

    def find_neighbors(
        self, window: WindowIndex, foreground: np.ndarray, min_voxels: float = 0
    ) -> Iterator[WindowIndex]:
        """Yield the other windows whose blend weights sum to more than `min_voxels` on `foreground`.

        `foreground` is a boolean array on `window`'s box. Without overlap, its faces count with weight 1.
        """
        voxels, choices = np.unravel_index(np.flatnonzero(foreground), foreground.shape), []
        for axis, (index, overlap, length) in enumerate(
            zip(window, self.overlap, foreground.shape, strict=True)
        ):
            ramp = _compute_ramp(overlap).numpy() if overlap else np.ones(1)
            following, preceding = np.zeros((2, length))
            if index < self.counts[axis] - 1:
                following[-len(ramp) :] = ramp
            if index > 0:
                preceding[: len(ramp)] = ramp[::-1]
            own = 1 - following - preceding if overlap else np.ones(length)
            choices.append(np.stack([preceding, own, following])[:, voxels[axis]])
        totals = (choices[0][:, None] * choices[1]) @ choices[2].T
        for offset in np.argwhere(totals > min_voxels) - 1:
            if offset.any():
                yield tuple((window + offset).tolist())


def _compute_ramp(overlap: int) -> torch.Tensor:
    return torch.sin((torch.arange(overlap) + 0.5) * (torch.pi / 2 / max(overlap, 1))) ** 2


@lru_cache
def _compute_profile(
    length: int, overlap: int, rises: bool, falls: bool, device: torch.device
) -> torch.Tensor:
    profile, ramp = torch.ones(length), _compute_ramp(overlap)
    if rises:
        profile[:overlap] = ramp
    if falls:
        profile[length - overlap :] = 1 - ramp
    return profile.to(device)

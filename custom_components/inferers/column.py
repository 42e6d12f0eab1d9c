"""A second pass over the spine, with windows that are centered on the column.

A window of the regular grid may contain a body without its arch, or a rib without its vertebra, and the
network then misclassifies it.
"""

from collections.abc import Callable, Sequence
from math import pi

import numpy as np
import torch
from scipy import ndimage

from custom_components.utils.boxes import intersect_window
from custom_components.utils.scan import AIR_HU

#: For each view, its anterior shift as a fraction of the window, and its flipped axes. The first view
#: includes the aorta, and the second the spinous process.
VIEWS = ((0.25, ()), (-0.05, (-3,)))
#: Blend weight of a refinement window. It tapers to 0 over the outer `TAPER_FRACTION` of each axis.
BLEND_WEIGHT, TAPER_FRACTION = 0.55, 0.15
MIN_FOREGROUND_VOXELS = 100
#: Maps a batch of windows to their foreground class probabilities, on the device of the batch.
Predictor = Callable[[torch.Tensor], torch.Tensor]


def refine_with_centered_windows(
    image: torch.Tensor,
    probabilities: torch.Tensor,
    predictor: Predictor,
    roi_size: Sequence[int],
    stride: int,
    padding_value: float = AIR_HU,
) -> None:
    """Blend the predictions of windows along the column into `probabilities`, in place.

    Args:
        image: the (C, x, y, z) RAS-oriented image.
        probabilities: (class_count, x, y, z) foreground probabilities, which locate the column.
        predictor: runs the network.
        roi_size: the window size.
        stride: the number of slices between consecutive windows.
        padding_value: the image value outside the volume.
    """
    for z in range(0, image.shape[3], stride):
        foreground = probabilities[..., max(z - stride // 2, 0) : z + stride + stride // 2].sum(0) > 0.5
        if (center := locate_column(foreground.sum(2).numpy(), max(roi_size[0] // 2, 1))) is None:
            continue
        for shift, flipped_dims in VIEWS:
            midpoint = np.array([center[0], center[1] + round(shift * roi_size[1]), z + stride // 2])
            # A window never starts with padding: the network misses a thin slab with air on both sides.
            start = np.maximum(midpoint - np.array(roi_size) // 2, 0)
            box, window_box = intersect_window(image.shape[1:], start, roi_size)
            patch = torch.full((len(image), *roi_size), float(padding_value))
            patch[:, *window_box] = image[:, *box].flip(flipped_dims)
            view = predictor(patch[None])[0][:, *window_box].flip(flipped_dims)
            weights = _compute_weights(start, roi_size)[window_box]
            probabilities[:, *box] = probabilities[:, *box].float().lerp(view, weights)


def _compute_weights(start: np.ndarray, roi_size: Sequence[int]) -> torch.Tensor:
    """Return a window's blend weights. They do not taper at index 0, where no window has more context."""
    weights = torch.tensor(BLEND_WEIGHT)
    for first, size in zip(start, roi_size, strict=True):
        position = (torch.arange(size) + 0.5) / size
        depth = torch.minimum(position, 1 - position) if first else 1 - position
        weights = weights[..., None] * torch.sin((depth / TAPER_FRACTION).clamp(max=1) * pi / 2) ** 2
    return weights


def locate_column(counts: np.ndarray, radius: int) -> np.ndarray | None:
    """Return the centroid within `radius` of the density peak of an axial projection."""
    density = ndimage.uniform_filter(counts.astype(np.float32), radius, mode="constant")
    peak = np.array(np.unravel_index(density.argmax(), counts.shape))
    start = np.maximum(peak - radius, 0)
    neighborhood = counts[*map(slice, start, peak + radius + 1)]
    if neighborhood.sum() < MIN_FOREGROUND_VOXELS:
        return None
    return start + np.rint(ndimage.center_of_mass(neighborhood)).astype(int)

"""A second pass over wide airways in which the prediction fades.

If a main bronchus runs along the border between two windows, neither contains its full cross-section, and
both can miss it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.distance import cdist

from custom_components.inferers.column import Predictor
from custom_components.utils.boxes import crop_with_padding, intersect_window
from custom_components.utils.scan import AIR_HU

#: The side of a tested cube, in voxels. The blend from 1 to 0 across an overlap of 8 always contains one.
CUBE_SIZE = 3
UNCERTAIN_RANGE = (0.05, 0.95)
LUMEN_HU = -700
#: A gap has at least this many uncertain cubes in the core of a window.
MIN_CUBE_COUNT = 4
#: A window replaces the probabilities in its core. Its weight falls to 0 over the rest of each axis.
CORE_FRACTION = 0.375
#: Bowel gas is often uncertain too, so the number of windows, and their distance in voxels from the
#: center of the tree, are limited.
MAX_WINDOW_COUNT, SEARCH_RADIUS = 6, 160


def refine_lumen_gaps(
    image: torch.Tensor,
    probabilities: torch.Tensor,
    predictor: Predictor,
    roi_size: Sequence[int],
    tree_center: np.ndarray,
) -> None:
    """Blend windows that are centered on uncertain air into `probabilities`, in place.

    Args:
        image: the (C, x, y, z) image in Hounsfield units.
        probabilities: (class_count, x, y, z) foreground probabilities.
        predictor: runs the network.
        roi_size: the window size.
        tree_center: the voxel from which gaps are processed outward.
    """
    size, centers = np.array(roi_size), list[np.ndarray]()
    radius = CORE_FRACTION * size.min() / 2
    x, y, z = (((1 - torch.linspace(-1, 1, n).abs()) / (1 - CORE_FRACTION)).clamp(max=1) for n in roi_size)
    weights = x[:, None, None] * y[:, None] * z
    origin = np.maximum(tree_center.astype(int) - SEARCH_RADIUS, 0)
    region = tuple(map(slice, origin, tree_center.astype(int) + SEARCH_RADIUS))
    for _ in range(MAX_WINDOW_COUNT):
        cubes = origin + _find_uncertain_cubes(image[0][region], probabilities[:, *region])
        if centers:
            cubes = cubes[cdist(cubes, centers, "chebyshev").min(1) > radius]
        order = np.argsort(np.linalg.norm(cubes - tree_center, axis=1), kind="stable")
        clusters = (cubes[np.abs(cubes - cube).max(1) <= radius] for cube in cubes[order])
        if (cluster := next((group for group in clusters if len(group) >= MIN_CUBE_COUNT), None)) is None:
            return
        centers.append(cluster.mean(0))
        start = np.minimum(np.rint(centers[-1] - size / 2).astype(int), image.shape[1:] - size).clip(min=0)
        window = torch.from_numpy(crop_with_padding(image.numpy(), start, size, AIR_HU)).float()
        box, window_box = intersect_window(image.shape[1:], start, size)
        view = predictor(window[None])[0][:, *window_box]
        probabilities[:, *box] = probabilities[:, *box].float().lerp(view, weights[window_box])


def _find_uncertain_cubes(hu: torch.Tensor, probabilities: torch.Tensor) -> np.ndarray:
    """Return the (n, 3) centers of the cubes whose corners are uncertain air, and not all foreground."""
    lattice = (slice(None, None, CUBE_SIZE),) * 3
    samples = probabilities[:, *lattice].sum(0, dtype=torch.float32).numpy()
    origins = np.argwhere(samples[:-1, :-1, :-1] > UNCERTAIN_RANGE[0])
    corners = tuple(np.moveaxis(origins[:, None] + np.argwhere(np.ones((2, 2, 2))), 2, 0))
    low, high = samples[corners].min(1), samples[corners].max(1)
    is_uncertain = (low > UNCERTAIN_RANGE[0]) & (low < 0.5) & (high < UNCERTAIN_RANGE[1])
    return (origins[is_uncertain & (hu[lattice].numpy()[corners].max(1) < LUMEN_HU)] + 0.5) * CUBE_SIZE

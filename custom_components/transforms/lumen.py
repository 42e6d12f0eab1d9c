"""Completion of the trachea and the main bronchi, whose air needs no network to be recognized."""

import cc3d
import numpy as np
from scipy import ndimage

from custom_components.utils.boxes import compute_bounding_box

#: The step of the grid on which gaps are detected. A lumen is wide if it spans three steps along each axis.
SAMPLE_MM = 2.0
#: The upper limits of air, of the lumen's edge, and of lung.
AIR_MAX_HU, EDGE_MAX_HU, LUNG_MAX_HU = -800, -700, -400
#: The volume of a gap's interior. A smaller one is an error of the surface; a larger one is not an airway.
GAP_RANGE_ML = (0.03, 20.0)
#: The greatest fraction of lung around a gap; a bulla has more.
MAX_LUNG_FRACTION = 0.3


def fill_wide_lumen(mask: np.ndarray, hu: np.ndarray, spacing: np.ndarray) -> None:
    """Add to the boolean `mask`, in place, the wide air with a wall that continues its own wide air.

    The arrays are RAS-oriented. The mask does not grow beyond its bounding box. An obstructed airway has
    no such air, so its gap remains.
    """
    if (box := compute_bounding_box(mask)) is None:
        return
    mask, hu = mask[box], hu[box]
    strides = np.maximum(np.rint(SAMPLE_MM / spacing), 1).astype(int)
    sample = tuple(slice(None, None, stride) for stride in strides)
    # Beyond the box lies lung, except at its top, through which the trachea continues.
    padding, sample_ml = [(3, 3), (3, 3), (3, 0)], np.prod(strides * spacing) / 1000
    padded_hu = np.pad(hu[sample], padding, constant_values=EDGE_MAX_HU)
    gaps = _find_gaps(np.pad(mask[sample], padding), padded_hu, sample_ml)[3:-3, 3:-3, 3:]
    if (gap_box := compute_bounding_box(gaps, 4)) is None:
        return
    box = tuple(slice(s.start * step, s.stop * step) for s, step in zip(gap_box, strides, strict=True))
    filled = np.zeros(mask[box].shape, bool)
    filled[sample] = gaps[gap_box]
    # Growth inside the lumen restores the margin that the erosion removed, and cannot cross a wall.
    lumen = ndimage.maximum_filter(filled, 4 * strides + 1) & (hu[box] < EDGE_MAX_HU)
    mask[box] |= ndimage.binary_propagation(filled, mask=lumen)


def _find_gaps(mask: np.ndarray, hu: np.ndarray, sample_ml: float) -> np.ndarray:
    """Return the interior of the wide air outside `mask` that adjoins the wide air inside it."""
    interior = ndimage.binary_erosion(hu < AIR_MAX_HU, border_value=1)
    components = cc3d.connected_components(interior & ~mask, connectivity=6)
    statistics = cc3d.statistics(components)
    gaps = np.zeros_like(mask)
    for index in np.unique(components[ndimage.binary_dilation(interior & mask)]).tolist():
        if index and GAP_RANGE_ML[0] <= statistics["voxel_counts"][index] * sample_ml <= GAP_RANGE_ML[1]:
            box = tuple(slice(max(s.start - 3, 0), s.stop + 3) for s in statistics["bounding_boxes"][index])
            gap = components[box] == index
            inner = ndimage.binary_dilation(gap, iterations=2)
            shell = ndimage.binary_dilation(inner) & ~inner
            is_lung = shell & ~mask[box] & (hu[box] < LUNG_MAX_HU)
            if is_lung.sum() <= MAX_LUNG_FRACTION * shell.sum():
                gaps[box] |= gap
    return gaps

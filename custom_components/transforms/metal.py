"""Removal of implants that lie outside bone from a vertebra mask."""

import numpy as np
from scipy.ndimage import distance_transform_edt

from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.morphology import dilate_mask
from custom_components.utils.scan import METAL_HU

#: Voxels within this distance of metal may be bright by partial volume alone.
HALO_MM = 1.5
#: The radius of the closing that fills a screw and its halo inside bone.
CLOSING_MM = 5.5


def remove_external_metal(mask: np.ndarray, hu: np.ndarray, spacing: np.ndarray) -> None:
    """Clear, in place, the metal and its halo in the boolean `mask` that the rest of it does not enclose."""
    box = compute_bounding_box(
        mask & (hu >= METAL_HU), np.ceil(3 * CLOSING_MM / spacing).astype(int).tolist()
    )
    if box is None:
        return
    mask, halo, radii = mask[box], hu[box] >= METAL_HU, (HALO_MM / spacing + 1e-3).astype(int)
    for axis in np.repeat(range(3), radii):
        halo = dilate_mask(halo, (axis,))
    # The closing is computed at about `HALO_MM`, so that its cost does not grow with the scan's resolution.
    strides = np.maximum(radii, 1)
    sample = tuple(slice(stride // 2, None, stride) for stride in strides)
    bone = mask[sample] & ~halo[sample]
    if bone.any():
        dilated = distance_transform_edt(~bone, spacing * strides) <= CLOSING_MM
        bone |= dilated.all() or distance_transform_edt(dilated, spacing * strides) > CLOSING_MM
    indices = np.argwhere((mask & halo).T)[:, ::-1]
    mask[tuple(indices.T)] = bone[tuple(np.minimum(indices // strides, np.subtract(bone.shape, 1)).T)]

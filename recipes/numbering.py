"""Corrections of the model's numbering of the unlabelled scans."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from custom_components.transforms.levels import find_anchor
from custom_components.utils.levels import LEVEL_NAMES
from custom_components.utils.scan import Scan

MIN_CONFIDENCE = 0.9
#: One level of a scan, as for `known_level`, or None if its numbering is not reliable. A model read these
#: from the first and last ribs and the sacrum, in coronal and sagittal images.
KNOWN_LEVELS: dict[str, str | None] = {
    "colon0518": "L5:bottom",
    "crlm1006": "L4:bottom",
    "hcc006": "T12:-173",
    # The last ribs do not belong to the vertebra that the model names T12.
    **dict.fromkeys(["lctsc_train_s1_002", "lctsc_train_s1_006", "lctsc_train_s2_007", "lctsc_train_s3_010"]),
    **dict.fromkeys(["lidc0023", "lidc0153", "lidc0724"]),
}


def renumber_levels(name: str, levels: Scan, confidence: float) -> np.ndarray:
    """Return the `levels` of the scan `name`, corrected by `KNOWN_LEVELS`; binary if they are uncertain."""
    if name not in KNOWN_LEVELS and confidence >= MIN_CONFIDENCE:
        return levels.voxels
    if (known_level := KNOWN_LEVELS.get(name)) is None:
        return np.minimum(levels.voxels, 1)
    indices = ndimage.value_indices(levels.voxels, ignore_value=0)
    numbers = [number for number in LEVEL_NAMES if number in indices]
    heights = apply_affine(levels.affine, [np.mean(indices[number], axis=1) for number in numbers])[:, 2]
    sizes = np.array([len(indices[number][0]) for number in numbers])
    anchor_index, anchor_number = find_anchor(known_level, heights, sizes)
    table = np.zeros(max(LEVEL_NAMES) + 1, np.uint8)
    corrected = np.arange(len(numbers)) - anchor_index + anchor_number
    # Other numbers lie in the skull or the sacrum.
    table[numbers] = corrected * ((corrected >= 1) & (corrected <= 24))
    return table[levels.voxels]

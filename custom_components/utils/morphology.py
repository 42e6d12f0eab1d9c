"""Binary morphology for large arrays."""

import numpy as np


def dilate_mask(mask: np.ndarray, axes: tuple[int, ...] = (0, 1, 2), iterations: int = 1) -> np.ndarray:
    """Dilate `mask` by its face neighbors along `axes`. Shifts are faster than `ndimage.binary_dilation`."""
    for _ in range(iterations):
        source, mask = mask, mask.copy("K")
        for axis in axes:
            np.moveaxis(mask, axis, 0)[1:] |= np.moveaxis(source, axis, 0)[:-1]
            np.moveaxis(mask, axis, 0)[:-1] |= np.moveaxis(source, axis, 0)[1:]
    return mask

"""Separation of the dens from C1. It lies beside C1's centroid, so its voxels vote for that vertebra."""

import numpy as np

from custom_components.measurements.vertebral_body import normalize_vector

#: The standard deviation of an adult's C1 from left to right. The other lengths are scaled by it.
ADULT_SPREAD_MM = 18.0
#: The anterior arch is shallower than this, and deeper with the dens.
MAX_ARCH_DEPTH_MM = 13.0
DENS_RADIUS_MM = 6.5


def find_dens(points_mm: np.ndarray) -> np.ndarray:
    """Return whether each of the (n, 3) RAS positions of C1's voxels belongs to the dens of C2.

    The dens is a cylinder that is perpendicular to the ring of C1, directly behind its anterior arch.
    """
    offsets, none = points_mm - points_mm.mean(axis=0), np.zeros(len(points_mm), bool)
    variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets))
    right, anterior, superior = axes[:, 2], axes[:, 1] * np.sign(axes[1, 1]), axes[:, 0]
    if abs(superior[2]) < 0.5 or variances[0] < 1e-6:
        return none  # a fragment, not a ring
    if variances[2] < 1.5 * variances[1] or anterior[1] < 0.5:  # the shape does not show the head's rotation
        right = normalize_vector(np.cross([0, 1, 0], superior))
        anterior = np.cross(superior, right)
    x, y, z = np.array([right, anterior, superior]) @ offsets.T * ADULT_SPREAD_MM / np.sqrt(variances[2])
    midline = y[(np.abs(x) < 3) & (np.abs(z) < 4) & (y > -10)]
    if not len(midline) or np.ptp(midline) < MAX_ARCH_DEPTH_MM:
        return none
    center_y = np.percentile(midline, 5) + DENS_RADIUS_MM - 2
    center_x = x[(np.abs(x) < 9) & (y > -10) & (y < center_y)].mean()
    return (np.hypot(x - center_x, np.maximum(y - center_y, 0)) < DENS_RADIUS_MM) & (y > -10)

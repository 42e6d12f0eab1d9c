"""Separation of a spine mask into vertebrae, by clustering the centroids that its voxels vote for."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

#: The cell size of the histogram of votes, and its smoothing in cells.
CELL_MM, SMOOTHING = 2.0, (1.5, 1.5, 1.0)
#: A peak has at least this smoothed volume of votes in its cell.
MIN_PEAK_MM3 = 3.4
#: A peak within `SUPPRESSION_MM` of a higher one is suppressed; within twice that, if it is much lower.
SUPPRESSION_MM, WEAK_PEAK_RATIO = 8.0, 0.12
#: A voxel belongs to no vertebra if its vote is farther than this from every peak.
MAX_VOTE_ERROR_MM = 35.0
MIN_VERTEBRA_ML = 0.4
MAX_CENTROID_STEP_MM = 120.0
#: A fragment has less than these fractions of its neighbor's volume, and of the usual distance to it.
FRAGMENT_VOLUME_RATIO, FRAGMENT_DISTANCE_RATIO = 0.35, 0.65
#: In units of the usual distance: peaks up to the first apart are adjacent levels, and from the second they
#: enclose one. The neighbors of a fully collapsed vertebra are about 1.4 apart.
MAX_ADJACENT_DISTANCE, MIN_SKIPPING_DISTANCE = 1.2, 1.6
#: A vertebra without a peak has at least this fraction of the votes between its neighbors, in their middle.
MIN_MIDDLE_FRACTION = 0.15


def cluster_votes(votes_mm: np.ndarray, voxel_ml: float) -> tuple[np.ndarray, int]:
    """Return the vertebra of each vote, numbered from 1 in craniocaudal order (0 for none), and their count.

    Args:
        votes_mm: (n, 3) RAS positions; each foreground voxel's position plus its predicted offset.
        voxel_ml: the volume of the voxel that casts a vote.
    """
    peaks = _find_peaks(votes_mm, voxel_ml) if len(votes_mm) else np.empty((0, 3))
    peaks, nearest = _assign_votes(votes_mm, peaks, voxel_ml)
    if len(completed := _insert_missing_peaks(votes_mm, peaks)) > len(peaks):
        peaks, nearest = _assign_votes(votes_mm, completed, voxel_ml)
    return (nearest + 1) % (len(peaks) + 1), len(peaks)


def _assign_votes(votes_mm: np.ndarray, peaks: np.ndarray, voxel_ml: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the `peaks` that are vertebrae, and the index of each vote's; their count if it has none."""
    while len(peaks):
        _, nearest = KDTree(peaks).query(votes_mm, distance_upper_bound=MAX_VOTE_ERROR_MM)
        volumes_ml = np.bincount(nearest, minlength=len(peaks) + 1)[:-1] * voxel_ml
        kept = (volumes_ml >= MIN_VERTEBRA_ML) & _select_column(peaks, volumes_ml)
        if kept.all():
            kept = ~_find_fragments(peaks, volumes_ml)
        if kept.all():
            return peaks, nearest
        peaks = peaks[kept]
    return peaks, np.zeros(len(votes_mm), int)


def _compute_relative_distances(peaks: np.ndarray, step: int) -> np.ndarray:
    """Return each peak's distance to the one `step` below, over the median gap nearby; NaN if unknown."""
    gaps, distances = (np.linalg.norm(peaks[n:] - peaks[:-n], axis=1) for n in (1, step))
    for index in range(len(distances)):
        nearby = np.r_[gaps[max(index - 2, 0) : index], gaps[index + step : index + step + 2]]
        distances[index] /= np.median(nearby) if len(nearby) > 1 else np.nan
    return distances


def _insert_missing_peaks(votes_mm: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """Insert a peak for each level that has votes but no maximum.

    Without a visible disc, as in a fusion or in thick slices, the votes form a line with arbitrary maxima.
    """
    for index in np.flatnonzero(_compute_relative_distances(peaks, 1) >= MIN_SKIPPING_DISTANCE)[::-1]:
        middle = peaks[index : index + 2].mean(axis=0)
        distances = np.linalg.norm(votes_mm - middle, axis=1) / np.linalg.norm(peaks[index] - middle)
        if (distances < 0.4).sum() > MIN_MIDDLE_FRACTION * (distances < 1).sum():
            peaks = np.insert(peaks, index + 1, middle, axis=0)
    return peaks


def _find_peaks(votes_mm: np.ndarray, voxel_ml: float) -> np.ndarray:
    """Return the local maxima of the density of votes, after non-maximum suppression, from the top down."""
    origin = votes_mm.min(0) - 3 * CELL_MM
    cells = ((votes_mm - origin) / CELL_MM).astype(int)
    shape = cells.max(0) + 4
    counts = np.bincount(np.ravel_multi_index(tuple(cells.T), shape), minlength=shape.prod())
    density = ndimage.gaussian_filter(counts.reshape(shape) * (1000 * voxel_ml), SMOOTHING, truncate=3)
    maxima = np.argwhere((density > MIN_PEAK_MM3) & (density == ndimage.maximum_filter(density, 3)))
    heights, positions = density[tuple(maxima.T)], origin + (maxima + 0.5) * CELL_MM
    kept: list[int] = []
    for index in np.argsort(-heights):
        # Two peaks at one height are one vertebra, so horizontal distances count half.
        distances = np.linalg.norm((positions[kept] - positions[index]) * (0.5, 0.5, 1), axis=1)
        if (distances > SUPPRESSION_MM * (1 + (heights[index] < WEAK_PEAK_RATIO * heights[kept]))).all():
            kept.append(index)
    return positions[kept][np.argsort(-positions[kept, 2])]


def _find_fragments(peaks: np.ndarray, volumes_ml: np.ndarray) -> np.ndarray:
    """Find the peaks between two levels: in a fusion, or of a spinous process whose votes fall short."""
    if len(peaks) < 3:
        return np.zeros(len(peaks), bool)
    drops = -np.diff(peaks[:, 2])
    is_short = drops < FRAGMENT_DISTANCE_RATIO * ndimage.percentile_filter(drops, 70, 7, mode="reflect")
    ratios = volumes_ml[1:] / volumes_ml[:-1]
    above, below = ratios < FRAGMENT_VOLUME_RATIO, 1 / ratios < FRAGMENT_VOLUME_RATIO
    spans = np.r_[np.nan, _compute_relative_distances(peaks, 2), np.nan]
    # A small peak with room for a level between its neighbors is a collapsed vertebra.
    fragments = (np.r_[False, is_short & above] | np.r_[is_short & below, False]) & ~(
        spans > MAX_ADJACENT_DISTANCE
    )
    if not fragments.any() and (spans <= MAX_ADJACENT_DISTANCE).any():
        fragments[np.nanargmin(spans)] = True
    return fragments


def _select_column(peaks: np.ndarray, volumes_ml: np.ndarray) -> np.ndarray:
    """Select the chain of `peaks` with the largest volume in which each lies below the previous one."""
    totals, predecessors = volumes_ml.copy(), np.full(len(peaks), -1)
    for index in range(1, len(peaks)):
        steps = peaks[:index] - peaks[index]
        drop, lateral = steps[:, 2], np.hypot(steps[:, 0], steps[:, 1])
        candidates = totals[:index] * (
            (drop > 4) & (drop < MAX_CENTROID_STEP_MM) & (lateral < 8 + 1.5 * drop)
        )
        if candidates.any():
            predecessors[index] = candidates.argmax()
            totals[index] += candidates.max()
    selected, index = np.zeros(len(peaks), bool), int(totals.argmax())
    while index >= 0:
        selected[index], index = True, predecessors[index]
    return selected

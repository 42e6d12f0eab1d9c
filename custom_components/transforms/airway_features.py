"""The features that distinguish airway components from bowel gas, sinuses, the oesophagus and the table."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.ndimage import uniform_filter1d

from custom_components.transforms.components import ConnectedComponents
from custom_components.transforms.regions import LUNG_HU, TISSUE_HU
from custom_components.utils.boxes import Box

#: Minimum ratio of height to diameter of a vertical tube.
MIN_TUBE_ASPECT = 2
#: A shorter tube at an end of a scan without lung is more often a sinus or bowel gas than a trachea.
MIN_TRUNCATED_TUBE_MM = 50
#: The network often misses the last slice. A component reaches an end of the scan within this distance,
#: and spans the scan if it lies in this fraction of the slices.
MAX_END_GAP_MM, SPANNING_FRACTION = 3, 0.85
#: The lungs continue this far below a trachea, but not below the lower oesophagus.
LUNG_DEPTH_MM = 40
MAX_NECK_AREA_MM2 = 30000


@dataclass(frozen=True)
class AirwayFeatures:
    """Arrays with one element for each component.

    Attributes:
        in_lung_ml: the volume that lung surrounds.
        is_in_body: whether tissue surrounds most of it. If not, the other flags are False too.
        is_thoracic: whether part of it lies beside a lung.
        is_tracheal: whether it spans the scan, or is a vertical tube that is truncated or above both lungs.
    """

    in_lung_ml: np.ndarray
    is_in_body: np.ndarray
    is_thoracic: np.ndarray
    is_tracheal: np.ndarray


def measure_airway_features(
    components: ConnectedComponents, hu: np.ndarray, box: Box, min_ml: float
) -> AirwayFeatures:
    """Return the features of the `components` in `box` of the RAS-oriented scan `hu`.

    All flags are False for a component under `min_ml`.
    """
    volumes = components.volumes_ml
    is_in_body = volumes >= min_ml
    is_in_body &= components.estimate_fractions(is_in_body, partial(_is_outside_body, hu), box) < 0.5
    beside_lung_fraction = components.estimate_fractions(is_in_body, partial(_is_beside_lung, hu), box)

    z, slice_count = components.voxels[:, 2] + box[2].start, hu.shape[2]
    low, high = np.full(len(volumes), slice_count), np.zeros(len(volumes), int)
    np.minimum.at(low, components.ids, z)
    np.maximum.at(high, components.ids, z + 1)
    height_mm = (high - low) * components.spacing[2]
    diameter_mm = 2 * np.sqrt(1000 * volumes / (np.pi * height_mm))
    is_tube = is_in_body & (height_mm >= MIN_TUBE_ASPECT * diameter_mm)
    in_neck_fraction = components.estimate_fractions(is_tube, partial(_is_in_neck, hu), box)
    is_tube &= np.maximum(beside_lung_fraction, in_neck_fraction) > 0.25
    is_mediastinal = components.estimate_fractions(is_tube, partial(_is_above_both_lungs, hu), box) > 0.25
    end_gap_mm = np.minimum(low, slice_count - high) * components.spacing[2]
    is_truncated = is_tube & (end_gap_mm <= MAX_END_GAP_MM) & (height_mm >= MIN_TRUNCATED_TUBE_MM)
    is_spanning = is_in_body & (high - low >= SPANNING_FRACTION * slice_count)
    return AirwayFeatures(
        in_lung_ml=volumes * components.compute_means(_find_voxels_in_lung(components, hu[box])),
        is_in_body=is_in_body,
        is_thoracic=beside_lung_fraction > 0,
        is_tracheal=is_spanning | is_truncated | is_mediastinal,
    )


def _is_lung(hu: np.ndarray) -> np.ndarray:
    return (hu > LUNG_HU[0]) & (hu < LUNG_HU[1])


def _find_voxels_in_lung(components: ConnectedComponents, hu: np.ndarray) -> np.ndarray:
    """Find the voxels with lung at a distance of 7 mm on both sides, along at least two axes."""
    axis_count = np.zeros(len(components.voxels), int)
    for step in np.diag(np.maximum(np.rint(7 / components.spacing), 1)).astype(int):
        sides = np.clip([components.voxels - step, components.voxels + step], 0, np.array(hu.shape) - 1)
        index = tuple(np.moveaxis(sides, 2, 0))
        axis_count += (_is_lung(hu[index]) & ~components.mask[index]).all(0)
    return axis_count >= 2


def _is_outside_body(hu: np.ndarray, point: np.ndarray, spacing: np.ndarray) -> bool:
    """Return whether two of the four axial rays from `point` cross 30 mm of air and under 10 mm of tissue."""
    x, y, z = point
    rays = [(hu[:x, y, z], 0), (hu[x:, y, z], 0), (hu[x, :y, z], 1), (hu[x, y:, z], 1)]
    unobstructed = [
        np.count_nonzero(ray < -950) * spacing[axis] >= 30
        and np.count_nonzero(ray > -200) * spacing[axis] < 10
        for ray, axis in rays
    ]
    return sum(unobstructed) >= 2


def _is_beside_lung(hu: np.ndarray, point: np.ndarray, spacing: np.ndarray) -> bool:
    """Return whether the left-right line through `point` has a length of 30 mm that is mostly lung."""
    profile = _is_lung(hu[:, point[1], point[2]]).astype(float)
    return bool(uniform_filter1d(profile, max(round(30 / spacing[0]), 1)).max() > 0.8)


def _is_in_neck(hu: np.ndarray, point: np.ndarray, spacing: np.ndarray) -> bool:
    """Return whether the slice of `point` has less tissue than an adult's abdomen."""
    return np.count_nonzero(hu[::4, ::4, point[2]] > TISSUE_HU) * 16 * spacing[:2].prod() < MAX_NECK_AREA_MM2


def _is_above_both_lungs(hu: np.ndarray, point: np.ndarray, spacing: np.ndarray) -> bool:
    """Return whether rays to the left and right, `LUNG_DEPTH_MM` below `point`, both cross 20 mm of lung."""
    x, y, z = point
    profile = _is_lung(hu[:, y, max(z - round(LUNG_DEPTH_MM / spacing[2]), 0)])
    return bool(min(profile[:x].sum(), profile[x:].sum()) * spacing[0] >= 20)

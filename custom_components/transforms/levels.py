"""The map of vertebral levels on the scan's grid."""

import logging
import re
from dataclasses import dataclass

import cc3d
import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from nibabel.affines import apply_affine
from nibabel.orientations import aff2axcodes
from scipy.ndimage import maximum_filter

from custom_components.errors import BundleError
from custom_components.transforms.dens import find_dens
from custom_components.transforms.level_decoding import decode_levels
from custom_components.transforms.loading import Data, create_meta_tensor
from custom_components.transforms.masks import extract_mask
from custom_components.transforms.resampling import GridMapping
from custom_components.utils.levels import LEVEL_NAMES

logger = logging.getLogger(__name__)

#: The metadata key of `VertebraInstances`.
INSTANCES_KEY = "vertebra_instances"
#: A vertebra with this fraction of the volume of its larger neighbor has full weight. Smaller ones are cut.
FULL_VOLUME_FRACTION = 0.6
#: An island has less than this fraction of the volume of its vertebra.
MAX_ISLAND_FRACTION = 0.1
#: The coordinate of a `known_level` lies within this distance of a vertebra's centroid.
MAX_ANCHOR_DISTANCE_MM = 25


@dataclass(frozen=True, eq=False)
class VertebraInstances:
    """The separated vertebrae of one image, in craniocaudal order.

    Attributes:
        voxels: the (n, 3) indices of each vertebra on the working grid.
        scores: (vertebrae, 24) log-probabilities of C1 to L5.
    """

    voxels: list[np.ndarray]
    scores: np.ndarray


def parse_known_level(text: str) -> tuple[int, float]:
    """Return the VerSe number and the superior coordinate in mm of a `known_level` such as "L1:-152.5"."""
    numbers = {name: number for number, name in LEVEL_NAMES.items()}
    match = re.fullmatch(r"\s*(\w+)\s*:\s*(TOP|BOTTOM|[-+]?\d+\.?\d*)\s*", str(text).upper())
    if match is None or match[1] not in numbers:
        raise BundleError(
            "known_level must be a level from C1 to L6 and a position, such as C1:top, L5:bottom, or "
            f"L1:-152.5 for a superior coordinate in mm, got {text!r}"
        )
    return numbers[match[1]], {"TOP": np.inf, "BOTTOM": -np.inf}.get(match[2]) or float(match[2])


def compute_completeness(sizes: np.ndarray) -> np.ndarray:
    """Return a weight in (0, 1] for each vertebra of a column; below 1 for a cut one or a fragment."""
    return np.minimum(sizes / (FULL_VOLUME_FRACTION * maximum_filter(sizes, 3, mode="nearest")), 1)


def find_anchor(known_level: str, heights_mm: np.ndarray, sizes: np.ndarray) -> tuple[int, int]:
    """Return the index of the vertebra that `known_level` names, and its VerSe number.

    `heights_mm` and `sizes` are the superior coordinate and the voxel count of each vertebra of a column.
    """
    number, position = parse_known_level(known_level)
    if np.isinf(position):
        heights_mm = np.where(compute_completeness(sizes) == 1, heights_mm, np.nan)
    index = int(np.nanargmin(np.abs(heights_mm - np.clip(position, -1e5, 1e5))))
    if MAX_ANCHOR_DISTANCE_MM < abs(heights_mm[index] - position) < np.inf:
        raise BundleError(
            f"known_level {known_level} is outside the column, whose superior coordinates "
            f"range from {heights_mm.min():.0f} to {heights_mm.max():.0f} mm"
        )
    return index, number


class LabelVertebraed(MapTransform):
    """Number the `VertebraInstances` of `VertebraInferer`, and add "levels" and "level_confidence".

    "levels" has the VerSe number of each voxel of the mask. Without instances, as for weights that have no
    level heads, nothing is added. This transform follows `RestoreOriginalGridd` and any filter of the mask.

    Args:
        keys: the key of the mask.
        known_level: fixes the level of one vertebra; see `parse_known_level`.
    """

    def __init__(self, keys: KeysCollection = "pred", known_level: str | None = None) -> None:
        super().__init__(keys)
        self.known_level = known_level
        if known_level is not None:
            parse_known_level(known_level)  # rejects an invalid value before any case is predicted

    def __call__(self, data: Data) -> dict:
        (key,) = self.keys
        meta, scan = data.get(f"{key}_source_meta", {}), data["scan"]
        # A stock flip or rotation in preprocessing would reverse the order of the instances.
        if INSTANCES_KEY not in meta or aff2axcodes(meta["affine"])[1:] != ("A", "S"):
            if self.known_level is not None:
                raise BundleError(
                    "known_level requires VertebraInferer, RAS orientation, and weights with levels"
                )
            if INSTANCES_KEY in meta:
                logger.warning("no levels are assigned, because preprocessing flips or rotates the image")
            return dict(data)
        instances, affine = meta[INSTANCES_KEY], np.array(meta["affine"])
        levels, confidence = np.zeros(scan.voxels.shape, np.uint8, order="F"), None
        if instances.voxels:
            numbers, confidence = self._number_vertebrae(instances, affine)
            working, origin = _draw_instances(instances.voxels, numbers, affine)
            affine[:3, 3] = apply_affine(affine, origin)
            levels = GridMapping(affine, scan.affine, levels.shape).resample_labels(
                working, interpolate=False
            )
            levels *= extract_mask({**data, "pred": data[key]}).numpy()[0] > 0
        image = create_meta_tensor(levels, scan.affine, filename_or_obj=data[key].meta["filename_or_obj"])
        return {**data, "levels": image, "level_confidence": confidence}

    def _number_vertebrae(
        self, instances: VertebraInstances, affine: np.ndarray
    ) -> tuple[np.ndarray, float | None]:
        centroids = apply_affine(affine, [voxels.mean(0) for voxels in instances.voxels])
        sizes = np.array([len(voxels) for voxels in instances.voxels])
        weights = compute_completeness(sizes)
        known = None if self.known_level is None else find_anchor(self.known_level, centroids[:, 2], sizes)
        distances = np.linalg.norm(np.diff(centroids, axis=0), axis=1)
        numbers, probabilities = decode_levels(instances.scores * weights[:, None], distances, known)
        if not probabilities.any():
            if known:
                raise BundleError(
                    f"known_level {self.known_level} does not fit a column of {len(numbers)} vertebrae"
                )
            numbers[:] = 0  # more instances than a spine has; quality control reports the unnamed mask
        return numbers, None if known else float(probabilities[weights == 1].min())


def _draw_instances(
    groups: list[np.ndarray], numbers: np.ndarray, affine: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a map of `numbers` that is dilated into the background by 2 voxels, and its origin."""
    voxels = np.concatenate(groups)
    origin = voxels.min(0) - 2
    labels = np.zeros(voxels.max(0) - origin + 3, np.uint8)
    labels[tuple((voxels - origin).T)] = np.repeat(numbers, [len(group) for group in groups])
    _merge_islands(labels)
    if numbers[:2].tolist() == [1, 2]:
        labels[tuple((groups[0][find_dens(apply_affine(affine, groups[0]))] - origin).T)] = 2
    for size in ((3, 3, 1), (1, 1, 3), 3):  # in-plane first, so that a vertebra does not grow across a disc
        labels = np.where(labels > 0, labels, maximum_filter(labels, size))
    return labels, origin


def _merge_islands(labels: np.ndarray) -> None:
    """Give each island the number of the vertebra that it adjoins most, as for the tip of a long process."""
    components = cc3d.connected_components(labels)
    inside = labels > 0
    sizes, numbers = np.bincount(components[inside]), np.zeros(components.max() + 1, labels.dtype)
    numbers[components[inside]] = labels[inside]
    is_island = sizes < MAX_ISLAND_FRACTION * np.bincount(numbers, sizes)[numbers]
    contacts = cc3d.contacts(components, connectivity=6)
    for pair in sorted(contacts, key=contacts.__getitem__):
        for island, other in (pair, pair[::-1]):
            if is_island[island] and not is_island[other]:
                numbers[island] = numbers[other]
    labels[inside] = numbers[components[inside]]

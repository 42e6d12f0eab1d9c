"""Removal of false-positive connected components that keeps anatomy which a gap disconnects."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from skimage.draw import line_nd

from custom_components.errors import BundleError
from custom_components.transforms.airway_features import AirwayFeatures, measure_airway_features
from custom_components.transforms.components import ConnectedComponents, find_voxels
from custom_components.transforms.grid import reorient_to_ras
from custom_components.transforms.loading import Data, create_meta_tensor, get_scan
from custom_components.transforms.lumen import fill_wide_lumen
from custom_components.transforms.metal import remove_external_metal
from custom_components.transforms.regions import estimate_patient_scale
from custom_components.utils.boxes import Box, compute_bounding_box

FULL_BOX: Box = (slice(0, None),) * 3
#: The borders of bowel gas and mastoid cells resemble a little lung. A component with less than this
#: fraction of its volume in lung is the root only if it lies beside a lung, and has four times `in_lung_ml`.
MIN_IN_LUNG_FRACTION = 0.05
#: The weight of a trachea's volume, against intrapulmonary volume, in the selection of the tree's root.
TRACHEA_WEIGHT = 0.05
#: A trunk is the oesophagus if most of it lies in slices in which the tree already has this area.
TRACHEA_AREA_MM2 = 60


@dataclass(eq=False)
class ComponentFilterd(MapTransform):
    """Base class of the filters. They follow `RestoreOriginalGridd`, and use its "<key>_probability"."""

    keys: KeysCollection = "pred"  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__init__(self.keys)

    @abstractmethod
    def select_foreground(
        self, probability: np.ndarray, hu: np.ndarray, spacing: np.ndarray, box: Box = FULL_BOX
    ) -> np.ndarray:
        """Return the boolean foreground of `box`.

        Args:
            probability: the uint8 foreground probability in `box`; values above 127 are foreground.
            hu: the RAS-oriented scan.
            spacing: its voxel size in mm.
            box: the part of `hu` that contains the foreground.
        """

    def __call__(self, data: Data) -> dict:
        result, scan = dict(data), get_scan(data)
        hu, spacing = reorient_to_ras(scan.voxels, scan.affine)
        for key in self.key_iterator(data):
            if f"{key}_probability" not in data or data[key].shape[1:] != scan.voxels.shape:
                raise BundleError(f"{type(self).__name__} must follow RestoreOriginalGridd")
            output = np.zeros(scan.voxels.shape, np.uint8, order="F")
            classes, probability, filtered = (
                reorient_to_ras(array, scan.affine)[0]
                for array in (data[key].byte().numpy()[0], data[f"{key}_probability"].numpy()[0], output)
            )
            if box := compute_bounding_box(classes):
                sides = zip(box, data.get(f"{key}_box") or box, strict=True)
                box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in sides)
                # The mask takes precedence, because another transform may have changed it.
                probability = np.minimum(probability[box], 127, order="F")
                probability[find_voxels(classes[box])] = 255
                voxels = find_voxels(self.select_foreground(probability, hu, spacing, box))
                filtered[box][voxels] = np.maximum(classes[box][voxels], 1)
            filename = data[key].meta["filename_or_obj"]
            result[key] = create_meta_tensor(output, scan.affine, filename_or_obj=filename)
        return result


@dataclass(eq=False)
class FilterSpineComponentsd(ComponentFilterd):
    """Remove metal outside bone; keep the largest component, and those that continue the column.

    Args:
        keys: the keys of the masks.
        min_ml: if no component has this volume, the result is empty.
        near_ml, near_mm: a component of this volume is kept within this distance of a kept one.
        large_ml, large_mm: the same for a component above or below a kept one, as beyond a lytic vertebra.
    """

    min_ml: float = 0.5
    near_ml: float = 0.3
    near_mm: float = 8
    large_ml: float = 8
    large_mm: float = 120

    def select_foreground(
        self, probability: np.ndarray, hu: np.ndarray, spacing: np.ndarray, box: Box = FULL_BOX
    ) -> np.ndarray:
        remove_external_metal(mask := probability > 127, hu[box], spacing)
        components = ConnectedComponents(mask, spacing)
        volumes = components.volumes_ml
        components.kept = volumes >= max(volumes.max(initial=0), self.min_ml)
        radii = np.select([volumes >= self.large_ml, volumes >= self.near_ml], [self.large_mm, self.near_mm])
        for index, start, end in components.iterate_candidates(radii):
            gap = np.abs(end - start) * spacing
            components.kept[index] = np.linalg.norm(gap) <= self.near_mm or gap[2] > 1.5 * np.hypot(*gap[:2])
        return components.remove_rejected()


@dataclass(eq=False)
class FilterAirwayComponentsd(ComponentFilterd):
    """Keep the root component of the airway tree and its disconnected parts, and bridge gaps.

    The root has the largest intrapulmonary volume, to which a trachea adds `TRACHEA_WEIGHT` of its volume.
    Bowel gas can be larger than the tree, but is not surrounded by lung. The arguments are those of an
    adult. If they keep nothing in a narrower body, they are scaled by `estimate_patient_scale`.
    Gaps and holes in the air of the central airways are then filled by `fill_wide_lumen`.

    Args:
        keys: the keys of the masks.
        lobe_ml, in_lung_ml, lobe_mm: a component of `lobe_ml`, with `in_lung_ml` in lung, is a lobar tree
            if it lies beside a lung or has `MIN_IN_LUNG_FRACTION`. It is kept within `lobe_mm` of a kept
            component, as beyond a stenosis or a tumor.
        trunk_ml, trunk_mm: a component of `trunk_ml` that extends above the tree's centroid, such as the
            trachea above a stenosis, is kept within `trunk_mm`; within `lobe_mm` if it is larger than the
            tree. These gaps are not bridged.
        bridge_mm, bridge_probability: a gap of up to `bridge_mm` is bridged by a line, if each voxel of the
            line has at least `bridge_probability`.
    """

    lobe_ml: float = 0.25
    in_lung_ml: float = 0.03
    lobe_mm: float = 80
    trunk_ml: float = 1.5
    trunk_mm: float = 25
    bridge_mm: float = 5
    bridge_probability: float = 0.02

    def select_foreground(
        self, probability: np.ndarray, hu: np.ndarray, spacing: np.ndarray, box: Box = FULL_BOX
    ) -> np.ndarray:
        tree = self._select_tree(probability, hu, spacing, box, min_in_lung_ml=0)
        if not tree.any() and (scale := estimate_patient_scale(hu, spacing)) < 1:
            # An adult's head is as narrow as a child's chest, but its sinuses have no branches in lung.
            tree = self._select_tree(probability, hu, spacing / scale, box, min_in_lung_ml=self.lobe_ml)
        fill_wide_lumen(tree, hu[box], spacing)
        return tree

    def _select_tree(
        self, probability: np.ndarray, hu: np.ndarray, spacing: np.ndarray, box: Box, min_in_lung_ml: float
    ) -> np.ndarray:
        components = ConnectedComponents(probability > 127, spacing)
        volumes = components.volumes_ml
        features = measure_airway_features(components, hu, box, min_ml=self.lobe_ml)
        is_trunk = features.is_in_body & (volumes >= self.trunk_ml)
        is_trachea = features.is_tracheal & (volumes >= 2 * self.trunk_ml)
        is_thoracic_trachea = is_trachea & features.is_thoracic
        is_lobar = self._find_lobar_trees(features, volumes, has_trachea=is_thoracic_trachea.any())
        scores = features.in_lung_ml * is_lobar + TRACHEA_WEIGHT * volumes * is_thoracic_trachea
        # Without lung, as in a scan of the neck, only a trachea is visible.
        scores = scores if scores.any() else volumes * is_trachea
        if scores.any() and features.in_lung_ml[root := int(scores.argmax())] >= min_in_lung_ml:
            if features.is_thoracic[root]:  # thick slices leave few branches in the other lung's tree
                is_lobar |= features.is_thoracic & (features.in_lung_ml >= self.in_lung_ml)
            self._grow_tree(components, probability, root, is_lobar, is_trunk)
        return components.remove_rejected()

    def _find_lobar_trees(
        self, features: AirwayFeatures, volumes: np.ndarray, has_trachea: bool
    ) -> np.ndarray:
        """Find the components that have enough volume in lung to be the root."""
        is_pulmonary = features.in_lung_ml >= MIN_IN_LUNG_FRACTION * volumes
        is_lobar = features.is_in_body & (features.in_lung_ml >= self.in_lung_ml)
        is_lobar &= is_pulmonary | (features.is_thoracic & (features.in_lung_ml >= 4 * self.in_lung_ml))
        if not has_trachea:
            # A scan that is masked to the lungs has no body around them, like a channel in the table.
            is_lobar |= is_pulmonary & (features.in_lung_ml >= 2 * self.lobe_ml)
        return is_lobar

    def _grow_tree(
        self,
        components: ConnectedComponents,
        probability: np.ndarray,
        root: int,
        is_lobar: np.ndarray,
        is_trunk: np.ndarray,
    ) -> None:
        """Keep the component `root`, and the lobar trees and trunks within their distances of it."""
        components.kept[root] = True
        self._bridge_gaps(components, probability)
        z, previous = components.voxels[:, 2], components.kept.copy()
        is_trunk = is_trunk & (components.compute_means(z >= components.compute_means(z)[root]) > 0)
        is_major = is_lobar | (is_trunk & (components.volumes_ml > components.volumes_ml[root]))
        components.keep_neighbors(is_major * self.lobe_mm)
        area_mm2 = np.bincount(z, components.kept[components.ids]) * components.spacing[:2].prod()
        is_trunk &= components.compute_means(area_mm2[z] >= TRACHEA_AREA_MM2) < 0.5
        components.keep_neighbors(np.select([is_major, is_trunk], [self.lobe_mm, self.trunk_mm]))
        if (components.kept != previous).any():
            self._bridge_gaps(components, probability)

    def _bridge_gaps(self, components: ConnectedComponents, probability: np.ndarray) -> None:
        for index, start, end in components.iterate_candidates(np.full(len(components.kept), self.bridge_mm)):
            line = line_nd(start, end, endpoint=True)
            if probability[line].min() >= 256 * self.bridge_probability:
                components.kept[index] = components.mask[line] = True

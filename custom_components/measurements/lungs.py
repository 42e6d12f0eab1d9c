"""The aerated lungs of a CT scan, by thresholding a subsampled copy."""

from dataclasses import dataclass

import cc3d
import numpy as np
from scipy import ndimage

from custom_components.measurements.header_check import orient_to_ras
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.morphology import dilate_mask
from custom_components.utils.scan import Scan

#: Samples across the axial field of view. A count, unlike a distance, scales with the patient.
SAMPLE_COUNT = 110
MAX_SAMPLE_MM = 3.5
PARENCHYMA_HU = (-950, -400)
MIN_LUNG_ML = 20
#: The minimum fraction of a lung's interior in `PARENCHYMA_HU`; bowel gas has less.
MIN_PARENCHYMA_FRACTION = 0.3
#: The maximum fraction of a lung's interior within 3 samples of exterior air or of the scan's anterior or
#: posterior boundary; foam in the table has more.
MAX_SUPERFICIAL_FRACTION = 0.05
#: Lungs are truncated if the scan's boundary intersects this fraction of their largest cross-section.
TRUNCATION_FRACTION = 0.05
#: Lungs with this ratio of height to width inside the scan contain the hila. Complete lungs have about 0.9.
MIN_HEIGHT_TO_WIDTH = 0.6


@dataclass(frozen=True)
class Lungs:
    """The size and position of the aerated lungs.

    Attributes:
        volume_ml: the volume inside the scan, without the airway mask.
        top_mm: the superior coordinate of the higher apex, or of the scan's top if that truncates it.
        is_truncated: whether the lungs extend beyond the scan or its field of view.
        includes_hila: whether the scan has the full width and enough height to contain the main bronchi.
    """

    volume_ml: float
    top_mm: float
    is_truncated: bool
    includes_hila: bool


def measure_lungs(scan: Scan, airway_mask: np.ndarray) -> Lungs | None:
    """Measure the lungs of `scan`; return None if it shows none."""
    hu, airways, affine = _subsample_to_ras(scan, airway_mask)
    sample_ml = abs(np.linalg.det(affine[:3, :3])) / 1000
    air = (hu < PARENCHYMA_HU[1]) & ~airways
    parenchyma = air & (hu > PARENCHYMA_HU[0])
    exterior = _find_exterior_air(air, parenchyma)
    lungs = _select_lungs(air & ~exterior, parenchyma, exterior, MIN_LUNG_ML / sample_ml)
    box = compute_bounding_box(lungs)
    if box is None:
        return None

    areas = [lungs.sum(axis=axes) for axes in ((1, 2), (0, 2), (0, 1))]
    is_truncated = [area[0] + area[-1] > TRUNCATION_FRACTION * area.max() for area in areas]
    # In a slice where a lung reaches the padding around a circular field of view, it is exterior air.
    reaches_padding = np.count_nonzero(lungs & dilate_mask(exterior)) > TRUNCATION_FRACTION * areas[2].max()
    is_truncated_in_plane = is_truncated[0] or is_truncated[1] or reaches_padding
    width, _, height = np.linalg.norm(affine[:3, :3], axis=0) * lungs[box].shape
    return Lungs(
        volume_ml=float(areas[2].sum() * sample_ml),
        top_mm=float((np.argwhere(lungs) @ affine[2, :3]).max() + affine[2, 3] + affine[2, 2] / 2),
        is_truncated=bool(is_truncated_in_plane or is_truncated[2]),
        includes_hila=bool(not is_truncated_in_plane and height >= MIN_HEIGHT_TO_WIDTH * width),
    )


def _subsample_to_ras(scan: Scan, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return strided, RAS-oriented copies of the voxels and of `mask`, and their affine."""
    ras, ras_mask = orient_to_ras(scan), orient_to_ras(Scan(mask, scan.affine))
    sample_mm = min((ras.spacing * ras.voxels.shape)[:2].max() / SAMPLE_COUNT, MAX_SAMPLE_MM)
    strides = np.maximum(np.rint(sample_mm / ras.spacing), 1).astype(int)
    index = tuple(slice(None, None, stride) for stride in strides)
    # The first copy reads the scan in memory order; only the small array is transposed.
    hu, labels = (np.ascontiguousarray(volume.voxels[index].copy("K")) for volume in (ras, ras_mask))
    return hu, labels != 0, ras.affine @ np.diag([*strides, 1])


def _find_exterior_air(air: np.ndarray, parenchyma: np.ndarray) -> np.ndarray:
    """Return the axial 2D components of `air` that touch the border, except lung that a crop exposes."""
    in_plane = ndimage.generate_binary_structure(3, 1)
    in_plane[..., [0, 2]] = False
    labels, count = ndimage.label(air, in_plane, output=np.intp)
    is_exterior = np.zeros(count + 1, bool)
    is_exterior[labels[[0, -1]]] = is_exterior[labels[:, [0, -1]]] = True
    is_exterior &= np.bincount(labels[parenchyma], minlength=count + 1) < 0.7 * np.bincount(labels.ravel())
    return is_exterior[labels] & air


def _select_lungs(
    air: np.ndarray, parenchyma: np.ndarray, exterior: np.ndarray, min_count: float
) -> np.ndarray:
    """Return the lung components of `air`; each has `min_count` interior samples and 10% of the largest."""
    # Erosion separates the lungs from the esophagus, the bowel and partial volume around the airways.
    interior = ~dilate_mask(~air)
    labels = cc3d.connected_components(interior, connectivity=6)
    counts = np.bincount(labels[interior], minlength=1)
    outside = exterior.copy()
    outside[:, [0, -1]] = True
    parenchyma_counts, superficial_counts = (
        np.bincount(labels[interior & selection], minlength=len(counts))
        for selection in (parenchyma, dilate_mask(outside, axes=(0, 1), iterations=3))
    )
    is_lung = parenchyma_counts > MIN_PARENCHYMA_FRACTION * counts
    is_lung &= superficial_counts < MAX_SUPERFICIAL_FRACTION * counts
    is_lung &= counts >= max(min_count, 0.1 * counts[is_lung].max(initial=0))
    lungs = is_lung[labels]
    for _ in range(3):
        lungs = dilate_mask(lungs) & air
    return lungs

"""Heuristics on Hounsfield units that bound the region in which a structure can lie.

They only need a high recall: they save time, and the network makes the decision.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.ndimage import binary_erosion, maximum_filter1d

from custom_components.errors import BundleError
from custom_components.utils.boxes import Box, compute_bounding_box
from custom_components.utils.scan import AIR_HU

SAMPLE_MM = 3.0
MARGIN_MM = 12.0
TISSUE_HU = -500
LUNG_HU = (-950, TISSUE_HU)
BONE_HU = 120
#: The width of a slim adult, and the relative size of a newborn.
ADULT_WIDTH_MM, MIN_PATIENT_SCALE = 300, 0.3
AXIAL_FOOTPRINT = np.ones((3, 3, 1), bool)


def estimate_range(image: np.ndarray | torch.Tensor) -> tuple[float, float]:
    """Return the minimum and maximum of 48 to 96 samples along each long axis."""
    sample = image[tuple(slice(None, None, max(length // 48, 1)) for length in image.shape)]
    return float(sample.min()), float(sample.max())


def is_hounsfield(image: np.ndarray | torch.Tensor) -> bool:
    """Return False if the range of `image` is that of normalized intensities: narrow, or not negative."""
    low, high = estimate_range(image)
    return low < 0 and high - low > 256


def get_padding_value(image: torch.Tensor) -> float:
    """Return the value that represents air in `image`."""
    return AIR_HU if is_hounsfield(image) else estimate_range(image)[0]


def validate_intensity_range(image: torch.Tensor, hu: np.ndarray, network: torch.nn.Module | None) -> None:
    """Raise if `network` has a `hu_window` on another scale than `image`, the preprocessed `hu`."""
    if (window := getattr(getattr(network, "input", None), "hu_window", None)) is None:
        return
    (low, high), window = estimate_range(image), window.tolist()
    ratio = (high - low) / (window[1] - window[0])
    if ratio > 100 or (ratio < 0.2 and is_hounsfield(hu) and not is_hounsfield(image)):
        raise BundleError(
            f"the preprocessed intensities are in [{low:g}, {high:g}], but hu_window is {window}. "
            "The network scales hu_window to [-1, 1]; set it to the output range of preprocessing."
        )


def find_internal_air(sample: np.ndarray) -> np.ndarray:
    """Find air with tissue on all four sides in its axial slice, and lung, which a crop may expose."""
    tissue = sample > TISSUE_HU
    air = ~tissue
    for axis in (0, 1):
        air &= np.logical_or.accumulate(tissue, axis)
        air &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
    return air | binary_erosion((sample > LUNG_HU[0]) & ~tissue, AXIAL_FOOTPRINT)


def find_air_pockets(sample: np.ndarray) -> np.ndarray:
    """Find air 3 samples wide with tissue within 8 samples on all four sides: the trachea, or bowel."""
    pockets, tissue = binary_erosion(sample < -800, AXIAL_FOOTPRINT), sample > -200
    for axis in (0, 1):
        for origin in (-4, 4):
            pockets &= maximum_filter1d(tissue, 9, axis, mode="constant", origin=origin)
    return pockets


def find_dense_tissue(sample: np.ndarray) -> np.ndarray:
    """Find voxels above `BONE_HU` inside thick tissue, which excludes the table and cables."""
    return (sample > BONE_HU) & binary_erosion(sample > TISSUE_HU, AXIAL_FOOTPRINT, border_value=1)


REGIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"air": find_internal_air, "bone": find_dense_tissue}


def find_region(voxels: np.ndarray, spacing: np.ndarray, region: str) -> Box:
    """Return the box of `region` in an RAS-oriented scan; the full scan for "scan" or an empty region."""
    full_box = tuple(slice(0, length) for length in voxels.shape)
    if region == "scan" or not is_hounsfield(voxels):
        return full_box
    steps = np.maximum(SAMPLE_MM // spacing, 1).astype(int)
    sample = np.ascontiguousarray(voxels[:: steps[0], :: steps[1], :: steps[2]])
    margins = np.ceil(MARGIN_MM / (steps * spacing)).astype(int).tolist()
    if (box := compute_bounding_box(REGIONS[region](sample), margins)) is None:
        return full_box
    return tuple(
        slice(side.start * step, min(side.stop * step, length))
        for side, step, length in zip(box, steps.tolist(), voxels.shape, strict=True)
    )


def estimate_patient_scale(hu: np.ndarray, spacing: np.ndarray) -> float:
    """Return the patient's width over `ADULT_WIDTH_MM`, at most 1; 1 if the scan cuts both sides."""
    steps = np.maximum(np.array(hu.shape) // (128, 64, 32), 1)
    tissue = hu[:: steps[0], :: steps[1], :: steps[2]].max(axis=(1, 2)) > TISSUE_HU
    if tissue[0] and tissue[-1]:
        return 1.0
    return float(np.clip(tissue.sum() * steps[0] * spacing[0] / ADULT_WIDTH_MM, MIN_PATIENT_SCALE, 1))

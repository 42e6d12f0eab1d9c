"""A disk cache of preprocessed training cases, so that memory use does not grow with their number."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.ndimage import minimum_filter
from skimage.morphology import skeletonize

from custom_components.data.distributed import get_rank
from custom_components.errors import BundleError
from custom_components.outputs.atomic import translate_write_errors
from custom_components.transforms.loading import get_ras_affine
from custom_components.transforms.regions import is_hounsfield
from custom_components.transforms.resampling import GridMapping
from custom_components.utils.boxes import compute_bounding_box

#: A cached target voxel is one byte: the class index in the low bits, and two flags.
CLASS_BITS, CENTERLINE_BIT, IGNORE_BIT = 0b0011_1111, 0b0100_0000, 0b1000_0000
#: The kinds of patch centers, and the number that is stored of each kind for each case.
CENTER_KINDS, CENTER_COUNT = ("foreground", "hard_negative", "uniform"), 4096


def unpack_target(target: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the uint8 "label", "centerline" and "ignore" of a packed target."""
    return {"label": target & CLASS_BITS, "centerline": (target >> 6) & 1, "ignore": target >> 7}


@dataclass(frozen=True, eq=False)
class CachedCase:
    """The files of one case.

    Attributes:
        stem: their common path prefix.
        affine, shape, channel_count: those of the cached image.
        centers: for each of `CENTER_KINDS`, (n, 3) voxel indices.
        is_rescaled: whether preprocessing changed the intensities from Hounsfield units to another scale.
        padding_value: the image value outside the grid.
        centroids: if the class indices are VerSe numbers, the voxel position of each complete vertebra.
    """

    stem: Path
    affine: np.ndarray
    shape: tuple[int, ...]
    channel_count: int
    centers: list[np.ndarray]
    is_rescaled: bool
    padding_value: float
    centroids: dict[int, np.ndarray] | None = None

    def load_array(self, name: str) -> np.ndarray:
        """Memory-map the (C, x, y, z) "image" or the (1, x, y, z) "target"."""
        return np.load(f"{self.stem}_{name}.npy", mmap_mode="c")


class MemmapCache:
    """Stores cases in a temporary subdirectory of `parent_directory`, until `close` or garbage collection.

    Args:
        parent_directory: is created if necessary. Caches that a killed run left in it are removed.
        hard_negative_hu_range: background in this range is easily confused with the foreground.
        centerline: compute the skeleton of the label, and center four of five foreground patches on it, so
            that branches are sampled by length instead of volume.
    """

    def __init__(
        self,
        parent_directory: str | Path,
        hard_negative_hu_range: Sequence[float] = (-np.inf, np.inf),
        centerline: bool = False,
    ) -> None:
        self.parent_directory, self.centerline = Path(parent_directory), centerline
        self.hard_negative_hu_range = hard_negative_hu_range
        self._directory: TemporaryDirectory | None = None
        self._case_count = 0

    def add_case(self, data: dict, padding_value: float) -> CachedCase:
        """Store a preprocessed "image", and its "label" and "ignore", which may be on other grids."""
        image, affine = data["image"].as_tensor().cpu(), get_ras_affine(data["image"])
        if image.ndim != 4:
            raise BundleError(
                f"preprocessing must return a (C, x, y, z) image, got shape {tuple(image.shape)}"
            )
        voxels = np.ascontiguousarray(image if image.dtype == torch.float16 else image.float())
        target = self._pack_target(data, affine, voxels.shape[1:])
        centers = self._sample_centers(voxels[0], target)
        is_rescaled = is_hounsfield(data["scan"].voxels) and not is_hounsfield(image)
        with translate_write_errors(self.parent_directory):
            self._case_count += 1
            stem = self._get_directory() / str(self._case_count)
            for name, values in (("image", voxels), ("target", target[None])):
                np.save(f"{stem}_{name}.npy", values)
        return CachedCase(stem, affine, target.shape, len(voxels), centers, is_rescaled, padding_value)

    def close(self) -> None:
        """Delete the cached files."""
        if self._directory is not None:
            self._directory.cleanup()

    def _get_directory(self) -> Path:
        if self._directory is None:
            prefix = f"patch-cache-{get_rank()}-"
            self.parent_directory.mkdir(parents=True, exist_ok=True)
            for stale in [*self.parent_directory.glob(f"{prefix}*"), self.parent_directory / prefix[:-1]]:
                shutil.rmtree(stale, ignore_errors=True)
            self._directory = TemporaryDirectory(prefix=prefix, dir=self.parent_directory)
        return Path(self._directory.name)

    def _pack_target(self, data: dict, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        def resample_mask(key: str, interpolate: bool) -> np.ndarray:
            mask = convert_to_class_indices(data[key].as_tensor().cpu())[0].numpy()
            return GridMapping(get_ras_affine(data[key]), affine, shape).resample_labels(mask, interpolate)

        target = resample_mask("label", interpolate=True).copy(order="C")
        if self.centerline and (box := compute_bounding_box(target, margin=1)):
            target[box][skeletonize(target[box] > 0)] |= CENTERLINE_BIT
        if box := compute_bounding_box(ignore := resample_mask("ignore", interpolate=False)):
            target[box] |= ignore[box] * np.uint8(IGNORE_BIT)
        return target

    def _sample_centers(self, image: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
        rng = np.random.default_rng(0)

        def sample_voxels(mask: np.ndarray, step: int, count: int = CENTER_COUNT) -> np.ndarray:
            indices = np.flatnonzero(mask)
            indices = rng.choice(indices, min(count, len(indices)), replace=False)
            return step * np.stack(np.unravel_index(indices, mask.shape), axis=1)

        bits = CENTERLINE_BIT if self.centerline else CLASS_BITS
        foreground = sample_voxels((target & bits > 0) & (target < IGNORE_BIT), 1)
        if self.centerline:  # wide structures, such as the trachea, have a small fraction of the skeleton
            coarse = target[::2, ::2, ::2]
            by_volume = sample_voxels((coarse > 0) & (coarse < IGNORE_BIT), 2, len(foreground) // 4)
            foreground = np.concatenate([foreground, by_volume])
        coarse_image, (low, high) = image[::4, ::4, ::4].astype(np.float32), self.hard_negative_hu_range
        in_range = (coarse_image >= low) & (coarse_image <= high)
        in_range &= ~minimum_filter(in_range, 3)  # only the border: a patch of room air has no information
        negatives = sample_voxels(in_range & (target[::4, ::4, ::4] == 0), 4)
        uniform = sample_voxels(target[::4, ::4] < IGNORE_BIT, 1) * (4, 4, 1)  # from every axial slice
        uniform = uniform if len(uniform) else np.array([image.shape]) // 2
        negatives = negatives if len(negatives) else uniform
        foreground = foreground if len(foreground) else negatives
        return [centers.astype(np.int16) for centers in (foreground, negatives, uniform)]


def convert_to_class_indices(label: torch.Tensor) -> torch.Tensor:
    """Return `label` as uint8. An interpolated binary mask is rounded; interpolated classes are an error."""
    if not label.is_floating_point():
        return label.byte()
    rounded = label.round()
    if rounded.max() > 1 and (label - rounded).abs().max() > 1e-3:
        raise BundleError(
            'a transform interpolated between class indices; set its mode for "label" to "nearest"'
        )
    return rounded.byte()

"""Training patches with the targets of the spine network's level heads."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from custom_components.data.cache import CLASS_BITS, CachedCase, convert_to_class_indices
from custom_components.data.patch_reader import PatchReader, PatchRegion
from custom_components.data.patch_transforms import AUXILIARY_KEYS, list_leaf_transforms
from custom_components.data.patches import RandomPatchDataset
from custom_components.networks.vertebra_network import CROP_SIZE, CROP_STEP
from custom_components.transforms.augmentation import RandPatchTransformd
from custom_components.transforms.loading import create_meta_tensor, get_ras_affine
from custom_components.transforms.resampling import GridMapping
from custom_components.utils.levels import get_level_class

#: The cached class index of foreground whose level is not known.
UNKNOWN_LEVEL = CLASS_BITS
#: A vertebra with this fraction of its voxels on an axial or coronal face of the grid is cut.
MAX_FACE_FRACTION = 0.012
#: The standard deviation of a crop's position, in voxels.
CROP_JITTER = 1.7
#: The probability that a crop is narrowed from both sides, as in a sagittal reconstruction of the spine.
NARROW_CROP_PROB = 0.3
#: A level is sampled in proportion to this power of its frequency, so that rare levels are learned too.
FREQUENCY_EXPONENT = 0.3


class LevelPatchDataset(RandomPatchDataset):
    """A `RandomPatchDataset` that also supervises the level heads, if `include_levels` is set.

    A sample then has three more keys:

    - "offsets": (4, *roi_size); the vector in mm to the centroid of the voxel's vertebra, and its weight,
      which is 0 where the level is not known.
    - "crops": (`crop_count`, *`CROP_SIZE`) images of random vertebrae of any case.
    - "crop_classes": their level classes, or -1.

    Args:
        crop_count: the number of crops in a sample.
        args, options: the arguments of the base class.
    """

    auxiliary_keys = (*AUXILIARY_KEYS, "levels")
    include_levels = False

    def __init__(self, *args: Any, crop_count: int = 2, **options: Any) -> None:
        super().__init__(*args, **options)
        self.crop_count = crop_count

    @property
    def has_levels(self) -> bool:
        """Whether the label of a cached case has VerSe numbers."""
        return any(case.centroids for case in self.cases)

    def _cache_case(self, data: dict) -> CachedCase:
        if "reference_levels" not in data:
            return super()._cache_case(data)
        affine, shape = get_ras_affine(data["image"]), data["image"].shape[1:]
        mask, numbers = (
            GridMapping(get_ras_affine(data[key]), affine, shape).resample_labels(
                convert_to_class_indices(data[key].as_tensor().cpu())[0].numpy(), interpolate=key == "label"
            )
            for key in ("label", "reference_levels")
        )
        levels = np.where(numbers > 0, numbers, np.uint8(UNKNOWN_LEVEL)) * (mask > 0)
        case = super()._cache_case(data | {"label": create_meta_tensor(levels, affine)})
        centroids = {}
        for number, box in enumerate(ndimage.find_objects(numbers), start=1):
            if box is not None:
                voxels = np.argwhere(numbers[box] == number) + [side.start for side in box]
                on_face = ((voxels == 0) | (voxels == np.subtract(shape, 1)))[:, 1:].any(1)
                if on_face.mean() < MAX_FACE_FRACTION:
                    centroids[number] = voxels.mean(0)
        return replace(case, centroids=centroids)

    def _read_patches(self, regions: list[PatchRegion], reader: PatchReader) -> dict:
        patch = reader.read_patches(regions)
        label = patch["label"].clamp(max=1) if self._has_numbers else patch["label"]
        return patch | {"label": label, "levels": patch["label"]}

    def _create_tensors(
        self, patch: dict, regions: list[PatchRegion], reader: PatchReader, rng: np.random.Generator
    ) -> dict[str, torch.Tensor]:
        levels = patch["levels"].as_subclass(torch.Tensor)
        if levels.is_floating_point():  # a stock transform may have interpolated between two levels
            levels = levels.round() * ((levels - levels.round()).abs() < 1e-3)
        tensors = super()._create_tensors(patch | {"levels": levels}, regions, reader, rng)
        levels = tensors.pop("levels")
        if not self.include_levels:
            return tensors
        transform = np.linalg.solve(regions[0].affine, get_ras_affine(patch["image"]))
        offsets = [
            _compute_offsets(values, region.affine @ transform, region.case)
            for values, region in zip(levels, regions, strict=True)
        ]
        crops, classes = zip(
            *(self._sample_crops(len(regions), reader, rng) for _ in range(self.crop_count)), strict=True
        )
        return tensors | {
            "offsets": torch.cat(offsets),
            "crops": torch.cat(crops),
            "crop_classes": torch.tensor(classes).flatten(),
        }

    @cached_property
    def _has_numbers(self) -> bool:
        return any(case.centroids is not None for case in self.cases)

    @cached_property
    def _vertebra_table(self) -> tuple[list[tuple[CachedCase, int]], np.ndarray]:
        """The case and the number of each complete vertebra, and its sampling probability."""
        vertebrae = [(case, number) for case in self.cases for number in case.centroids or ()]
        weights = np.repeat(np.sqrt(self.weights), [len(case.centroids or ()) for case in self.cases])
        numbers = np.array([number for _, number in vertebrae], int)
        weights *= np.bincount(numbers, weights)[numbers] ** (FREQUENCY_EXPONENT - 1)
        return vertebrae, weights / weights.sum()

    @cached_property
    def _intensity_transforms(self) -> list[RandPatchTransformd]:
        leaves = list_leaf_transforms(self.random_transforms)
        return [leaf for leaf in leaves if isinstance(leaf, RandPatchTransformd) and leaf.keys == ("image",)]

    def _sample_crops(
        self, count: int, reader: PatchReader, rng: np.random.Generator
    ) -> tuple[torch.Tensor, list[int]]:
        """Return (count, *CROP_SIZE) images of random vertebrae, and their level classes."""
        (vertebrae, probabilities), size = self._vertebra_table, np.array(CROP_SIZE)
        if not vertebrae:  # the cases with levels belong to other ranks
            return torch.zeros(count, *CROP_SIZE, device=reader.device), [-1] * count
        regions, classes = [], []
        for index in rng.choice(len(vertebrae), count, p=probabilities):
            case, number = vertebrae[index]
            center = (case.centroids or {})[number] + rng.normal(0, CROP_JITTER, 3)
            pose = self.pose(rng) if self.pose else None
            matrix = (np.eye(3) if pose is None else pose) * (rng.choice((-1, 1)), 1, 1) * CROP_STEP
            regions.append(PatchRegion(case, np.rint(center - (size - 1) / 2).astype(int), size, matrix))
            classes.append(get_level_class(number))
        crops: dict = reader.read_patches(regions)
        for transform in self._intensity_transforms:
            crops = transform(crops)
        images = crops["image"].as_subclass(torch.Tensor)
        if rng.random() < NARROW_CROP_PROB:
            margin = rng.integers(1, size[0] // 3)
            images[:, :margin] = images[:, -margin:] = regions[0].case.padding_value
        return images, classes


def _compute_offsets(levels: torch.Tensor, affine: np.ndarray, case: CachedCase) -> torch.Tensor:
    """Return the "offsets" of a patch of `levels`, whose `affine` includes the random transforms."""
    table, spacing = np.zeros((UNKNOWN_LEVEL + 1, 4), np.float32), np.linalg.norm(case.affine[:3, :3], axis=0)
    if case.centroids:
        centroids = apply_affine(np.linalg.solve(affine, case.affine), list(case.centroids.values()))
        table[list(case.centroids)] = np.column_stack([centroids * spacing, np.ones(len(centroids))])
    offsets = torch.from_numpy(table).to(levels.device, non_blocking=True)[levels.long()].movedim(-1, 0)
    for axis, size in enumerate(levels.shape):
        indices = torch.arange(size, device=levels.device).view(-1, *[1] * (2 - axis))
        offsets[axis].sub_(indices, alpha=spacing[axis])
    return offsets

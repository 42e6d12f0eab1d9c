"""An infinite dataset of random training patches."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from monai.transforms import Compose, RandomizableTrait
from torch.utils.data import IterableDataset, get_worker_info
from tqdm import tqdm

from custom_components.data.cache import (
    CENTER_KINDS,
    CachedCase,
    MemmapCache,
    convert_to_class_indices,
)
from custom_components.data.distributed import get_rank, partition_for_rank
from custom_components.data.patch_reader import PatchReader, PatchRegion
from custom_components.data.patch_transforms import (
    AUXILIARY_KEYS,
    include_auxiliary_keys,
    is_channelwise,
    list_leaf_transforms,
)
from custom_components.data.validation import load_item
from custom_components.errors import BundleError
from custom_components.transforms.regions import get_padding_value, validate_intensity_range


class RandomPatchDataset(IterableDataset):
    """Yields a float32 "image" and its uint8 "label", "centerline" and "ignore", each (C, *roi_size).

    Args:
        data: the items. An item's "weight" multiplies its sampling probability.
        transform: the deterministic preprocessing, which must include `LoadAlignedLabeld`.
        cache: stores the preprocessed cases.
        roi_size: the patch size. Two values select axial slices; -1 spans an axis.
        sampling_ratios: the ratios of patches on the foreground, on hard negatives, and at uniform positions.
        pose: samples the rotation and scale of each patch.
        random_transforms: dictionary transforms of each (C, x, y, z) patch; z has length 1 for slices.
        slab_overlap: if given, patches start only where slabs that overlap by this many slices start.
        device: runs `pose` and `random_transforms`. Loader workers use the CPU.
        group_size: the number of patches that pass through `random_transforms` together, as channels, so
            that they share its parameters and its kernel launches. It is 1 unless `is_channelwise` holds.
    """

    auxiliary_keys: tuple[str, ...] = AUXILIARY_KEYS

    def __init__(
        self,
        data: Sequence[dict],
        transform: Callable[[dict], dict],
        cache: MemmapCache,
        roi_size: Sequence[int],
        sampling_ratios: Sequence[float] = (1, 0, 0),
        pose: Callable[[np.random.Generator], np.ndarray | None] | None = None,
        random_transforms: Sequence[Callable] = (),
        slab_overlap: int | None = None,
        device: str | torch.device = "cpu",
        group_size: int = 1,
    ) -> None:
        for leaf in list_leaf_transforms(transform):
            if isinstance(leaf, RandomizableTrait):
                raise BundleError(
                    f"preprocessing is cached; move {type(leaf).__name__} to train#random_transforms"
                )
        self.data, self.transform, self.cache, self.pose = data, transform, cache, pose
        self.is_2d, self.slab_overlap, self.device = len(roi_size) == 2, slab_overlap, torch.device(device)
        self.roi_size = np.array([*roi_size, 1] if self.is_2d else roi_size)
        self.sampling_ratios = np.array(sampling_ratios) / sum(sampling_ratios)
        self.random_transforms = include_auxiliary_keys(Compose(list(random_transforms)), self.auxiliary_keys)
        is_groupable = min(roi_size) > 0 and is_channelwise(self.random_transforms)
        self.group_size = max(group_size, 1) if is_groupable else 1
        self.cases: list[CachedCase] = []
        self.weights: list[float] = []

    def fill_cache(self, network: torch.nn.Module | None = None) -> None:
        """Preprocess this rank's items, and validate their intensity scale against `network`.

        Call this before loader workers start, so that they share the cache.
        """
        items = partition_for_rank(self.data)[len(self.cases) :]
        for item in tqdm(items, "Preparing scans", leave=False, disable=None if items else True):
            data = load_item(item, self.transform)
            image = data["image"].as_tensor()
            validate_intensity_range(image, data["scan"].voxels, network)
            self.cases.append(self._cache_case(data))
            self.weights.append(item.get("weight", 1) * (image.shape[-1] if self.is_2d else 1))
            leaves = list_leaf_transforms(self.random_transforms)
            names = {type(leaf).__name__: 0 for leaf in leaves if getattr(leaf, "requires_hounsfield", False)}
            if self.cases[-1].is_rescaled and names:
                raise BundleError(
                    f"preprocessing rescales the intensities, but {', '.join(names)} require "
                    "Hounsfield units; replace train#random_transforms"
                )

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        self.fill_cache()
        # PyTorch's generator is seeded for the run, and differently in each loader worker.
        rng = np.random.default_rng([int(torch.randint(2**31, ())), get_rank()])
        self.random_transforms.set_random_state(int(rng.integers(2**31)))
        reader = PatchReader.create_for_device(torch.device("cpu") if get_worker_info() else self.device)
        probabilities = np.array(self.weights) / sum(self.weights)
        count = self.group_size if self.cases[0].channel_count == 1 else 1
        while True:
            indices = rng.choice(len(self.cases), count, p=probabilities)
            regions = [self._sample_region(self.cases[index], rng) for index in indices]
            groups = self.random_transforms(self._read_patches(regions, reader))
            for group in groups if isinstance(groups, list) else [groups]:
                tensors = self._create_tensors(group, regions, reader, rng)
                for values in zip(*(x.chunk(count) for x in tensors.values()), strict=True):
                    yield dict(zip(tensors, values, strict=True))

    def _cache_case(self, data: dict) -> CachedCase:
        return self.cache.add_case(data, get_padding_value(data["image"].as_tensor()))

    def _read_patches(self, regions: list[PatchRegion], reader: PatchReader) -> dict:
        return reader.read_patches(regions)

    def _create_tensors(
        self, patch: dict, regions: list[PatchRegion], reader: PatchReader, rng: np.random.Generator
    ) -> dict[str, torch.Tensor]:
        """Return the tensors of the transformed `patch` of `regions`, without metadata."""
        tensors = {
            key: patch[key].as_subclass(torch.Tensor) for key in ("image", "label", *self.auxiliary_keys)
        }
        tensors = {k: x.float() if k == "image" else convert_to_class_indices(x) for k, x in tensors.items()}
        return {key: x[..., 0] if self.is_2d else x for key, x in tensors.items()}

    def _sample_region(self, case: CachedCase, rng: np.random.Generator) -> PatchRegion:
        shape, size = case.shape, np.where(self.roi_size < 0, case.shape, self.roi_size)
        centers = case.centers[rng.choice(len(CENTER_KINDS), p=self.sampling_ratios)]
        # As in a sliding window, the sampled voxel may lie anywhere except the outer eighth of the patch.
        start = centers[rng.integers(len(centers))] - rng.integers(size // 8, size - size // 8)
        if self.slab_overlap is not None:
            start[2] = rng.choice(range(0, max(shape[2] - self.slab_overlap, 1), size[2] - self.slab_overlap))
        matrix = self.pose(rng) if self.pose else None
        return PatchRegion(case, np.where(self.roi_size < 0, 0, start), size, matrix)

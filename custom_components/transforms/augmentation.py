"""Random transforms that simulate differences between patients and between CT scanners.

Each takes (C, x, y, z) patches on any device, and reads no value back from it. The channels may be separate
patches, each with its label; they share the random parameters, which are drawn on the host.
"""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, RandomizableTransform
from torch.nn.functional import avg_pool3d, interpolate

from custom_components.transforms.loading import Data
from custom_components.utils.scan import AIR_HU

AXIAL_DIMS, SPATIAL_DIMS = (-3, -2), (-3, -2, -1)


@dataclass(eq=False)
class RandPatchTransformd(MapTransform, RandomizableTransform):
    """Base class: with probability `prob`, apply `transform_patch` to each key with the same parameters.

    Attributes:
        requires_hounsfield: whether the parameters assume an image in Hounsfield units.
    """

    keys: KeysCollection = "image"  # type: ignore[assignment]
    prob: float = 1.0
    requires_hounsfield: ClassVar[bool] = True

    def __post_init__(self) -> None:
        prob = self.prob  # `MapTransform.__init__` calls the next base class with its default of 1
        MapTransform.__init__(self, self.keys)
        RandomizableTransform.__init__(self, prob)

    @abstractmethod
    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        """Return the transformed `patch`, which is `data[key]` without its metadata. Do not modify it."""

    def __call__(self, data: Data) -> dict:
        self.randomize(None)
        result = dict(data)
        if self._do_transform:
            seed = self.R.randint(2**31)
            for key in self.key_iterator(data):
                patch = self.transform_patch(_strip_meta(data[key]), key, data, np.random.default_rng(seed))
                is_meta = isinstance(data[key], MetaTensor)
                result[key] = (
                    MetaTensor(patch).copy_meta_from(data[key], copy_attr=False) if is_meta else patch
                )
        return result


def _strip_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def smooth_axes(image: torch.Tensor, amount: float, dims: Sequence[int]) -> torch.Tensor:
    """Convolve with (amount, 1 - 2 amount, amount) along each of `dims`. A negative `amount` sharpens."""
    for dim in dims:
        difference = image.diff(dim=dim)
        image = image.clone()
        image.narrow(dim, 0, difference.shape[dim]).add_(difference, alpha=amount)
        image.narrow(dim, 1, difference.shape[dim]).sub_(difference, alpha=amount)
    return image


def create_coordinates(patch: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the x, y and z indices of `patch`, which broadcast against each other."""
    axes = [torch.arange(size, device=patch.device).float() for size in patch.shape[1:]]
    return axes[0][:, None, None], axes[1][:, None], axes[2]


def create_generator(patch: torch.Tensor, rng: np.random.Generator) -> torch.Generator | None:
    """Return a generator on the device of `patch`, seeded from `rng`. The "meta" device has none."""
    return None if patch.is_meta else torch.Generator(patch.device).manual_seed(int(rng.integers(2**31)))


def create_smooth_field(
    patch: torch.Tensor, knot_counts: int | Sequence[int], rng: np.random.Generator
) -> torch.Tensor:
    """Return a (1, x, y, z) field on `patch` that interpolates uniform random values in [0, 1]."""
    knots = torch.from_numpy(rng.random((1, 1, *np.broadcast_to(knot_counts, 3)), np.float32))
    return interpolate(
        knots.to(patch.device, non_blocking=True), patch.shape[1:], mode="trilinear", align_corners=True
    )[0]


@dataclass(eq=False)
class RandScaleAttenuationd(RandPatchTransformd):
    """Scale the attenuation above `pivot_hu` by a log-uniform factor in `gain`, and add up to ±`shift_hu`.

    With a soft-tissue pivot this simulates bone density, contrast agent and tube voltage; with an air
    pivot, lung inflation.
    """

    pivot_hu: float = 0
    gain: Sequence[float] = (0.8, 1.25)
    shift_hu: float = 0

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        gain = float(np.exp(rng.uniform(*np.log(self.gain))))
        patch = patch + (gain - 1) * (patch - self.pivot_hu).clamp_(min=0)
        return patch.add_(rng.uniform(-self.shift_hu, self.shift_hu))


@dataclass(eq=False)
class RandBoneLossd(RandPatchTransformd):
    """Simulate osteoporosis, in which marrow can have a lower attenuation than muscle.

    Args:
        min_gain, pivot_hu: a smooth random field in [`min_gain`, 1] scales the attenuation above `pivot_hu`.
        fat_hu, cortex_hu: the interior of the label loses up to `fat_hu`, and nothing above `cortex_hu`.
        label_key: the key of the vertebra label.
    """

    min_gain: float = 0.3
    pivot_hu: float = 50
    fat_hu: float = 90
    cortex_hu: float = 400
    label_key: str = "label"

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        severity = create_smooth_field(patch, 5, rng)
        patch = patch - (1 - self.min_gain) * severity * (patch - self.pivot_hu).clamp_(min=0)
        interior = smooth_axes((_strip_meta(data[self.label_key]) > 0).float(), 1 / 3, SPATIAL_DIMS * 2)
        marrow = (4 * interior - 3).clamp_(min=0) * (1 - patch / self.cortex_hu).clamp_(0, 1)
        return patch - rng.uniform(0, self.fat_hu) * marrow


@dataclass(eq=False)
class RandReconstructionKerneld(RandPatchTransformd):
    """Smooth or sharpen the axial slices, as reconstruction kernels do."""

    requires_hounsfield = False

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        return smooth_axes(patch, rng.uniform(-0.35, 0.3), AXIAL_DIMS)


@dataclass(eq=False)
class RandCorrelatedNoised(RandPatchTransformd):
    """Add Gaussian noise with a standard deviation of up to `max_hu`, and a random in-plane correlation."""

    max_hu: float = 50

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        generator = create_generator(patch, rng)
        amount = rng.uniform(0, 0.25)
        noise = smooth_axes(
            torch.randn(patch.shape, generator=generator, device=patch.device), amount, AXIAL_DIMS
        )
        deviation = 2 * amount**2 + (1 - 2 * amount) ** 2
        return patch.add(noise, alpha=rng.uniform(0, self.max_hu) / deviation)


@dataclass(eq=False)
class RandThickSlicesd(RandPatchTransformd):
    """Average into slices of up to `max_voxels` along one axis, and interpolate back.

    `axis_probs` are the probabilities of sagittal, coronal and axial slices.
    """

    max_voxels: float = 4
    axis_probs: Sequence[float] = (0.2, 0.1, 0.7)
    requires_hounsfield = False

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        dim, thickness = int(rng.choice(SPATIAL_DIMS, p=self.axis_probs)), rng.uniform(1.2, self.max_voxels)
        centers = np.arange(-rng.random() * thickness, patch.shape[dim] + thickness, thickness)
        distance = np.abs(centers[:, None] - np.arange(patch.shape[dim]))
        downsampling = np.clip(thickness / 2 + 0.5 - distance, 1e-9, 1)
        upsampling = np.maximum(1 - distance / thickness, 0).T
        matrix = torch.from_numpy(upsampling @ (downsampling / downsampling.sum(1, keepdims=True)))
        matrix = matrix.to(patch.dtype).to(patch.device, non_blocking=True)
        return (patch.movedim(dim, -1) @ matrix.T).movedim(-1, dim).contiguous()


@dataclass(eq=False)
class RandBlurBranchesd(RandPatchTransformd):
    """Blur up to `count` short segments of thin branches, as motion does, so that a network bridges gaps.

    Args:
        count: the maximum number of segments.
        radius: the range of the radius of each blurred ball, in voxels.
        label_key, centerline_key: the keys of the airway label and its centerline, which are not changed.
    """

    count: int = 3
    radius: Sequence[float] = (2, 4)
    label_key: str = "label"
    centerline_key: str = "centerline"
    requires_hounsfield = False

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        label, centerline = (_strip_meta(data[k]).bool() for k in (self.label_key, self.centerline_key))
        blocks = avg_pool3d(label.float(), [min(size, 4) for size in label.shape[1:]], ceil_mode=True)
        is_thin = interpolate(smooth_axes(blocks, 1 / 3, SPATIAL_DIMS)[None], label.shape[1:])[0] < 1 / 8
        generator = create_generator(patch, rng)
        priorities = torch.rand(label.shape, generator=generator, device=patch.device) * (
            centerline & is_thin
        )
        values, indices = priorities.flatten(1).topk(self.count)
        weight, coordinates = torch.zeros_like(priorities), create_coordinates(patch)
        for value, index in zip(
            values.T[..., None, None, None], indices.T[..., None, None, None], strict=True
        ):
            _, height, depth = patch.shape[1:]
            center = index // (height * depth), index // depth % height, index % depth
            x, y, z = ((axis - at).square() for axis, at in zip(coordinates, center, strict=True))
            exponent = ((x + y + z) / rng.uniform(self.radius[0], self.radius[1]) ** 2).clamp_(max=5) ** 2
            weight = torch.maximum(weight, torch.exp(-exponent) * (value > 0))
        return patch.lerp(smooth_axes(patch, 0.3, SPATIAL_DIMS * 3), weight)


@dataclass(eq=False)
class RandTruncateFOVd(RandPatchTransformd):
    """End the field of view inside the patch. The first key is padded with air, and the others with 0."""

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        dim = int(rng.choice(SPATIAL_DIMS, p=(0.25, 0.15, 0.6)))
        length = int(rng.integers(patch.shape[dim] * 3 // 4 + 1))
        start = 0 if rng.random() < 0.25 else patch.shape[dim] - length
        patch = patch.clone()
        patch.narrow(dim, start, length).fill_(AIR_HU if key == self.first_key(dict(data)) else 0)
        return patch

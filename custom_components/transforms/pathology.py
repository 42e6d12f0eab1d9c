"""Random transforms that simulate disease and implants in (C, x, y, z) RAS-oriented patches, on any device.

Lengths are in voxels, with defaults for 0.7 mm (airways) and 1.5 mm (spine).
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import avg_pool3d, interpolate, max_pool3d

from custom_components.transforms.augmentation import (
    SPATIAL_DIMS,
    RandPatchTransformd,
    create_coordinates,
    create_smooth_field,
    smooth_axes,
)
from custom_components.transforms.loading import Data
from custom_components.utils.scan import AIR_HU


def _get_foreground(data: Data, key: str) -> torch.Tensor:
    return (data[key].as_subclass(torch.Tensor) > 0).float()


def _find_central_airways(lumen: torch.Tensor) -> torch.Tensor:
    """Return the surroundings of the lumen where it is wider than about 10 voxels."""
    blocks = avg_pool3d(lumen, 4, ceil_mode=True)
    is_wide = (smooth_axes(blocks, 1 / 3, SPATIAL_DIMS) > 0.6).float()
    return interpolate(max_pool3d(is_wide, 5, 1, 2)[None], lumen.shape[1:])[0]


@dataclass(eq=False)
class RandLungDiseased(RandPatchTransformd):
    """Simulate ground glass, consolidation or emphysema in a smooth random region around the lumen."""

    label_key: str = "label"

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        lumen = _get_foreground(data, self.label_key)
        if "ignore" in data:  # may be an airway too
            lumen = lumen + _get_foreground(data, "ignore")
        region = torch.sigmoid(10 * (create_smooth_field(patch, 4, rng) - rng.uniform(0.2, 0.8)))
        region = region * (1 - 2 * smooth_axes(lumen, 0.22, SPATIAL_DIMS)).clamp_(min=0)
        if rng.random() < 0.6:
            return patch + region * rng.uniform(0.15, 1) * (20 - patch).clamp_(min=0)
        bullae = torch.sigmoid(17 * (create_smooth_field(patch, 10, rng) - 0.5)) * (patch < -550)
        return patch - region * bullae * rng.uniform(0.4, 0.9) * (patch - AIR_HU).clamp_(0, 260)


@dataclass(eq=False)
class RandEndotrachealTubed(RandPatchTransformd):
    """Draw the wall of a tube along the central airways. The label still covers the complete lumen."""

    label_key: str = "label"

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        lumen, (x, y, z) = _get_foreground(data, self.label_key), create_coordinates(patch)
        lumen = lumen * _find_central_airways(lumen)
        area = lumen.sum((1, 2), keepdim=True) + 1e-3
        offsets = [
            axis - (lumen * axis).sum((1, 2), keepdim=True) / area + rng.normal(0, 1.5) for axis in (x, y)
        ]
        wall = rng.uniform(1.1, 1.8) - (torch.hypot(*offsets) - rng.uniform(4, 7.5)).abs()
        wall = wall.clamp_(0, 1) * lumen * (area > 150) * (z > rng.uniform(-1, 0.6) * len(z))
        return patch + smooth_axes(wall, 0.12, SPATIAL_DIMS) * (rng.uniform(50, 600) - patch)


@dataclass(eq=False)
class RandAirwayCompressiond(RandPatchTransformd):
    """Indent the central airways from one side with soft tissue, as a tumor or expiratory collapse does.

    The first key is the image. The others, such as the label, are cleared in the indentation.
    """

    label_key: str = "label"

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        lumen, (*_, z) = _get_foreground(data, self.label_key), create_coordinates(patch)
        lumen = (smooth_axes(lumen * _find_central_airways(lumen), 1 / 3, SPATIAL_DIMS) > 0.01).float()
        angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.normal(np.pi / 2, 0.3)
        shifts = np.rint(-rng.uniform(5, 16) * np.array([np.cos(angle), np.sin(angle)])).astype(int)
        extent = (z - rng.uniform(0.2, 0.8) * len(z)).abs() < rng.uniform(8, 70)
        indentation = smooth_axes(lumen * lumen.roll(shifts.tolist(), (1, 2)) * extent, 0.25, SPATIAL_DIMS)
        if key != self.first_key(dict(data)):
            return patch * (indentation < 0.5)
        return patch + indentation * (rng.uniform(0, 70) - patch)


@dataclass(eq=False)
class RandSpinalHardwared(RandPatchTransformd):
    """Add two rods, pedicle screws and streaks. The label is unchanged: metal outside bone is background."""

    label_key: str = "label"

    def transform_patch(
        self, patch: torch.Tensor, key: Hashable, data: Data, rng: np.random.Generator
    ) -> torch.Tensor:
        bone = _get_foreground(data, self.label_key)
        volume = bone.sum(SPATIAL_DIMS, keepdim=True) + 1
        x, y, z = (
            axis - (bone * axis).sum(SPATIAL_DIMS, keepdim=True) / volume
            for axis in create_coordinates(patch)
        )
        x, y, pitch = x.abs() - rng.uniform(7, 15), y + rng.uniform(14, 30), rng.uniform(14, 24)
        to_rod = torch.hypot(x + rng.normal(0, 0.03) * z, y + rng.normal(0, 0.1) * z)
        to_screw = torch.hypot(x + rng.uniform(0, 0.2) * y, (z + rng.uniform(0, pitch)) % pitch - pitch / 2)
        to_screw = to_screw + (y - y.clamp(0, rng.uniform(25, 42))).abs()
        distance = torch.minimum(to_rod, to_screw) + (z.abs() - rng.uniform(15, 50)).clamp(min=0)
        streaks = (create_smooth_field(patch, (30, 8, 50), rng) - 0.5) * torch.exp(-distance / 9)
        metal = (rng.uniform(2.1, 2.9) - distance).clamp_(0, 1)
        return patch + metal * rng.uniform(1800, 3000) + streaks * rng.uniform(0, 800)

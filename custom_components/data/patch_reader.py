"""Reading of rotated and scaled patches from the cache to the training device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation
from torch.nn.functional import grid_sample

from custom_components.data.cache import CachedCase, unpack_target
from custom_components.utils.boxes import intersect_window

#: Cases stay on a GPU until they occupy this fraction of the memory that is free at the start.
RESIDENT_FRACTION = 0.25


@dataclass(frozen=True)
class RandomPose:
    """Samples the matrix that rotates and scales a patch while it is read from the cache.

    Unlike `RandAffined` on a patch, this fills the corners with image data instead of padding.

    Args:
        prob: the probability of returning a matrix instead of None.
        degrees: the maximum rotation about each axis.
        zoom: the range of the log-uniform factor of the field of view. Each axis varies by 10% more.
    """

    prob: float
    degrees: float
    zoom: Sequence[float]

    def __call__(self, rng: np.random.Generator) -> np.ndarray | None:
        if rng.random() >= self.prob:
            return None
        rotation = Rotation.from_rotvec(rng.uniform(-self.degrees, self.degrees, 3), degrees=True).as_matrix()
        return rotation * np.exp(rng.uniform(*np.log(self.zoom)) + rng.uniform(-0.1, 0.1, 3))


class PatchRegion(NamedTuple):
    """The box of `size` at `start` in `case`, transformed about its center by `matrix`."""

    case: CachedCase
    start: np.ndarray
    size: np.ndarray
    matrix: np.ndarray | None

    @property
    def affine(self) -> np.ndarray:
        matrix, center = np.eye(3) if self.matrix is None else self.matrix, (self.size - 1) / 2
        return self.case.affine @ from_matvec(matrix, self.start + center - matrix @ center)


@dataclass
class PatchReader:
    """Reads patches to `device`. The cost of a patch does not depend on the size of its scan.

    Attributes:
        device: holds the patches.
        free_bytes: the memory left for cases that stay on `device`. Of any other case, only the voxels of
            each patch are copied.
    """

    device: torch.device
    free_bytes: int = 0
    _resident: dict[CachedCase, list[torch.Tensor]] = field(default_factory=dict)

    @classmethod
    def create_for_device(cls, device: torch.device) -> "PatchReader":
        """Return a reader that may use `RESIDENT_FRACTION` of a GPU."""
        free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        return cls(device, int(RESIDENT_FRACTION * free_bytes))

    def read_patches(self, regions: Sequence[PatchRegion]) -> dict[str, MetaTensor]:
        """Return the keys of `regions`, concatenated along the channel axis, with the first one's affine."""
        image, target = map(torch.cat, zip(*map(self._read_region, regions), strict=True))
        affine = torch.from_numpy(regions[0].affine)
        return {key: MetaTensor(x, affine) for key, x in {"image": image, **unpack_target(target)}.items()}

    def _load_volumes(self, case: CachedCase) -> list[torch.Tensor]:
        if case not in self._resident:
            volumes = [torch.from_numpy(case.load_array(name)) for name in ("image", "target")]
            if (byte_count := sum(volume.nbytes for volume in volumes)) > self.free_bytes:
                return volumes
            self.free_bytes -= byte_count
            self._resident[case] = [volume.to(self.device) for volume in volumes]
        return self._resident[case]

    def _read_region(self, region: PatchRegion) -> tuple[torch.Tensor, torch.Tensor]:
        case, start, size, matrix = region
        margin = 0 if matrix is None else np.ceil((np.abs(matrix) @ size - size) / 2 + 1).astype(int)
        extent, volumes = size + 2 * margin, self._load_volumes(case)
        box, inner = intersect_window(case.shape, start - margin, extent)
        image, target = (
            torch.full((len(volume), *extent), value, dtype=volume.dtype, device=self.device)
            for volume, value in zip(volumes, (case.padding_value, 0), strict=True)
        )
        for patch, volume in zip((image, target), volumes, strict=True):
            patch[:, *inner].copy_(volume[:, *box], non_blocking=True)
        if matrix is None:
            return image.float(), target
        # `grid_sample` takes coordinates in [-1, 1], in reverse axis order.
        columns = (2 * matrix / extent[:, None])[::-1].T
        steps = [
            np.outer(np.arange(n) - (n - 1) / 2, column) for n, column in zip(size, columns, strict=True)
        ]
        x, y, z = (
            torch.from_numpy(np.concatenate(steps))
            .float()
            .to(self.device, non_blocking=True)
            .split(size.tolist())
        )
        grid = (x[:, None, None] + (y[:, None] + z))[None]
        image = grid_sample(image[None].float(), grid, padding_mode="border", align_corners=False)[0]
        return image, grid_sample(target[None].float(), grid, mode="nearest", align_corners=False)[0].byte()

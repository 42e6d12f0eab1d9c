"""Sliding-window inference on the windows that contain the structure."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from torch import nn

from custom_components.inferers.column import Predictor, refine_with_centered_windows
from custom_components.inferers.lumen_gaps import refine_lumen_gaps
from custom_components.inferers.precision import create_autocast, has_native_bfloat16
from custom_components.inferers.threads import ThreadLocalNetwork
from custom_components.inferers.window_blending import WindowBlender
from custom_components.inferers.window_grid import SlidingWindowGrid, WindowIndex
from custom_components.networks.cpu_convolutions import accelerate_convolutions
from custom_components.networks.layers import fuse_batch_norm, move_to_device
from custom_components.networks.outputs import ClassSoftmax, prepend_background
from custom_components.transforms.regions import (
    find_air_pockets,
    find_internal_air,
    get_padding_value,
    is_hounsfield,
)
from custom_components.utils.boxes import compute_bounding_box

#: If fewer windows contain foreground, the seeds may have missed it, and `seed_stride` is reduced to 1.
MIN_FOREGROUND_WINDOWS = 8
#: The fraction of a seed window that must be air inside the body; 0.9 ml of the airway bundle's window.
MIN_INTERNAL_AIR = 0.01
#: Probabilities are clipped to this value before the logarithm. Skipped voxels get its logit.
MIN_PROBABILITY = 1e-6


class SparseSlidingWindowInferer(Inferer):
    """Sliding-window inference on a subset of windows: the seed windows, then each adjacent window whose
    overlap has a foreground probability above `expansion_threshold`.

    Overlapping windows are blended as probabilities. If the image is not in Hounsfield units, the seed
    criteria do not apply, and all windows are computed.

    Args:
        roi_size: the window size. Two values select axial slices for a 2D network; -1 spans an axis.
        overlap: the number of voxels that adjacent windows share.
        activation: the interpretation of the network's logits.
        seed_stride: one window in this many along each axis is a seed,
        seed_above_hu: if it has a voxel above this value,
        seed_below_hu: and a voxel below this value.
        seed_air_pockets: each window with an air pocket is a seed too, so that an isolated trachea is found.
            Other seeds then need air inside the body, unless `seed_stride` is reduced to 1.
        expansion_threshold: lower than 0.5, so that uncertain branches are followed.
        exhaustive: compute all windows, and do not enable the network's `sparse_head`.
        amp: use mixed precision; see `create_autocast`.
        refine_column: apply `refine_with_centered_windows`.
        refine_lumen: apply `refine_lumen_gaps`.
        int8: with `amp`, on a CPU without bfloat16 instructions, use `Int8Convolution` in each `ConvBlock`.
        expansion_voxels: an adjacent window is computed only if its blend weights sum to more than this on
            the foreground, so that isolated voxels are not followed.

    Shapes:
        (B, C, x, y, z) images on any device, to float16 logits on the CPU with the network's channels.
    """

    def __init__(
        self,
        roi_size: Sequence[int],
        overlap: int = 0,
        activation: ClassSoftmax = ClassSoftmax(),  # noqa: B008 (immutable)
        seed_stride: int = 1,
        seed_above_hu: float = -np.inf,
        seed_below_hu: float = np.inf,
        seed_air_pockets: bool = False,
        expansion_threshold: float = 0.2,
        exhaustive: bool = False,
        amp: bool = True,
        refine_column: bool = False,
        refine_lumen: bool = False,
        int8: bool = False,
        expansion_voxels: float = 0,
    ) -> None:
        self.is_2d = len(roi_size) == 2
        self.roi_size = (*roi_size, 1) if self.is_2d else tuple(roi_size)
        self.overlap, self.activation, self.expansion_threshold = overlap, activation, expansion_threshold
        self.seed_stride, self.seed_air_pockets = seed_stride, seed_air_pockets
        self.seed_above_hu, self.seed_below_hu = seed_above_hu, seed_below_hu
        self.exhaustive, self.amp, self.refine_column = exhaustive, amp, refine_column
        self.refine_lumen, self.int8 = refine_lumen, int8
        self.expansion_voxels = expansion_voxels

    @torch.inference_mode(False)  # whose tensors the other threads could not update
    def __call__(self, inputs: torch.Tensor, network: nn.Module) -> torch.Tensor:  # type: ignore[override]
        device, channel_counts = next(network.parameters()).device, set[int]()
        predictor = partial(
            self._predict, ThreadLocalNetwork(self._copy_network(network)), device, channel_counts
        )
        images = inputs.as_subclass(torch.Tensor).detach().cpu()
        outputs = [convert_to_logits(self._infer_image(image, predictor, device)) for image in images]
        logits = outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)
        if logits.shape[1] + 1 in channel_counts:
            logits = prepend_background(logits)
        return MetaTensor(logits).copy_meta_from(inputs) if isinstance(inputs, MetaTensor) else logits

    def _copy_network(self, network: nn.Module) -> nn.Module:
        """Return a copy that is optimized for inference. The original may still be in training."""
        network, device = deepcopy(network).eval().requires_grad_(False), next(network.parameters()).device
        fuse_batch_norm(network)
        move_to_device(network, device)
        if device.type == "cpu":
            if not (self.amp and has_native_bfloat16()):
                accelerate_convolutions(network, self.amp and self.int8)
            if hasattr(network, "sparse_head"):
                network.sparse_head = not self.exhaustive  # type: ignore[assignment]
        return network

    def _predict(
        self, network: ThreadLocalNetwork, device: torch.device, channel_counts: set[int], batch: torch.Tensor
    ) -> torch.Tensor:
        """Return the probabilities of `batch`, on the device of `batch`."""
        with torch.no_grad(), create_autocast(device, self.amp):  # both apply only to the current thread
            inputs = batch.to(device)
            logits = network(inputs[..., 0])[..., None] if self.is_2d else network(inputs)
        channel_counts.add(logits.shape[1])
        return self.activation(logits.float()).to(batch.device)

    def _infer_image(self, image: torch.Tensor, predictor: Predictor, device: torch.device) -> torch.Tensor:
        """Return the (class_count, x, y, z) foreground probabilities of a (C, x, y, z) image."""
        grid = SlidingWindowGrid(image.shape[1:], self.roi_size, self.overlap)
        padding_value = get_padding_value(image)
        exhaustive = self.exhaustive or not is_hounsfield(image)
        output = allocate_output(self.activation.class_count, grid.shape)
        with WindowBlender(image, output, grid, predictor, device, padding_value) as blender:
            for stride in (self.seed_stride, 1):
                seeds = list(grid if exhaustive else self._find_seeds(image[0], grid, stride))
                if stride == 1 and not seeds and not blender.visited:
                    seeds = [next(iter(grid))]  # one window determines the number of channels
                threshold = -1 if exhaustive else self.expansion_threshold
                blender.expand_from_seeds(seeds, threshold, self.expansion_voxels)
                if len(blender.foreground_windows) >= MIN_FOREGROUND_WINDOWS:
                    break
        if self.refine_column and blender.foreground_windows and not self.is_2d:
            # Half of the grid's stride, so that cropping the image does not move these windows either.
            stride = max(grid.stride[2] // 2, 1)
            refine_with_centered_windows(image, output, predictor, grid.roi_size, stride, padding_value)
        if self.refine_lumen and blender.foreground_windows and not self.is_2d and is_hounsfield(image):
            center = (np.median(blender.foreground_windows, axis=0) + 0.5) * grid.stride
            refine_lumen_gaps(image, output, predictor, grid.roi_size, center)
        return output

    def _find_seeds(self, hu: torch.Tensor, grid: SlidingWindowGrid, stride: int) -> Iterator[WindowIndex]:
        pockets, internal_air = np.zeros((0, 0, 0), bool), None
        if self.seed_air_pockets:
            coarse = hu[::4, ::4, ::4].float().numpy()
            pockets, internal_air = (
                find_air_pockets(coarse),
                find_internal_air(coarse) if stride > 1 else None,
            )
        for window in grid:
            box = grid.get_box(window)
            coarse_box = tuple(slice(side.start // 4, -(-side.stop // 4)) for side in box)
            if pockets[coarse_box].any():
                yield window
            elif internal_air is not None and internal_air[coarse_box].mean() < MIN_INTERNAL_AIR:
                continue
            elif all(i % stride == stride // 2 or n <= 3 for i, n in zip(window, grid.counts, strict=True)):
                sample = hu[box][::2, ::2, ::2]
                if sample.amax() > self.seed_above_hu and sample.amin() < self.seed_below_hu:
                    yield window


def allocate_output(class_count: int, shape: Sequence[int]) -> torch.Tensor:
    """Return float16 (class_count, x, y, z) zeros whose x axis is contiguous, as in the image."""
    return torch.from_numpy(np.zeros((class_count, *shape[::-1]), np.float16)).permute(0, 3, 2, 1)


def convert_to_logits(probabilities: torch.Tensor) -> torch.Tensor:
    """Convert float16 (class_count, x, y, z) probabilities in place to logits relative to the background."""
    for slab in probabilities.permute(0, 3, 2, 1).split(8, dim=1):
        box = compute_bounding_box(slab.numpy().view(np.uint16))
        values = None if box is None else slab[:, *box[1:]].float()
        slab.fill_(np.log(MIN_PROBABILITY))
        if box is not None and values is not None:
            background = (1 - values.sum(0)).clamp_(min=MIN_PROBABILITY)
            slab[:, *box[1:]] = values.clamp_(min=MIN_PROBABILITY).div_(background).log_()
    return probabilities

"""Faster convolutions for inference on a CPU."""

import math
from functools import cache, partial
from typing import Any, Self

import torch
from torch import nn
from torch.nn.functional import linear, pad

from custom_components.networks.layers import ConvBlock

#: Without VNNI, oneDNN adds pairs of uint8 x int8 products in int16, which larger weights would saturate.
MAX_WEIGHT = 63
MAX_ACTIVATION = 255
#: An input with a shorter axis stays in float32: with AVX-512, its int8 kernel can be 60 times slower.
MIN_INT8_SIZE = 8


def accelerate_convolutions(network: nn.Module, int8: bool = False) -> None:
    """Run the float32 3D convolutions of `network` with oneDNN; with `int8`, quantize each `ConvBlock`'s.

    For one small sample, PyTorch would choose its own kernel, which is three times slower. This replaces
    each convolution's `forward`, so `network` should be a copy. It does nothing on a CPU without AVX2.
    """
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith(
        "AVX"
    ):
        return
    for parent in network.modules():
        for conv in parent.children():
            if type(conv) is not nn.Conv3d or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
                continue
            if int8 and isinstance(parent, ConvBlock) and has_int8_kernel():
                conv.forward = Int8Convolution(conv)  # type: ignore[method-assign,assignment]
            else:
                conv.forward = partial(_convolve_in_float32, conv)  # type: ignore[method-assign]


def _convolve_in_float32(conv: Any, x: torch.Tensor) -> torch.Tensor:
    return torch.mkldnn_convolution(
        x, conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups
    )


class Int8Convolution:
    """The dynamically quantized `forward` of `conv`, from float32 to float32.

    The weights have a scale for each output channel. Each input is scaled by its own range, so no
    calibration data is needed, and no value is clipped.
    """

    def __init__(self, conv: nn.Conv3d) -> None:
        weight = conv.weight.detach()
        scales = weight.abs().flatten(1).amax(1).clamp(min=1e-12) / MAX_WEIGHT
        integers = _round_kernels(weight / scales.view(-1, 1, 1, 1, 1))
        geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        packed = torch.ops.onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, None)
        self.arguments = (packed, scales, torch.zeros(len(scales), dtype=torch.long), conv.bias, *geometry)
        self.conv = conv

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # it is immutable, and its packed weights cannot be copied

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if min(x.shape[2:]) < MIN_INT8_SIZE:
            return _convolve_in_float32(self.conv, x)
        values = x.movedim(1, -1).contiguous()
        low, high = min(float(values.amin()), 0), max(float(values.amax()), 1e-6)
        if not math.isfinite(high - low):  # as in the validation of a diverged training run
            return nn.Conv3d.forward(self.conv, x)
        scale = (high - low) / (MAX_ACTIVATION - 1)  # one step is left for rounding the zero point
        zero_point = round(-low / scale)
        rounded = torch.add(torch.tensor(zero_point + 0.5), values, alpha=1 / scale)
        integers = torch.from_numpy(rounded.numpy().astype("uint8"))  # five times as fast as PyTorch's cast
        return torch.ops.onednn.qconv_pointwise(
            integers.movedim(-1, 1), scale, zero_point, *self.arguments, 1.0, 0, torch.float32, "none", [], ""
        )


def _round_kernels(weight: torch.Tensor) -> torch.Tensor:
    """Round to int8 so that each kernel keeps its sum. Inputs are smooth, so that error would be a bias."""
    kernels = weight.flatten(2)
    fractions = kernels - kernels.floor()
    rounds_up = fractions.argsort(descending=True).argsort() < fractions.sum(2, keepdim=True).round()
    return (kernels.floor() + rounds_up).to(torch.int8).reshape(weight.shape)


@cache
def has_int8_kernel() -> bool:
    """Return whether `Int8Convolution` works with this PyTorch, whose operators for it are not public API."""
    conv = nn.utils.skip_init(nn.Conv3d, 8, 8, 3, padding=1, bias=False).requires_grad_(False)
    conv.weight.fill_(1)
    x = torch.linspace(-1, 3, 8 * MIN_INT8_SIZE**3).view(1, 8, *[MIN_INT8_SIZE] * 3)
    try:
        return torch.allclose(Int8Convolution(conv)(x), conv(x), atol=1)
    except (AttributeError, RuntimeError):
        return False


def convolve_at(conv: Any, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return the (N, C) outputs of a size-preserving `conv` at the N positions of a (B, *size) `mask`."""
    padded = pad(x.movedim(1, -1), [0, 0, *(n for n in reversed(conv.padding) for _ in range(2))])
    indices = torch.arange(padded.shape[:-1].numel(), device=x.device).view(padded.shape[:-1])
    corners, offsets = indices[*map(slice, mask.shape)][mask], indices[0][tuple(map(slice, conv.kernel_size))]
    rows = padded.flatten(0, -2).index_select(0, (corners[:, None] + offsets.flatten()).flatten())
    weight = conv.weight.movedim(1, -1).flatten(1)
    return linear(rows.view(-1, weight.shape[1]), weight, conv.bias)

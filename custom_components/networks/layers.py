"""Layers that both networks use."""

from collections import OrderedDict
from functools import reduce
from itertools import pairwise

import torch
from monai.networks.layers import Conv, Norm, get_act_layer
from torch import nn

from custom_components.errors import BundleError


class ChannelLayerNorm(nn.LayerNorm):
    """Layer normalization over the channels of each voxel, which does not depend on the window."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def create_norm(norm: str, spatial_dims: int, channels: int) -> nn.Module:
    """Create a "batch" norm, or a layer norm over each voxel's channels ("layer") or a sample ("volume")."""
    if norm == "batch":
        return Norm[Norm.BATCH, spatial_dims](channels)
    if norm not in ("layer", "volume"):
        raise BundleError(f"norm must be 'batch', 'layer' or 'volume', got {norm!r}")
    if norm == "layer":
        return ChannelLayerNorm(channels)
    # Both layer norms have parameters of one shape, so this one's keys name it.
    return nn.Sequential(OrderedDict(volume=nn.GroupNorm(1, channels)))


def get_relu_spec(norm: str) -> tuple[str, dict]:
    """Return the ReLU that follows `norm`. In place on `ChannelLayerNorm`'s view, its backward is slow."""
    return "relu", {"inplace": norm != "layer"}


class ConvBlock(nn.Sequential):
    """A size-preserving convolution with kernel size 3, a norm of `create_norm`, and ReLU."""

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, norm: str = "batch") -> None:
        super().__init__(
            Conv[Conv.CONV, spatial_dims](in_channels, out_channels, 3, padding=1, bias=norm != "batch"),
            create_norm(norm, spatial_dims, out_channels),
            get_act_layer(get_relu_spec(norm)),
        )


def create_conv_stack(
    spatial_dims: int, in_channels: int, out_channels: int, block_count: int, norm: str
) -> nn.Sequential:
    """Create a sequence of `ConvBlock`s, the first of which changes the number of channels."""
    widths = [in_channels] + [out_channels] * (block_count - 1)
    return nn.Sequential(*(ConvBlock(spatial_dims, width, out_channels, norm) for width in widths))


def create_upsampling(spatial_dims: int, channels: int, layer_count: int = 1) -> nn.Sequential:
    """Create transposed convolutions that each double the size, initialized as linear interpolation."""
    tent = torch.tensor([0.25, 0.75, 0.75, 0.25])
    kernel = reduce(lambda product, _: product[..., None] * tent, range(spatial_dims), torch.eye(channels))
    conv_type = Conv[Conv.CONVTRANS, spatial_dims]
    layers = [conv_type(channels, channels, 4, 2, 1, bias=False) for _ in range(layer_count)]
    for layer in layers:
        layer.weight.data.copy_(kernel)
    return nn.Sequential(*layers)


def crop_to_size(x: torch.Tensor, spatial_size: list[int]) -> torch.Tensor:
    """Remove the trailing voxels that upsampling adds to an axis of odd length."""
    for axis, length in enumerate(spatial_size):
        if x.shape[axis + 2] != length:  # a no-op `narrow` still costs a copy in the backward pass
            x = x.narrow(axis + 2, 0, length)
    return x


def fuse_batch_norm(network: nn.Module) -> None:
    """Fuse each batch norm of a `Sequential` into the preceding convolution. Requires eval mode."""
    for block in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (conv, norm) in enumerate(pairwise(list(block))):
            if (
                isinstance(conv, nn.Conv2d | nn.Conv3d)
                and isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d)
                and norm.track_running_stats
            ):
                block[index], block[index + 1] = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()


def move_to_device(network: nn.Module, device: str | torch.device) -> nn.Module:
    """Move `network` to `device`, with its kernels in channels-last layout."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in network.parameters():
        layout = layouts.get(parameter.ndim, torch.contiguous_format)
        parameter.data = parameter.data.contiguous(memory_format=layout)
    return network.to(device)

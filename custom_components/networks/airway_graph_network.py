"""The airway network."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from monai.networks.layers import Pool
from torch import nn

from custom_components.blocks.geodesic_edges import build_geodesic_edges
from custom_components.blocks.graph_attention import GraphAttention
from custom_components.errors import BundleError
from custom_components.networks.cpu_convolutions import convolve_at
from custom_components.networks.layers import ConvBlock, create_conv_stack, create_upsampling, crop_to_size
from custom_components.networks.outputs import JointOutput
from custom_components.networks.pixel_shuffle import PixelShuffleHead, PixelUnshuffleStem
from custom_components.networks.state_dict_validation import validate_state_dict
from custom_components.networks.vertices import sample_vertices
from custom_components.utils.processes import map_in_processes

#: Fast marching holds the GIL, so on four or more cores it runs in other processes.
GRAPH_PROCESS_COUNT = min(torch.get_num_threads() // 2, 8)
#: `sparse_head` computes the positions above this CNN logit, unless they exceed this fraction of all.
SPARSE_HEAD_LOGIT, SPARSE_HEAD_FRACTION = -6.0, 0.3
EXPORT_ERROR = (
    "AirwayGraphNetwork cannot be exported: it builds a graph for each image outside PyTorch, "
    "so tracing would freeze one image's graph and give wrong masks for all others"
)


class CnnModule(nn.Module):
    """VGG stages with side outputs (section 3.2).

    Returns each stage's side features, and their concatenation at the resolution of the first stage.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        channels: Sequence[int],
        convolutions: Sequence[int],
        side_channels: int,
    ) -> None:
        super().__init__()
        stages = zip([in_channels, *channels[:-1]], channels, convolutions, strict=True)
        self.stages = nn.ModuleList(create_conv_stack(spatial_dims, *stage, "batch") for stage in stages)
        self.pool = Pool[Pool.MAX, spatial_dims](2, ceil_mode=True)
        self.sides = nn.ModuleList(ConvBlock(spatial_dims, width, side_channels) for width in channels)
        self.ups = nn.ModuleList(
            create_upsampling(spatial_dims, side_channels, level) for level in range(len(channels))
        )

    def forward(self, x: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        size, sides = list(x.shape[2:]), list[torch.Tensor]()
        for stage, side in zip(self.stages, self.sides, strict=True):
            x = stage(self.pool(x) if sides else x)
            sides.append(side(x))
        upsampled = [crop_to_size(up(side), size) for up, side in zip(self.ups, sides, strict=True)]
        return sides, torch.cat(upsampled, dim=1)


class InferenceModule(nn.Module):
    """Upsample the vertex grid to full size, concatenating the side features of each level (section 3.4)."""

    def __init__(
        self, spatial_dims: int, in_channels: int, side_channels: int, level_count: int, dropout: float
    ) -> None:
        super().__init__()
        widths = [in_channels] + [2 * side_channels] * (level_count - 1)
        self.rounds = nn.ModuleList(
            nn.Sequential(
                ConvBlock(spatial_dims, width, side_channels), create_upsampling(spatial_dims, side_channels)
            )
            for width in widths
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor, sides: Sequence[torch.Tensor]) -> torch.Tensor:
        for stage, side in zip(self.rounds, reversed(sides[: len(self.rounds)]), strict=True):
            x = torch.cat([crop_to_size(stage(x), list(side.shape[2:])), self.dropout(side)], dim=1)
        return x


class AirwayGraphNetwork(nn.Module):
    """The network of Yang, "Automated airway segmentation by learning graphical structure", chapter 3.

    A CNN gives features f and a probability map p, from which each forward pass builds a graph::

        V = sample_vertices(p)        E = build_geodesic_edges(p, V)
        logits = InferenceModule(GraphAttention(f[V], E), side features)

    A new network is in its pretraining phase, in which the CNN alone gives the logits. `start_joint_phase`
    enables the graph; the phase is stored in the state dict. The defaults are those of the thesis.

    Args:
        spatial_dims: 2 or 3 (default: 2).
        channels: number of channels of each CNN stage (default: (64, 128, 256, 512)).
        convolutions: number of convolutions in each stage (default: (2, 2, 3, 3)).
        side_channels: number of channels of each side output and attention head (default: 16).
        heads: number of attention heads (default: 4).
        delta: one vertex is sampled in each cell of side 2**delta; at most `len(channels)` (default: 4).
        max_travel_time: the edge threshold d; 0 leaves only self loops (default: 10).
        dropout: dropout probability of the side features in the inference module (default: 0.1).
        hu_window: input range that is scaled to [-1, 1]; other values are clipped (default: (-1100, 100)).
        spacing: voxel size of the training data in mm, which is only stored with the weights; None for
            native spacing (default: None).
        fold: pixel unshuffle factor of the input; see `pixel_shuffle` (default: 1).
        out_channels: number of foreground classes (default: 1).
        return_auxiliary: in training mode and the joint phase, return a `JointOutput`, with which a loss can
            also supervise the CNN and the vertices (default: False).

    Attributes:
        sparse_head: in eval mode, compute the last two layers only where the CNN's probability is above
            0.25%, and return the CNN's logits elsewhere (default: False).

    Shapes:
        - input: (B, 1, *spatial_size) Hounsfield units, of any size.
        - output: (B, out_channels, *spatial_size) logits.
    """

    joint: torch.Tensor

    def __init__(
        self,
        spatial_dims: int = 2,
        channels: Sequence[int] = (64, 128, 256, 512),
        convolutions: Sequence[int] = (2, 2, 3, 3),
        side_channels: int = 16,
        heads: int = 4,
        delta: int = 4,
        max_travel_time: float = 10,
        dropout: float = 0.1,
        hu_window: Sequence[float] = (-1100, 100),
        spacing: float | None = None,
        fold: int = 1,
        out_channels: int = 1,
        return_auxiliary: bool = False,
    ) -> None:
        super().__init__()
        if not 1 <= delta <= len(channels):
            raise BundleError(f"delta must be in [1, {len(channels)}], got {delta!r}")
        self.cell_size, self.max_travel_time = 2**delta, max_travel_time
        self.return_auxiliary, self.sparse_head = return_auxiliary, False
        cnn_width, graph_width = len(channels) * side_channels, heads * side_channels
        head_width = 2 * side_channels
        self.input = PixelUnshuffleStem(spatial_dims, hu_window, spacing, fold)
        self.cnn = CnnModule(spatial_dims, self.input.out_channels, channels, convolutions, side_channels)
        self.cnn_output = PixelShuffleHead(spatial_dims, cnn_width, out_channels, fold)
        self.attention = GraphAttention(cnn_width, side_channels, heads)
        self.vertex_output = GraphAttention(graph_width, 1, heads, concat=False)
        self.inference = InferenceModule(spatial_dims, graph_width, side_channels, delta, dropout)
        # Distinguishing the voxels of an unshuffled block requires a hidden layer.
        self.refine = ConvBlock(spatial_dims, head_width, head_width) if fold > 1 else nn.Identity()
        self.output = PixelShuffleHead(spatial_dims, head_width, out_channels, fold)
        self.register_buffer("joint", torch.tensor(False))
        self._uses_graph = False  # a host copy of `joint`: reading the buffer would synchronize a GPU
        self.register_load_state_dict_pre_hook(validate_state_dict)
        self.register_load_state_dict_post_hook(AirwayGraphNetwork._read_phase)

    def _read_phase(self, *_: object) -> None:
        self._uses_graph = bool(self.joint)

    def start_joint_phase(self) -> None:
        """Enable the graph and the inference module."""
        self.joint.fill_(True)
        self._uses_graph = True

    @torch.no_grad()
    def build_graph(self, probability: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the vertices of each map in a batch, and the edges of the disjoint union of their graphs."""
        vertices = sample_vertices(probability, self.cell_size, deterministic=not self.training)
        maps, indices = probability.cpu().numpy(), vertices.flatten(1).cpu().numpy()
        build_edges = partial(build_geodesic_edges, max_time=self.max_travel_time)
        graphs = map_in_processes(build_edges, GRAPH_PROCESS_COUNT, maps, indices)
        edges = [graph + sample * indices.shape[1] for sample, graph in enumerate(graphs)]
        return vertices, torch.from_numpy(np.concatenate(edges, axis=1)).to(probability.device)

    def forward(self, image: torch.Tensor) -> torch.Tensor | JointOutput:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise BundleError(EXPORT_ERROR)
        size = list(image.shape[2:])
        # A `MetaTensor` would propagate its batch metadata to the vertex features, which have no batch axis.
        sides, cnn_features = self.cnn(self.input(image.as_subclass(torch.Tensor)))
        block_logits = self.cnn_output.conv(cnn_features)
        if not self._uses_graph:
            return self.cnn_output.shuffle_pixels(block_logits, size)

        vertices, edges = self.build_graph(block_logits.detach().amax(1).float().sigmoid())
        samples = torch.arange(len(image), device=image.device)[:, None]
        features = cnn_features.movedim(1, -1).flatten(1, -2)[samples, vertices.flatten(1)]
        features = self.attention(features.flatten(0, 1), edges)
        grid = features.unflatten(0, vertices.shape).movedim(-1, 1)
        logits = self.output.shuffle_pixels(self._apply_head(self.inference(grid, sides), block_logits), size)
        if not (self.training and self.return_auxiliary):
            return logits
        vertex_logits = self.vertex_output(features, edges).view(vertices.shape)
        cnn_logits = self.cnn_output.shuffle_pixels(block_logits, size)
        return JointOutput(logits, cnn_logits, vertex_logits, vertices, edges, self.input.factor)

    def _apply_head(self, features: torch.Tensor, block_logits: torch.Tensor) -> torch.Tensor:
        if self.sparse_head and not self.training and isinstance(self.refine, ConvBlock):
            mask = block_logits.amax(1) > SPARSE_HEAD_LOGIT
            if mask.sum() <= SPARSE_HEAD_FRACTION * mask.numel():
                conv, norm, activation = self.refine
                hidden = convolve_at(conv, features, mask)[..., *[None] * (mask.ndim - 1)]
                weight, logits = self.output.conv.weight.flatten(1), block_logits.clone()
                hidden = activation(norm(hidden)).flatten(1)
                logits.movedim(1, -1)[mask] = nn.functional.linear(hidden, weight, self.output.conv.bias)
                return logits
        return self.output.conv(self.refine(features))

    def __prepare_scriptable__(self) -> "AirwayGraphNetwork":
        raise BundleError(EXPORT_ERROR)

"""Test whether one graph over the whole airway tree repairs broken and false branches.

Each case is averaged to 3 mm slices, in which the network loses branches. Vertices are sampled from its
probability map as in the thesis, and connected within `EDGE_MM`, across gaps and window borders. Several
attention layers learn from the thin-slice labels to correct each cell's logit. The control is the same
network without edges. Both are compared by the detected branches at the precision of the uncorrected mask.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from monai.data import load_decathlon_datalist
from scipy import ndimage
from scipy.spatial import KDTree
from torch import nn

from benchmarks.common import create_argument_parser, format_header, format_row
from custom_components import GraphAttention
from custom_components.metrics.airways import score_airways
from custom_components.networks.pixel_shuffle import pixel_unshuffle
from custom_components.reading.scans import read_labels, read_scan
from custom_components.transforms.component_filters import FilterAirwayComponentsd
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.scan import Scan
from recipes.files import Workspace

CELL_SIZE, EDGE_MM, THICKNESS_MM = 4, 7, 3
#: The uint8 probability from which a cell has a vertex.
MIN_PROBABILITY = 3
#: Added to the corrected logits, to trace the curve of detected branches against precision.
LOGIT_SHIFTS = (-2, -0.7, 0.3, 1.3)


class TreeGraph(NamedTuple):
    """The graph of a case, and the volumes that score it."""

    features: torch.Tensor  #: (V, F); column 0 is the vertex's logit
    edges: torch.Tensor  #: (2, E)
    targets: torch.Tensor  #: (V, 2): whether the vertex is on the label, and its weight
    cells: np.ndarray  #: (V, 3)
    probability: np.ndarray
    scan: Scan
    label: np.ndarray
    ignore: np.ndarray


class TreeGraphNetwork(nn.Module):
    """Residual attention layers that correct the logit of each vertex."""

    def __init__(self, in_channels: int, layer_count: int = 4) -> None:
        super().__init__()
        self.input = nn.Sequential(nn.Linear(in_channels, 32), nn.ELU())
        self.attention = nn.ModuleList(GraphAttention(32, 8, 4) for _ in range(layer_count))
        self.merge = nn.ModuleList(nn.Sequential(nn.Linear(64, 32), nn.ELU()) for _ in range(layer_count))
        self.output = nn.Linear(32, 1)

    def forward(self, features: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        x = self.input(features)
        for attention, merge in zip(self.attention, self.merge, strict=True):
            x = x + merge(torch.cat([x, attention(x, edges)], dim=1))
        return features[:, 0] + self.output(x)[:, 0]


def build_tree_graph(workspace: Workspace, item: dict) -> TreeGraph:
    """Return the graph of the datalist `item`, whose volumes are RAS-oriented and on one grid."""
    scan = read_scan(item["image"])
    hu = ndimage.uniform_filter1d(scan.voxels, round(THICKNESS_MM / scan.spacing[2]), 2)
    probability = workspace.predict(Path(item["image"]).stem, Scan(hu, scan.affine))["pred_probability"]
    label, ignore = (read_labels(item[key]).voxels > 0 for key in ("label", "ignore"))
    box = compute_bounding_box(label, 12) or ()
    hu, probability, label, ignore = (np.array(x[box], order="F") for x in (hu, probability, label, ignore))
    blocks = pixel_unshuffle(torch.from_numpy(probability)[None, None], CELL_SIZE, 0)[0]
    cells = (blocks.amax(0) >= MIN_PROBABILITY).nonzero().numpy()
    values = blocks[:, *cells.T].T.float() / 255
    vertices = cells * CELL_SIZE + np.transpose(np.unravel_index(values.numpy().argmax(1), (CELL_SIZE,) * 3))
    neighbors = np.clip(vertices[:, None] + np.argwhere(np.ones((5, 5, 5))) - 2, 0, np.array(hu.shape) - 1)
    local_hu = hu[*neighbors.transpose(2, 0, 1)]
    intensities = np.column_stack([hu[*vertices.T], *np.percentile(local_hu, (10, 50, 90), axis=1)])
    peak = values.amax(1, keepdim=True)
    columns = [peak.logit(0.002), peak, values.mean(1, keepdim=True), (values / peak).mean(1, keepdim=True)]
    features = torch.cat([*columns, torch.from_numpy(intensities / 300 + 2.5).float()], dim=1)
    pairs = KDTree(vertices * scan.spacing).query_pairs(EDGE_MM, output_type="ndarray").T
    # Cells in the interior of wide airways are certain, and would have most of the edges.
    pairs = pairs[:, (values.mean(1).numpy()[pairs] < 0.6).any(0)]
    targets = torch.from_numpy(np.column_stack([label[*vertices.T], ~ignore[*vertices.T]])).float()
    edges = torch.from_numpy(np.concatenate([pairs, pairs[::-1]], axis=1))
    return TreeGraph(features, edges, targets, cells, probability, Scan(hu, scan.affine), label, ignore)


def train_network(graphs: list[TreeGraph], steps: int, seed: int) -> TreeGraphNetwork:
    """Return a network that is trained on one of `graphs` in each step."""
    torch.manual_seed(seed)
    network = TreeGraphNetwork(graphs[0].features.shape[1])
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
    for index in torch.randint(len(graphs), (steps,)):
        features, edges, targets, *_ = graphs[index]
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(features, edges), *targets.T).backward()
        optimizer.step()
        scheduler.step()
    return network


def score_logits(graph: TreeGraph, logits: torch.Tensor) -> tuple[float, float]:
    """Return the precision and the detected branches, with each cell's maximum scaled to its new logit."""
    gains = np.ones(-(-np.array(graph.label.shape) // CELL_SIZE), np.float32)
    gains[*graph.cells.T] = (logits.sigmoid() / graph.features[:, 1]).numpy()
    probability, voxels = graph.probability.copy(order="F"), np.nonzero(graph.probability)
    probability[voxels] = (probability[voxels] * gains[*np.floor_divide(voxels, CELL_SIZE)]).clip(max=255)
    mask = FilterAirwayComponentsd().select_foreground(probability, graph.scan.voxels, graph.scan.spacing)
    scores = score_airways(mask, graph.label, graph.scan.affine, graph.ignore)
    return scores["precision"], scores["branches_detected"]


def main(datalist: str, output_directory: Path, weights: Path, steps: int, seeds: list[int]) -> None:
    workspace = Workspace("airway_agn", output_directory, None, output_directory, weights.resolve())
    training, validation = (
        [
            build_tree_graph(workspace, item)
            for item in load_decathlon_datalist(datalist, True, section)
            if item.get("weight", 1) >= 1
        ]
        for section in ("training", "validation")
    )
    precisions, detected = np.transpose([score_logits(graph, graph.features[:, 0]) for graph in validation])
    print(format_header("Variant", "Seed", "Branches detected in each validation scan", "Mean"))
    print(format_row(["Uncorrected", "", str(detected.round(3)), f"{detected.mean():.3f}"]), flush=True)
    for seed in seeds:
        for name, edge_count in (("With edges", None), ("Without edges", 0)):
            network = train_network(
                [x._replace(edges=x.edges[:, :edge_count]) for x in training], steps, seed
            )
            for index, graph in enumerate(validation):
                logits = network(graph.features, graph.edges[:, :edge_count]).detach()
                x, y = np.transpose(sorted(score_logits(graph, logits + shift) for shift in LOGIT_SHIFTS))
                detected[index] = np.interp(precisions[index], x, y, np.nan, np.nan)
            print(format_row([name, str(seed), str(detected.round(3)), f"{detected.mean():.3f}"]), flush=True)


if __name__ == "__main__":
    parser = create_argument_parser()
    parser.add_argument("datalist", help="that of the airway recipe; items with a weight under 1 are skipped")
    parser.add_argument("output_directory", type=Path, help="caches the predictions")
    parser.add_argument("--weights", type=Path, default="bundles/airway_agn/models/model.pt")
    parser.add_argument("--steps", type=int, default=300, help="the training steps of each network")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    main(**vars(parser.parse_args()))

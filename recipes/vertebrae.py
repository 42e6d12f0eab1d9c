"""The training data and settings of the spine weights."""

import json

import numpy as np
from scipy import ndimage

from custom_components.reading.alignment import align_labels
from custom_components.reading.scans import read_scan
from custom_components.transforms.grid import GridPlanner
from custom_components.transforms.labels import LabelMap
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.levels import LEVEL_NAMES
from custom_components.utils.scan import Scan
from recipes.files import Workspace
from recipes.numbering import renumber_levels

SETTINGS = {
    "epochs": 12,
    "steps_per_epoch": 100,
    "learning_rate": 0.0008,
    "centreline_weight": 0.03,
    "window": [64, 80, 64],
    "level_crops": 6,
    "val_interval": 4,
}
#: The mean of the initial and the trained tensors of these modules scores a higher Dice than either.
AVERAGED_PREFIXES = ("encoder.", "decoder.", "output.", "offset_head.")
#: The sampling weight of each labelled scan. VerSe's labels define the surface, so they weigh most.
LABELLED = {
    "verse005": 2.2, "verse006": 0.9, "verse007": 2.2, "lidc0001": 1.2, "abdomen3mm": 0.3,
    "lumbar_crop": 0.3, "ts_s0002": 0.8, "ts_s0003": 0.9, "ts_s0009": 1.1,
}  # fmt: skip
UNLABELLED = (
    "acrin001", "colon0518", "crlm1004", "lidc0002", "lidc0028", "lidc0293", "lidc0295", "neck0521",
    "pancreas001",
)  # fmt: skip
#: The sampling weight of a model-labelled scan, and its factor if it shows C2 or L3, which most scans lack.
UNLABELLED_WEIGHT, RARE_LEVEL_FACTOR = 0.08, 3
SPACING_MM, MARGIN_VOXELS = 1.5, 40


def prepare_datalist(workspace: Workspace) -> dict[str, list[dict]]:
    """Write the labelled and the model-labelled cases, and return their datalist."""
    source = json.loads((workspace.data / "spine_levels.json").read_bytes())
    partial = {item["image"] for item in source["training"] if item["partly_labelled"]}
    training = []
    for name, weight in LABELLED.items():
        scan = read_scan(workspace.find_scan(name))
        levels = align_labels(
            LabelMap("vertebrae").read_labels(workspace.data / "vertebrae" / f"{name}.nii.gz"), scan
        )
        ignore = find_unlabelled_ends(levels, scan) if f"scans/{name}.nii.gz" in partial else levels < 0
        training.append(_write_column(workspace, name, scan, levels, ignore) | {"weight": weight})
    for name in (*UNLABELLED, *workspace.list_corpus_scans()):
        training += _label_scan(workspace, name)
    validation = [
        item | {key: str(workspace.data / item[key]) for key in ("image", "label")}
        for item in source["validation"]
    ]
    return {"training": training, "validation": validation}


def find_unlabelled_ends(levels: np.ndarray, scan: Scan) -> np.ndarray:
    """Return the background beyond the centroids of the outer vertebrae, unless the spine ends there."""
    numbers = [number for number in LEVEL_NAMES if (levels == number).any()]
    heights = np.tensordot(scan.affine[2, :3], np.indices(levels.shape, np.float32), 1)
    ends = np.zeros(levels.shape, bool)
    for number, sign, last_numbers in ((numbers[0], 1, (1,)), (numbers[-1], -1, (24, 25))):
        if number not in last_numbers:
            ends |= sign * (heights - heights[levels == number].mean()) > -6
    return ends & (levels == 0)


def find_uncertain_voxels(probability: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the voxels with an intermediate `probability`, and the unnamed foreground near the column."""
    surface = ndimage.maximum_filter(levels > 0, 3)
    nearby = (probability > 30) & ~surface & ndimage.maximum_filter(surface, 9)
    # A vertebra that the scan cuts may be too small to be named.
    nearby[..., :10] |= probability[..., :10] > 127
    nearby[..., -10:] |= probability[..., -10:] > 127
    intermediate = (probability > 64) & (probability < 192) & surface
    return (
        intermediate
        | (ndimage.maximum_filter(nearby & ~surface, 3) & (levels == 0))
        | ((probability > 127) & surface & (levels == 0))
    )


def _label_scan(workspace: Workspace, name: str) -> list[dict]:
    source = read_scan(workspace.find_scan(name))
    grid = GridPlanner("bone", SPACING_MM)(source)
    scan = Scan(grid.resample(source.voxels).short().numpy(), grid.affine)
    prediction = workspace.predict(name, scan)
    if not prediction["levels"].any():
        return []
    box = compute_bounding_box(prediction["levels"], MARGIN_VOXELS) or ()
    ignore = np.zeros(scan.voxels.shape, bool)
    ignore[box] = find_uncertain_voxels(prediction["pred_probability"][box], prediction["levels"][box])
    levels = renumber_levels(
        name, Scan(prediction["levels"], scan.affine), float(prediction["level_confidence"])
    )
    has_rare_level = np.isin(prediction["levels"][box], (2, 22)).any()
    weight = UNLABELLED_WEIGHT * (RARE_LEVEL_FACTOR if has_rare_level else 1)
    return [_write_column(workspace, name, scan, levels, ignore) | {"weight": weight}]


def _write_column(
    workspace: Workspace, name: str, scan: Scan, levels: np.ndarray, ignore: np.ndarray
) -> dict:
    margins = (MARGIN_VOXELS * SPACING_MM / scan.spacing).astype(int).tolist()
    return workspace.write_case(name, scan, levels, ignore, compute_bounding_box(levels, margins) or ())

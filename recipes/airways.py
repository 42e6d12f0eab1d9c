"""The training data and settings of the airway weights."""

import cc3d
import numpy as np
from scipy import ndimage

from custom_components.reading.alignment import align_labels
from custom_components.reading.scans import read_labels, read_scan
from custom_components.transforms.component_filters import FilterAirwayComponentsd
from custom_components.transforms.grid import reorient_to_ras
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.scan import Scan
from recipes.files import Workspace

SETTINGS = {
    "epochs": 12,
    "steps_per_epoch": 250,
    "learning_rate": 0.001,
    "centreline_weight": 0.15,
    "val_interval": 100,
}
AVERAGED_PREFIXES = ()
CHESTS = ("lidc0001", "lidc0002", "lidc0028", "lidc0293", "lidc0295")
VALIDATION = ("lungx004", "lidc0017", "lidc0782")
#: In images, the labels of these scans have a gap in a main or lobar bronchus, or a leak.
EXCLUDED = ("lidc0004", "lidc0153", "lidc0841", "lidc1009")
#: Sampling weights. The labels of thick slices are shallow, and would teach the network to stop early.
THIN_SLICE_MM, THIN_WEIGHT, THICK_WEIGHT, BOWEL_WEIGHT = 1.3, 1.0, 0.12, 0.25
#: uint8 probabilities: a distal branch is labelled above the first, and ignored above the second.
BRANCH_THRESHOLD, SUSPECT_THRESHOLD = 40, 14
#: A detached component of suspected voxels with this volume is background: bowel, oesophagus or room air.
MAX_SUSPECT_ML = 0.5
#: Thin-slice scans are also predicted at this scale, at which thinner branches resemble the learned ones.
MAGNIFICATION = 1.25
MARGIN_MM = 25


def prepare_datalist(workspace: Workspace) -> dict[str, list[dict]]:
    """Write the model-labelled chests and a negative case of bowel gas, and return their datalist."""
    names = (*CHESTS, *workspace.list_corpus_scans("LIDC-IDRI", "NLST"))
    training = [label_chest(workspace, name) for name in names if name not in EXCLUDED]
    scan = read_scan(workspace.find_scan("colon0518"))
    empty, box = np.zeros(scan.voxels.shape, bool), tuple(slice(n // 4, -n // 4) for n in scan.voxels.shape)
    training.append(workspace.write_case("colon0518", scan, empty, empty, box) | {"weight": BOWEL_WEIGHT})
    validation = [label_chest(workspace, name) for name in VALIDATION[: None if workspace.corpus else 1]]
    return {"training": training, "validation": validation}


def extend_tree(
    probability: np.ndarray, hu: np.ndarray, spacing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the label, with the faint branches that connect to the tree, and the voxels to ignore.

    The lower threshold applies only away from the confident surface, so that no airway becomes wider.

    Args:
        probability: the uint8 probability of an airway.
        hu, spacing: the RAS-oriented scan, and its voxel size in mm.
    """
    confident, faint = probability > 127, probability > BRANCH_THRESHOLD
    # The ridge of a faint branch: voxels with at least half of the local maximum.
    faint &= probability >= ndimage.maximum_filter(probability, 3) // 2
    candidates = np.asfortranarray(np.where(confident | faint, np.uint8(255), probability))
    label = FilterAirwayComponentsd(trunk_ml=np.inf, lobe_mm=30).select_foreground(candidates, hu, spacing)
    components = cc3d.connected_components(suspected := probability > SUSPECT_THRESHOLD)
    is_plausible = np.bincount(components[suspected], minlength=1) * spacing.prod() / 1000 < MAX_SUSPECT_ML
    is_plausible[components[label]], is_plausible[0] = True, False
    missed = is_plausible[components] & ~ndimage.maximum_filter(label, 3)
    return label, ndimage.maximum_filter(missed, 3) & ~label


def fuse_probabilities(own: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the fusion of two models' uint8 probabilities.

    The second model leaks into the parenchyma and the oesophagus in some scans. So it only confirms what
    ours suspects, and a voxel that it alone marks becomes suspected.
    """
    confirmed = (own // 2 + second // 2) * (own > SUSPECT_THRESHOLD)
    return np.maximum(np.maximum(own, confirmed), (second > 127) * np.uint8(SUSPECT_THRESHOLD + 1))


def label_chest(workspace: Workspace, name: str) -> dict:
    """Write the case `name` with the fused labels of both models, and return its datalist item."""
    scan = read_scan(workspace.find_scan(name))
    is_thin = scan.spacing.max() < THIN_SLICE_MM
    own = workspace.predict(name, scan)["pred_probability"]
    if is_thin:
        magnified = Scan(scan.voxels, np.diag([*[MAGNIFICATION] * 3, 1]) @ scan.affine)
        own = np.maximum(own, workspace.predict(f"{name}_{MAGNIFICATION}", magnified)["pred_probability"])
    second = align_labels(read_labels(workspace.find_scan(name, "airway_probabilities")), scan)
    own, spacing = reorient_to_ras(own, scan.affine)
    margins = (MARGIN_MM / spacing).astype(int).tolist()
    box = compute_bounding_box(own > 127, margins) or ()
    hu, second = (reorient_to_ras(volume, scan.affine)[0][box] for volume in (scan.voxels, second))
    probability = fuse_probabilities(np.array(own[box], order="C"), second.astype(np.uint8))
    label, ignore = extend_tree(probability, hu, spacing)
    cropped, box = Scan(hu, np.diag([*spacing, 1])), compute_bounding_box(label, margins) or ()
    item = workspace.write_case(name, cropped, label, ignore, box)
    return item | {"weight": THIN_WEIGHT if is_thin else THICK_WEIGHT}

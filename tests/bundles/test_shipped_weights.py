import json
import re
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch

from benchmarks.shortcuts import agreement
from custom_components.api import segment
from custom_components.metrics.overlap import Overlap
from custom_components.reading.alignment import align_labels
from custom_components.reading.scans import read_labels, read_scan
from custom_components.simulation.chest import simulate_chest
from custom_components.transforms.grid import reorient_to_ras
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.scan import Scan

pytestmark = pytest.mark.integration


def evaluate_validation_split(bundle, datalist, directory, **settings):
    bundle.run_command("run", "inference+evaluate", datalist=datalist, output_dir=directory, **settings)
    summary = json.loads((directory / f"{bundle.structure}_scores.json").read_bytes())
    return {metric: values["mean"] for metric, values in summary["scores"].items()}


def test_airways_on_the_validation_scan(airway, shared, tmp_path):
    scores = evaluate_validation_split(airway, shared / "data/airway.json", tmp_path)
    # The label lacks thin branches and the upper trachea, so a more complete mask has a lower Dice.
    assert scores["whole_mask_dice"] >= 0.87
    assert scores["tree_length"] >= 0.98


def test_vertebrae_on_the_validation_scan(spine, shared, tmp_path):
    scores = evaluate_validation_split(spine, shared / "data/spine.json", tmp_path, partly_labelled=True)
    assert scores["dice"] >= 0.93
    assert scores["mean_level_dice"] >= 0.9
    assert scores["identification_rate"] == 1


@pytest.mark.parametrize("path", ["scans/colon0518.nii.gz", "formats/dicom_gantry_tilt"])
def test_bowel_gas_and_sinuses_are_no_airways(airway, shared, path):
    assert not segment(airway.name, shared / "data" / path).get_fdata().any()


def test_the_trachea_in_the_top_40_mm_of_a_chest(airway, shared):
    scan = read_scan(shared / "data/scans/lidc0003.nii.gz")
    voxels, spacing = reorient_to_ras(scan.voxels, scan.affine)
    part = Scan(voxels[..., -16:], np.diag([*spacing, 1]))
    assert 5 < segment(airway.name, part).get_fdata().sum() * part.voxel_ml < 15


def test_vertebrae_in_a_slab_of_8_mm_gain_from_the_default_second_look(spine, shared, tmp_path):
    scan = read_scan(shared / "data/scans/verse012.nii.gz")
    labels = align_labels(read_labels(shared / "data/vertebrae/verse012.nii.gz"), scan)
    (voxels, spacing), slab = reorient_to_ras(scan.voxels, scan.affine), np.s_[..., 150:158]
    part = Scan(voxels[slab], np.diag([*spacing, 1]))
    state_dict, binary = torch.load(spine.weights), tmp_path / "binary.pt"
    torch.save({k: v for k, v in state_dict.items() if not k.startswith(("offset_", "level_"))}, binary)
    with_levels, default, without = (
        Overlap.from_masks(
            segment(spine.name, part, **settings).get_fdata() > 0,
            reorient_to_ras(labels, scan.affine)[0][slab] > 0,
        ).dice
        for settings in ({}, {"weights": binary}, {"weights": binary, "second_look": False})
    )
    assert default > without > 0.8
    assert with_levels > 0.8


def test_the_demo_segments_the_simulated_scan(tmp_path):
    command = [sys.executable, "-m", "custom_components.demo"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    results = re.findall(r"Dice ([\d.]+), in (.*)", output)
    assert len(results) == 2
    for dice, path in results:
        assert float(dice) >= 0.8
        assert nib.load(tmp_path / path).get_fdata().any()


@pytest.mark.parametrize("case", ["collapsed lung", "no upper trachea", "tight crop"])
def test_shortcuts_cut_no_airways(airway, case):
    chest = simulate_chest(7, (1.2, 1.2, 1.2), collapsed_lung=case == "collapsed lung")
    x, y, z = compute_bounding_box(chest.airways, margin=10)
    box = {"collapsed lung": (x, y, z), "no upper trachea": (x, y, slice(z.start, z.stop - 110))}
    box["tight crop"] = np.s_[
        x.start + 40 : x.stop - 60, y.start + 30 : y.stop - 30, z.start + 50 : z.stop - 50
    ]
    scores = agreement(airway.name, Scan(chest.scan.voxels[box[case]], chest.scan.affine))
    assert scores["volume_ml"] > 3
    assert scores["dice"] >= 0.99
    assert scores["length_ratio"] == pytest.approx(1, abs=0.02)


def test_shortcuts_find_a_trachea_that_no_branch_leads_to(airway, scan):
    scores = agreement(airway.name, read_scan(scan))
    assert scores["volume_ml"] > 10
    assert scores["dice"] >= 0.99


@pytest.mark.parametrize("cropped", [False, True])
def test_shortcuts_cut_no_vertebrae_of_a_scoliotic_spine(spine, cropped):
    chest = simulate_chest(8, (1.5, 1.5, 1.5), scoliosis_mm=40)
    scores = agreement(
        spine.name,
        Scan(chest.scan.voxels[compute_bounding_box(chest.vertebrae) if cropped else ...], chest.scan.affine),
    )
    assert scores["volume_ml"] > 0.8 * np.count_nonzero(chest.vertebrae) * chest.scan.voxel_ml
    assert scores["dice"] >= 0.99


@pytest.mark.parametrize("change", ["tube", "crescent"])
def test_intubated_or_narrowed_trachea_is_found(airway, shared, change):
    scan = read_scan(shared / "data/scans/lungx004.nii.gz")
    box = np.s_[185:295, 225:310, 215:305]
    hu = scan.voxels[box].copy()
    lumen = np.asarray(segment(airway.name, Scan(hu, scan.affine)).dataobj, bool) & (hu < -700)
    lumen[..., :50] = False  # the main bronchi
    if change == "crescent":
        hu[lumen & np.roll(lumen, 6, axis=1)] = 30
    else:
        for z in range(50, hu.shape[2]):
            offsets = np.indices(hu.shape[:2]).T - np.argwhere(lumen[..., z]).mean(0)
            hu[..., z][np.abs(np.linalg.norm(offsets, axis=-1).T - 5.5) < 0.9] = 250
    mask = segment(airway.name, Scan(hu, scan.affine)).get_fdata()
    assert mask[lumen & (hu < -700)].mean() >= 0.8

"""Measurements of column phantoms with known heights, angles and attenuation."""

import json

import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation

from custom_components.measurements.vertebra_table import HEIGHT_KEYS, compute_height_losses, measure_levels
from custom_components.utils.scan import Scan

NORMAL = (26, 26, 26)
TRABECULAR_HU = 120
GRIDS = {
    "isotropic": {"spacing": (1, 1, 1)},
    "tilted": {"spacing": (1, 1, 1.25), "patient_angles": (12, -9, 15)},
    "uneven": {"spacing": (0.8, 1.1, 2.5), "patient_angles": (-10, 7, 0)},
    "sagittal": {"spacing": (3, 1, 1), "patient_angles": (6, 0, -8), "axis_order": (2, 1, 0)},
}
each_grid = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)


def draw_column(heights, tilts=None, spacing=(1, 1, 1), patient_angles=(0, 0, 0), axis_order=(0, 1, 2)):
    """Draw vertebrae with a cortex and an arch; return the levels, the scan and the bodies' centers.

    `heights` maps each label to its anterior, middle and posterior height; `tilts` holds each vertebra's
    rotation about the right and the anterior axis, in degrees.
    """
    patient = Rotation.from_euler("xyz", patient_angles, degrees=True)
    frames = (patient * Rotation.from_euler("xy", tilts or [(0, 0)] * len(heights), degrees=True)).as_matrix()
    superior = frames[:, :, 2]
    centers = np.cumsum(np.vstack([np.zeros(3), -17 * (superior[1:] + superior[:-1])]), axis=0)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = centers.min(axis=0) - (35.3, 60.3, 35.3)
    shape = np.ceil((centers.max(axis=0) + 35 - affine[:3, 3]) / spacing).astype(int)
    levels, voxels = np.zeros(shape, np.uint8), np.full(shape, 30, np.int16)
    for (label, (anterior, middle, posterior)), center, frame in zip(
        heights.items(), centers, frames, strict=True
    ):
        low, high = (
            np.clip((center + offset - affine[:3, 3]) // spacing, 0, shape).astype(int)
            for offset in ((-35, -55, -35), 35)
        )
        box = tuple(map(slice, low, high))
        x, y, z = np.moveaxis(
            (apply_affine(affine, np.moveaxis(np.mgrid[box], 0, -1)) - center) @ frame, -1, 0
        )
        radius = np.hypot(x / 21, y / 16)
        concavity = ((anterior + posterior) / 2 - middle) * np.clip(1 - (radius / 0.9) ** 2, 0, 1)
        half_height = ((anterior + posterior) / 2 + (anterior - posterior) * y / 32 - concavity) / 2
        body = (radius <= 1) & (np.abs(z) <= half_height)
        arch = (np.abs(np.hypot(x, y + 22) - 12) < 3) & (y < -12) & (radius > 1) & (np.abs(z - 2) < 7)
        spinous_process = (np.abs(x) < 3) & (np.abs(y + 42) < 8) & (np.abs(z) < 8)
        levels[box][body | arch | spinous_process] = label
        voxels[box][body | arch | spinous_process] = 700
        voxels[box][(radius <= 0.88) & (np.abs(z) <= half_height - 2)] = TRABECULAR_HU
    voxels += np.random.default_rng(0).normal(0, 25, shape).astype(np.int16)
    return (
        levels.transpose(axis_order),
        Scan(voxels.transpose(axis_order), affine[:, [*axis_order, 3]]),
        centers,
    )


def get_rows(levels, scan):
    return {row["level"]: row for row in measure_levels(levels, scan).measurements["vertebrae"]}


def compute_distances(scan, point):
    return np.linalg.norm(
        apply_affine(scan.affine, np.moveaxis(np.indices(scan.voxels.shape), 0, -1)) - point, axis=-1
    )


@each_grid
def test_heights_grades_and_attenuation(grid):
    heights = {
        18: NORMAL,
        19: (26, 18, 26),
        20: NORMAL,
        21: (20, 23, 26),
        22: NORMAL,
        23: (14, 14, 14),
        24: NORMAL,
    }
    levels, scan, centers = draw_column(heights, **grid)
    measurements = json.loads(json.dumps(measure_levels(levels, scan).measurements, allow_nan=False))
    rows = measurements["vertebrae"]
    assert [(row["label"], row["complete"]) for row in rows] == [(label, True) for label in heights]
    assert [row["genant_grade"] for row in rows] == [0, 2, 0, 1, 0, 3, 0]
    for row in rows:
        assert [row[key] for key in HEIGHT_KEYS] == pytest.approx(heights[row["label"]], abs=1.5)
        assert row["trabecular_hu"] == pytest.approx(TRABECULAR_HU, abs=10)
        indices = np.argwhere(levels == row["label"])
        assert row["volume_ml"] == pytest.approx(len(indices) * scan.voxel_ml, abs=0.001)
        assert row["centroid_ras_mm"] == pytest.approx(
            apply_affine(scan.affine, indices).mean(axis=0), abs=0.1
        )
    axis = grid.get("axis_order", (0, 1, 2)).index(2)
    assert measurements["mid_l3_slice_axis"] == axis
    expected_index = apply_affine(np.linalg.inv(scan.affine), centers[4])[axis]
    assert measurements["mid_l3_slice_index"] == pytest.approx(expected_index, abs=1)


@each_grid
def test_cobb_angle_and_end_vertebrae(grid):
    tilts = [(0, angle) for angle in (6, 16, 8, 0, -7, -14, -5)]
    levels, scan, _ = draw_column(dict.fromkeys(range(12, 19), NORMAL), tilts, **grid)
    measurements = measure_levels(levels, scan).measurements
    assert measurements["cobb_angle_deg"] == pytest.approx(30, abs=3)
    assert (measurements["cobb_upper_level"], measurements["cobb_lower_level"]) == ("T6", "T10")
    assert [
        measurements[key] for key in ("thoracic_kyphosis_deg", "lumbar_lordosis_deg", "mid_l3_slice_index")
    ] == [None] * 3


def test_cobb_angle_does_not_span_an_opposite_curve():
    tilts = [(0, angle) for angle in (-12, -5, 4, 4, -4, -4, 6, 16, 16)]
    levels, scan, _ = draw_column(dict.fromkeys(range(12, 21), NORMAL), tilts, spacing=(1.5, 1.5, 1.5))
    assert measure_levels(levels, scan).measurements["cobb_angle_deg"] == pytest.approx(20, abs=3)


def test_step_in_single_endplates_is_not_scoliosis():
    levels, scan, centers = draw_column(dict.fromkeys(range(19, 25), NORMAL))
    for label, center, side in ((20, centers[1], 1), (23, centers[4], -1)):
        x, _, z = apply_affine(np.linalg.inv(scan.affine), np.add(center, (0, 0, 9))).round().astype(int)
        corner = levels[x::side, :, z:]
        corner[corner == label] = 0
    assert measure_levels(levels, scan).measurements["cobb_angle_deg"] < 3


@each_grid
def test_kyphosis_and_lordosis(grid):
    tilts = [(angle, 0) for angle in (*np.linspace(-22, 18, 9), *np.linspace(17, -25, 5))]
    levels, scan, _ = draw_column(dict.fromkeys(range(11, 25), NORMAL), tilts, **grid)
    measurements = measure_levels(levels, scan).measurements
    assert measurements["thoracic_kyphosis_deg"] == pytest.approx(40, abs=3)
    assert measurements["lumbar_lordosis_deg"] == pytest.approx(42, abs=3)
    assert measurements["cobb_angle_deg"] < 3


def test_osteophyte_does_not_change_heights():
    levels, scan, centers = draw_column(dict.fromkeys((20, 21, 22), NORMAL))
    levels[compute_distances(scan, centers[1] + (0, 21, 13)) < 6] = 21
    assert [get_rows(levels, scan)["L2"][key] for key in HEIGHT_KEYS] == pytest.approx(NORMAL, abs=1.5)


@pytest.mark.parametrize(("implant_hu", "in_mask"), [(3071, True), (1000, True), (1000, False)])
def test_trabecular_region_excludes_metal_and_cement(implant_hu, in_mask):
    levels, scan, centers = draw_column(dict.fromkeys((20, 21, 22), NORMAL))
    distances = compute_distances(scan, centers[1] + (6, 0, 0))
    scan.voxels[distances < 5] = 350  # blooming
    scan.voxels[distances < 4] = implant_hu
    levels[distances < 4] *= in_mask
    scan.voxels[compute_distances(scan, centers[2]) < 11] = implant_hu
    rows = get_rows(levels, scan)
    assert rows["L2"]["trabecular_hu"] == pytest.approx(TRABECULAR_HU, abs=10)
    assert rows["L3"]["trabecular_hu"] is None


def test_cut_body_has_no_figures_but_cut_arch_has():
    levels, scan, _ = draw_column(dict.fromkeys((20, 21, 22), NORMAL))
    rows = get_rows(levels[:, 15:, 30:], Scan(scan.voxels[:, 15:, 30:], scan.affine))
    assert not any(row["complete"] for row in rows.values())
    assert [rows["L2"][key] for key in HEIGHT_KEYS] == pytest.approx(NORMAL, abs=1.5)
    assert {rows["L3"][key] for key in (*HEIGHT_KEYS, "trabecular_hu", "height_loss", "genant_grade")} == {
        None
    }


def test_end_vertebra_cut_inside_the_array_is_incomplete():
    levels, scan, _ = draw_column(dict.fromkeys((20, 21, 22), NORMAL))
    levels[:, :, -38:] = 0
    rows = get_rows(levels, scan)
    assert [row["complete"] for row in rows.values()] == [False, True, True]
    assert [row["genant_grade"] for row in rows.values()] == [None, 0, 0]


def test_thick_slices_give_attenuation_but_no_heights_or_angles():
    levels, scan, _ = draw_column(dict.fromkeys((20, 21, 22), NORMAL), spacing=(1, 1, 8))
    measurements = measure_levels(levels, scan).measurements
    assert measurements["cobb_angle_deg"] is None
    for row in measurements["vertebrae"]:
        assert (row["middle_height_mm"], row["genant_grade"]) == (None, None)
        assert row["trabecular_hu"] == pytest.approx(TRABECULAR_HU, abs=10)


def test_annotations_match_rows_and_t13_precedes_l1():
    levels, scan, centers = draw_column(dict.fromkeys((19, 28, 20), NORMAL))
    analysis = measure_levels(levels, scan)
    assert [row["level"] for row in analysis.measurements["vertebrae"]] == ["T12", "T13", "L1"]
    marker, outline, *lines = (item for item in analysis.annotations if item.name == "T13")
    assert [item.kind for item in (marker, outline, *lines)] == [
        "level",
        "trabecular_region",
        *["body_height"] * 3,
    ]
    assert marker.points_ras_mm[0] == pytest.approx(centers[1], abs=1)
    assert outline.points_ras_mm[0] == pytest.approx(outline.points_ras_mm[-1])
    lengths = [np.linalg.norm(np.diff(line.points_ras_mm, axis=0)) for line in lines]
    assert lengths == pytest.approx(
        [analysis.measurements["vertebrae"][1][key] for key in HEIGHT_KEYS], abs=0.1
    )
    assert sum(item.kind == "endplate" for item in analysis.annotations) == 2


def test_physiological_shapes_have_no_height_loss():
    thoracic = dict.fromkeys(("T6", "T7", "T8"), np.array([18, 18, 21]))
    assert compute_height_losses(thoracic) == dict.fromkeys(thoracic, 0)
    lumbar = {"L3": np.array([28, 24, 28]), "L4": np.array([28, 24, 28]), "L5": np.array([29, 24, 22])}
    assert max(compute_height_losses(lumbar).values()) < 0.1


def test_deformity_of_all_bodies_is_height_loss():
    heights = dict.fromkeys(("C7", "T1", "T2"), np.array([14, 17, 20]))
    assert compute_height_losses(heights) == {"T1": 0.3, "T2": 0.3}


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_degenerate_labels_give_valid_rows(size):
    levels = np.zeros((9, 9, 9), np.uint8)
    levels[2 : 2 + size, 2 : 2 + size, 2 : 2 + size] = 22
    levels[0, 0, 0] = 26  # the sacrum is no level
    measurements = measure_levels(levels, Scan(np.zeros(levels.shape, np.int16), np.eye(4))).measurements
    assert len(json.loads(json.dumps(measurements, allow_nan=False))["vertebrae"]) == min(size, 1)

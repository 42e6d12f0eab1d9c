"""Names, lobes, lung volume and quality findings of a schematic chest."""

import json
from functools import cache

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from custom_components.measurements import airways
from custom_components.measurements.airways import analyze_airways
from custom_components.measurements.analysis import Finding, Segmentation
from custom_components.utils.scan import Scan

SPACING_MM = 2.0
GRID = np.ogrid[-150:150:SPACING_MM, -110:110:SPACING_MM, -150:150:SPACING_MM]
LUNG_RADII_MM = np.array([48, 75, 105])
LUNG_CENTERS = {"R": (70, 0, -25), "L": (-70, 0, -25)}
LUNG_ML = 4 / 3 * np.pi * LUNG_RADII_MM.prod() / 1000
# Each airway's parent, RAS end, diameter and lobe. The carina is at the origin.
AIRWAYS = {
    "larynx": (None, (0, 0, 145), 0, None),
    "glottis": ("larynx", (0, 0, 120), 16, None),
    "piriform sinus": ("glottis", (24, 0, 135), 8, None),
    "trachea": ("glottis", (0, 0, 0), 16, None),
    "right main bronchus": ("trachea", (18, 0, -18), 13, None),
    "right upper lobe bronchus": ("right main bronchus", (42, 0, -12), 9, "RUL"),
    "RB1": ("right upper lobe bronchus", (55, 0, 35), 5, "RUL"),
    "RB2": ("right upper lobe bronchus", (68, -30, 5), 5, "RUL"),
    "RB3": ("right upper lobe bronchus", (68, 35, -10), 5, "RUL"),
    "bronchus intermedius": ("right main bronchus", (30, 0, -46), 11, None),
    "right middle lobe bronchus": ("bronchus intermedius", (44, 20, -54), 7, "RML"),
    "RB4": ("right middle lobe bronchus", (80, 30, -66), 5, "RML"),
    "RB5": ("right middle lobe bronchus", (50, 52, -68), 5, "RML"),
    "right lower lobe bronchus": ("bronchus intermedius", (37, -8, -62), 9, "RLL"),
    "RB6": ("right lower lobe bronchus", (52, -45, -56), 5, "RLL"),
    "right basal trunk": ("right lower lobe bronchus", (46, -12, -82), 8, "RLL"),
    "RB8": ("right basal trunk", (76, 4, -108), 5, "RLL"),
    "RB10": ("right basal trunk", (58, -28, -115), 5, "RLL"),
    "left main bronchus": ("trachea", (-40, -4, -32), 11, None),
    "left upper lobe bronchus": ("left main bronchus", (-58, 4, -26), 9, "LUL"),
    "left upper division bronchus": ("left upper lobe bronchus", (-72, 10, 30), 6, "LUL"),
    "lingular bronchus": ("left upper lobe bronchus", (-86, 36, -48), 5, "LUL"),
    "left lower lobe bronchus": ("left main bronchus", (-48, -12, -52), 9, "LLL"),
    "LB6": ("left lower lobe bronchus", (-60, -48, -46), 5, "LLL"),
    "left basal trunk": ("left lower lobe bronchus", (-56, -14, -76), 8, "LLL"),
    "LB8": ("left basal trunk", (-84, 4, -104), 5, "LLL"),
    "LB10": ("left basal trunk", (-62, -30, -114), 5, "LLL"),
}
LOBES = ["RUL", "RML", "RLL", "LUL", "LLL"]


def get_midpoint(name):
    return np.mean([AIRWAYS[AIRWAYS[name][0]][1], AIRWAYS[name][1]], axis=0)


def get_midpoint_index(name):
    return tuple(
        round((x - axis.min()) / SPACING_MM) for x, axis in zip(get_midpoint(name), GRID, strict=True)
    )


def draw_ellipsoid(center, radii):
    return sum(((axis - x) / radius) ** 2 for axis, x, radius in zip(GRID, center, radii, strict=True)) < 1


@cache
def draw_airway(name):
    parent, end, diameter, _ = AIRWAYS[name]
    offsets = [axis - x for axis, x in zip(GRID, end, strict=True)]
    direction = np.subtract(AIRWAYS[parent][1], end)
    fraction = (sum(o * d for o, d in zip(offsets, direction, strict=True)) / (direction @ direction)).clip(
        0, 1
    )
    return sum((o - fraction * d) ** 2 for o, d in zip(offsets, direction, strict=True)) < diameter**2 / 4


def build_chest(omitted=(), lungs="RL"):
    """Return the voxels, mask and affine of a chest without the subtrees of the `omitted` airways."""
    omitted = set(omitted)
    hu = np.where(draw_ellipsoid((0, 0, 0), (146, 100, np.inf)), 30, -1000).astype(np.int16)
    for lung in lungs:
        hu[draw_ellipsoid(LUNG_CENTERS[lung], LUNG_RADII_MM)] = -850
    mask = np.zeros(hu.shape, np.uint8)
    for name, (parent, *_) in AIRWAYS.items():
        if parent in omitted:
            omitted.add(name)
        elif parent and name not in omitted:
            mask[draw_airway(name)] = 1
    hu[mask > 0] = -1000
    affine = np.diag([*[SPACING_MM] * 3, 1])
    affine[:3, 3] = [axis.min() for axis in GRID]
    return hu, mask, affine


def analyze(hu, mask, affine):
    analysis = analyze_airways(Segmentation(Scan(hu, affine), mask))
    json.dumps(analysis.measurements, allow_nan=False)
    return analysis


def get_row(analysis, name):
    return analysis.measurements["branches"][analysis.instances[get_midpoint_index(name)] - 1]


def list_findings(analysis):
    return [(finding.code, finding.severity) for finding in analysis.findings]


def assert_distal_lobes(analysis, omitted_lobe=None):
    parents = {parent for parent, *_ in AIRWAYS.values()}
    for name, (*_, lobe) in AIRWAYS.items():
        if name not in parents and lobe not in (None, omitted_lobe):
            assert get_row(analysis, name)["lobe"] == lobe, name


@pytest.mark.parametrize("scale", [1, 0.4], ids=["adult", "infant"])
def test_complete_tree_is_named_without_findings(scale):
    hu, mask, affine = build_chest()
    analysis = analyze(hu, mask, np.diag([scale, scale, scale, 1]) @ affine)
    result = analysis.measurements
    assert analysis.findings == []
    assert result["tree_named"]
    for name, (*_, lobe) in list(AIRWAYS.items())[3:]:
        expected_name = None if name.endswith(("trunk", "B8", "B10")) else name
        assert (get_row(analysis, name)["name"], get_row(analysis, name)["lobe"]) == (expected_name, lobe)
    assert [(row["lobe"], row["branch_count"]) for row in result["lobes"]] == [
        *zip(LOBES, (4, 3, 5, 3, 5), strict=True)
    ]
    assert [row["branch_count"] for row in result["generations"]] == [1, 2, 4, 9, 6, 2]
    assert result["lung_volume_ml"] == pytest.approx(2 * LUNG_ML * scale**3, rel=0.02)
    tree_ml = mask[:, :, GRID[2].ravel() <= 80].sum() * (SPACING_MM * scale) ** 3 / 1000
    assert result["airway_to_lung_ratio"] == pytest.approx(tree_ml / result["lung_volume_ml"], rel=0.02)
    labels = {item.name: item.points_ras_mm for item in analysis.annotations if item.kind == "branch_name"}
    assert set(labels) == {"Trachea", "RMB", "LMB", "BI", *LOBES}
    np.testing.assert_allclose(labels["LMB"], [scale * get_midpoint("left main bronchus")], atol=3)


def test_trachea_starts_at_the_lung_apex():
    trachea = analyze(*build_chest()).measurements["branches"][0]
    assert (trachea["name"], trachea["generation"]) == ("trachea", 0)
    assert trachea["start_ras_mm"] == pytest.approx([0, 0, 80], abs=3.5)
    assert trachea["length_mm"] == pytest.approx(80, abs=4)


@pytest.mark.parametrize(("gap_mm", "count"), [((70, 150), 0), ((46, 150), 1), ((46, 76), 1)])
def test_trachea_that_ends_below_the_lung_apex_is_reported(gap_mm, count):
    hu, mask, affine = build_chest()
    mask[:, :, (gap_mm[0] < GRID[2].ravel()) & (GRID[2].ravel() < gap_mm[1])] = 0
    assert list_findings(analyze(hu, mask, affine)) == [("trachea_incomplete", "review")] * count


@pytest.mark.parametrize("lobe", LOBES)
def test_missing_lobe_is_reported_and_the_others_keep_their_names(lobe):
    analysis = analyze(*build_chest(name for name, airway in AIRWAYS.items() if airway[3] == lobe))
    assert list_findings(analysis) == [("lobe_missing", "review")]
    assert f"for {lobe}:" in analysis.findings[0].message
    assert_distal_lobes(analysis, lobe)


def test_upper_lobe_with_only_its_anterior_segment_is_not_the_middle_lobe(monkeypatch):
    monkeypatch.setitem(AIRWAYS, "anterior bronchus", ("right main bronchus", (60, 45, -22), 7, "RUL"))
    analysis = analyze(*build_chest(["right upper lobe bronchus", "right middle lobe bronchus"]))
    assert get_row(analysis, "anterior bronchus")["lobe"] == "RUL"


@pytest.mark.parametrize(
    ("stenosis", "distal"),
    [("right upper lobe bronchus", "RB1"), ("bronchus intermedius", "RB4"), ("left main bronchus", "LB10")],
)
def test_detached_subtree_has_lobes_but_no_generation(stenosis, distal):
    hu, mask, affine = build_chest()
    mask[draw_ellipsoid(get_midpoint(stenosis), [AIRWAYS[stenosis][2] / 2 + 2.5] * 3)] = 0
    analysis = analyze(hu, mask, affine)
    assert list_findings(analysis) == [("airway_tree_detached", "review")]
    assert analysis.measurements["component_count"] == 2
    assert get_row(analysis, distal)["generation"] is None
    assert get_row(analysis, distal)["end_ras_mm"] == pytest.approx(AIRWAYS[distal][1], abs=5)
    assert [row["generation"] for row in analysis.measurements["branches"]].count(0) == 1
    assert_distal_lobes(analysis)


@pytest.mark.parametrize(("omitted", "lung"), [("left main bronchus", "R"), ("right main bronchus", "L")])
def test_single_lung_is_unnamed_but_does_not_fail(omitted, lung):
    analysis = analyze(*build_chest([omitted], lungs=lung))
    assert list_findings(analysis) == [("airway_tree_unnamed", "review")]
    assert not analysis.measurements["tree_named"]
    assert analysis.measurements["lung_volume_ml"] == pytest.approx(LUNG_ML, rel=0.02)


@pytest.mark.parametrize("slice_count", [0, 4], ids=["empty", "tiny"])
def test_missing_tree_fails_only_if_the_scan_shows_lungs(slice_count):
    for lungs, expected in (("RL", [("airway_tree_missing", "failed")]), ("", [])):
        hu, mask, affine = build_chest(lungs=lungs)
        mask[:, :, :100] = mask[:, :, 100 + slice_count :] = 0
        assert list_findings(analyze(hu, mask, affine)) == expected


@pytest.mark.parametrize("slices", [np.s_[:35], np.s_[:55], np.s_[85:]], ids=["bases", "lower", "upper"])
def test_partial_chest_has_no_findings_names_or_lung_volume(slices):
    hu, mask, affine = build_chest()
    analysis = analyze(hu[:, :, slices], mask[:, :, slices], affine)
    assert analysis.findings == []
    assert not analysis.measurements["tree_named"]
    assert analysis.measurements["lung_volume_ml"] is None


def test_bowel_gas_and_table_foam_are_not_lung():
    hu, mask, affine = build_chest()
    hu[draw_ellipsoid((0, 55, -110), (30, 30, 30))] = -1000
    hu[5:-5, :12], hu[7:-7, 2:10] = 200, -880
    assert analyze(hu, mask, affine).measurements["lung_volume_ml"] == pytest.approx(2 * LUNG_ML, rel=0.02)


@pytest.mark.parametrize(("axis", "degrees"), [("x", 90), ("x", -90), ("y", 90), ("y", 180)])
def test_rotated_header_fails(axis, degrees):
    hu, mask, affine = build_chest()
    affine[:3] = Rotation.from_euler(axis, degrees, degrees=True).as_matrix() @ affine[:3]
    assert ("trachea_misoriented", "failed") in list_findings(analyze(hu, mask, affine))


def test_direction_of_the_trachea_is_not_checked_without_lungs():
    hu, mask, affine = build_chest(lungs="")
    assert analyze(hu[..., ::-1], mask[..., ::-1], affine).findings == []


@pytest.mark.parametrize(("degrees", "is_reported"), [(66, False), (90, True)])
def test_truncated_lungs_allow_the_angle_of_a_main_bronchus(degrees, is_reported):
    hu, mask, affine = build_chest()
    affine[:3] = Rotation.from_euler("y", degrees, degrees=True).as_matrix() @ affine[:3]
    findings = list_findings(analyze(hu[..., 30:], mask[..., 30:], affine))
    assert (("trachea_misoriented", "review") in findings) == is_reported


def test_largest_branch_is_no_trachea_if_the_next_largest_is_detached():
    hu, mask, affine = build_chest()
    affine[:3] = Rotation.from_euler("y", 90, degrees=True).as_matrix() @ affine[:3]
    mask[..., 73:82] = 0
    assert "trachea_misoriented" not in dict(list_findings(analyze(hu, mask, affine)))


def test_mirrored_tree_is_reported_and_unnamed():
    hu, mask, affine = build_chest()
    analysis = analyze(hu[::-1], mask[::-1], affine)
    assert list_findings(analysis) == [("airway_tree_mirrored", "review")]
    assert {row["lobe"] for row in analysis.measurements["branches"]} == {None}


def test_header_findings_precede_those_of_the_tree(monkeypatch):
    monkeypatch.setattr(airways, "check_header", lambda scan: [Finding("spacing_mismatch", "failed", "")])
    analysis = analyze(*build_chest(["right middle lobe bronchus"]))
    assert list_findings(analysis) == [("spacing_mismatch", "failed"), ("lobe_missing", "review")]

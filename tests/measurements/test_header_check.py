import numpy as np
import pytest
from nibabel.affines import from_matvec

from custom_components.measurements.header_check import check_header, orient_to_ras
from custom_components.reading.scans import read_scan
from custom_components.simulation.chest import simulate_chest
from custom_components.utils.scan import Scan


@pytest.fixture(scope="module")
def chest():
    return simulate_chest(spacing=(1.5, 1.5, 2.5)).scan


def get_failure(scan):
    (failure,) = (finding for finding in check_header(scan) if finding.severity == "failed")
    return failure


def test_correct_header_passes_in_any_storage_order(chest):
    assert check_header(chest) == []
    prone = Scan(chest.voxels[::-1, ::-1], chest.affine @ np.diag([-1, -1, 1, 1]))
    assert check_header(prone) == []
    assert check_header(Scan(chest.voxels.transpose(2, 0, 1), chest.affine[:, [2, 0, 1, 3]])) == []


def test_infant_passes_and_is_still_checked(chest):
    affine = chest.affine @ np.diag([0.45, 0.45, 0.45, 1])
    assert check_header(Scan(chest.voxels, affine)) == []
    assert get_failure(Scan(chest.voxels[:, ::-1], affine)).code == "orientation_mismatch"


@pytest.mark.parametrize("box", [np.s_[85:140, :80, 40:70], np.s_[:, 90:], np.s_[:90], np.s_[:, :, 60:63]])
def test_crops_with_and_without_spine_pass(chest, box):
    assert check_header(Scan(chest.voxels[box], chest.affine)) == []


@pytest.mark.parametrize(("axis", "name"), [(1, "anterior-posterior"), (2, "superior-inferior")])
def test_reversed_axis_fails_and_is_named(chest, axis, name):
    failure = get_failure(Scan(np.flip(chest.voxels, axis), chest.affine))
    assert failure.code == "orientation_mismatch"
    assert f"the {name} axis is reversed" in failure.message


@pytest.mark.parametrize(
    ("axes", "cause"),
    [((0, 1), "rotated about the superior-inferior"), ((0, 2), "left-right"), ((1, 2), "anterior-posterior")],
)
def test_array_rotated_under_its_header_fails(chest, axes, cause):
    failure = get_failure(Scan(np.rot90(chest.voxels, 1, axes), chest.affine))
    assert failure.code == "orientation_mismatch"
    assert cause in failure.message


@pytest.mark.parametrize("stride", [(1, 1, 1), (2, 1, 1)])
def test_placeholder_spacing_fails_and_is_named(chest, stride):
    failure = get_failure(Scan(chest.voxels[tuple(slice(None, None, step) for step in stride)], np.eye(4)))
    assert failure.code == "spacing_mismatch"
    assert "1 x 1 x 1 mm" in failure.message


def test_placeholder_on_a_scanner_matrix_fails_without_anatomical_evidence():
    voxels = np.zeros((8, 512, 512), np.int16)
    failure = get_failure(Scan(voxels, np.eye(4)[:, [2, 1, 0, 3]]))
    assert failure.code == "placeholder_geometry"
    assert "1 x 1 x 1 mm" in failure.message
    assert check_header(Scan(voxels, from_matvec(np.eye(3), (0, -256, -256)))) == []
    assert [finding.severity for finding in check_header(Scan(voxels[:, 12:, 12:], np.eye(4)))] == ["review"]


def test_unit_spacing_on_thick_slices_fails_with_any_origin():
    voxels = simulate_chest(spacing=(1, 1, 3)).scan.voxels
    assert get_failure(Scan(voxels, from_matvec(np.eye(3), (-170, -120, 40)))).code == "spacing_mismatch"


def test_impossible_slice_spacing_fails_with_any_origin(chest):
    assert get_failure(Scan(chest.voxels, chest.affine @ np.diag([1, 1, 0.2, 1]))).code == "spacing_mismatch"


@pytest.mark.parametrize("shape", [(1, 1, 1), (40, 40, 1), (2, 50, 50), (48, 48, 48)])
def test_noise_has_no_findings(shape):
    voxels = np.random.default_rng(0).integers(-1000, 1500, shape, dtype=np.int16)
    assert check_header(Scan(voxels, np.eye(4))) == []


@pytest.mark.real_data
@pytest.mark.parametrize("case", ["verse012", "ts_s0003", "abdomen3mm"])
def test_real_scan_passes_only_with_its_own_header(shared, case):
    scan = orient_to_ras(read_scan(shared / "data" / "scans" / f"{case}.nii.gz"))
    assert check_header(scan) == []
    for voxels in (scan.voxels[:, ::-1], scan.voxels[:, :, ::-1], np.rot90(scan.voxels)):
        assert get_failure(Scan(voxels, scan.affine)).code == "orientation_mismatch"
    assert get_failure(Scan(scan.voxels, np.eye(4))).code == "spacing_mismatch"


@pytest.mark.real_data
def test_small_lumbar_vertebrae_contradict_a_placeholder(shared):
    scan = orient_to_ras(read_scan(shared / "data" / "scans" / "lumbar_crop.nii.gz"))
    assert get_failure(Scan(scan.voxels, np.eye(4))).code == "spacing_mismatch"


@pytest.mark.real_data
def test_true_1_mm_scan_at_origin_0_does_not_fail(shared):
    scan = orient_to_ras(read_scan(shared / "data" / "scans" / "verse005.nii.gz"))
    assert [finding[:2] for finding in check_header(Scan(scan.voxels, np.eye(4)))] == [
        ("placeholder_geometry", "review")
    ]


@pytest.mark.real_data
def test_myelogram_passes(shared):
    assert check_header(read_scan(shared / "data" / "scans" / "ts_s0009.nii.gz")) == []

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.transforms import LoadImage
from scipy.spatial.transform import Rotation

from custom_components.api import segment
from custom_components.errors import BundleError
from custom_components.metrics.overlap import Overlap
from custom_components.reading.alignment import align_labels
from custom_components.reading.scans import read_labels, read_scan

pytestmark = pytest.mark.integration


def test_cohort_of_equivalent_files_and_one_truncated_file(bundle, scan, tmp_path):
    directory, out, clean = tmp_path / "cohort #1", tmp_path / "2024", nib.load(scan)
    (directory / "a").mkdir(parents=True)
    shutil.copy(scan, directory / "clean.nii.gz")
    nib.save(clean.as_reoriented([[2, -1], [0, -1], [1, 1]]), directory / "sagittal.nii")
    sitk.WriteImage(sitk.ReadImage(scan), directory / "a" / "itk.nrrd")
    (directory / "a" / "itk.nrrd").rename(directory / "a" / "thorax é 1.5.NRRD")
    rotation = nib.affines.from_matvec(Rotation.from_euler("xz", [12, 20], degrees=True).as_matrix())
    nib.save(
        nib.Nifti1Image(clean.get_fdata()[..., None], rotation @ clean.affine), directory / "oblique.nii"
    )
    (directory / "cut.nii.gz").write_bytes(scan.read_bytes()[:9999])

    extras = {"report": True, "mesh": True}
    result = bundle.run_command(
        "run inference",
        "inference",
        cwd=tmp_path,
        succeeds=False,
        input=directory.name,
        output_dir=out.name,
        **extras,
    )

    assert "Traceback" not in result.stderr
    assert "1 of 5 cases failed" in result.stderr
    with (out / f"{bundle.structure}.csv").open(encoding="utf-8-sig") as table:
        assert [row["case"] for row in csv.DictReader(table) if row["status"] == "failed"] == ["cut"]
    expected = np.asarray(bundle.load_mask(out, "clean").dataobj)
    assert expected.dtype == np.uint8
    assert expected.sum() > 1000
    for case in ("sagittal", "thorax é 1.5"):
        mask = read_labels(bundle.load_mask(out, case).get_filename())
        np.testing.assert_array_equal(align_labels(mask, read_scan(scan)), expected)
    np.testing.assert_array_equal(bundle.load_mask(out, "oblique").dataobj, expected)
    for case in ("sagittal", "oblique"):
        stored = nib.load(directory / f"{case}.nii")
        assert bundle.load_mask(out, case).shape == stored.shape[:3]
        np.testing.assert_allclose(bundle.load_mask(out, case).affine, stored.affine, atol=1e-4)
    assert {path.suffix for path in (out / "clean").iterdir()} == {".gz", ".png", ".json", ".html", ".stl"}
    for image in (scan, clean, LoadImage(ensure_channel_first=True)(scan)):
        np.testing.assert_array_equal(segment(bundle.name, image).dataobj, expected)


def test_resume_segments_only_incomplete_cases(spine, simulated, tmp_path):
    settings = {"input": simulated / "vertebrae", "output_dir": tmp_path}
    spine.run("inference", **settings)
    (tmp_path / "s1" / "s1_vertebrae.json").unlink()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.nii.gz")}
    spine.run("inference", resume=True, **settings)
    assert {path.parent.name for path, time in before.items() if path.stat().st_mtime_ns != time} == {"s1"}
    assert len((tmp_path / "vertebrae.csv").read_text().splitlines()) == 4


@pytest.mark.parametrize("size", [(80, 1000, 1), (20, 20, 10)])
def test_scan_smaller_than_a_window_is_segmented_in_place(bundle, simulated, scan, size):
    label = nib.load(simulated / bundle.structure / "labelsTr" / scan.name).get_fdata() > 0
    voxels = np.argwhere(label)
    center = voxels[np.linalg.norm(voxels - voxels.mean(0), axis=1).argmin()]
    box = tuple(slice(max(c - n // 2, 0), c - n // 2 + n) for c, n in zip(center, size, strict=True))
    image = nib.load(scan).slicer[box]
    # This network thresholds the image, so the expected mask does not depend on the shipped weights.
    network, sign = torch.nn.Conv3d(1, 1, 1), -1 if bundle.structure == "airways" else 1
    network.load_state_dict({"weight": torch.full((1,) * 5, sign / 100), "bias": torch.tensor([-2.0])})
    settings = {"network": network, "amp": False}
    settings["postprocessing"] = {"_target_": "custom_components.transforms.RestoreOriginalGridd"}
    mask, expected = segment(bundle.name, image, **settings).get_fdata() > 0, sign * image.get_fdata() > 200
    assert expected.sum() > 50
    assert Overlap.from_masks(mask, expected).dice > 0.8
    np.testing.assert_allclose(segment(bundle.name, image).affine, image.affine)


def test_a_dicom_series_gives_a_seg_and_its_provenance(spine, shared, tmp_path):
    spine.run("inference", input=shared / "data/formats/dicom_jpeg2000", output_dir=tmp_path, dicom_seg=True)
    (path,) = tmp_path.glob("*/*.json")
    summary = json.loads(path.read_bytes())
    assert summary["measurements"]["volume_ml"] > 20
    assert summary["provenance"]["weights"]["version"] == summary["provenance"]["version"]
    assert (path.parent / summary["files"]["dicom_seg"]).is_file()


def test_a_misspelt_setting_is_one_line_and_a_non_zero_exit(bundle, scan, tmp_path):
    result = bundle.run_command("run", "inference", cwd=tmp_path, succeeds=False, input=scan, ouput_dir="x")
    assert result.stderr.splitlines()[-1] == "error: there is no setting ouput_dir; did you mean output_dir?"
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_other_scan_with_the_same_name_does_not_replace_results(spine, simulated, tmp_path):
    for patient in ("s0", "s1"):
        (tmp_path / patient).mkdir()
        shutil.copy(simulated / f"vertebrae/imagesTr/{patient}.nii.gz", tmp_path / patient / "ct.nii.gz")
    first, second, settings = *tmp_path.glob("s?/ct.nii.gz"), {"output_dir": tmp_path, "resume": True}
    spine.run("inference", input=first, **settings)
    before = spine.load_mask(tmp_path, "ct").get_fdata()
    with pytest.raises(BundleError, match="another scan"):
        spine.run("inference", input=second, **settings)
    assert np.array_equal(spine.load_mask(tmp_path, "ct").get_fdata(), before)
    shutil.copy(second, first)
    spine.run("inference", input=first, **settings)
    assert not np.array_equal(spine.load_mask(tmp_path, "ct").get_fdata(), before)


def test_missing_or_empty_input_is_rejected(bundle, tmp_path):
    for source, message in [
        ("$None", "no input"),
        (tmp_path, "no scan found"),
        (tmp_path / "x.nii", "no such file"),
    ]:
        with pytest.raises(BundleError, match=message):
            bundle.run("inference", input=source, output_dir=tmp_path / "out")


def test_missing_or_mismatched_weights_never_predict(bundle, airway, spine, scan, tmp_path):
    other, state = airway if bundle == spine else spine, torch.load(bundle.weights)
    state.popitem()
    torch.save(state, tmp_path / "partial.pt")
    for configs, settings, message in [
        ("inference", {"weights": tmp_path / "none.pt"}, "no such weights file"),
        ("inference", {"weights": scan}, "not a PyTorch weights file"),
        ("inference", {"weights": other.weights}, "does not match"),
        ("inference", {"weights": tmp_path / "partial.pt"}, "does not match"),
        ("inference", {"spacing": 2.0}, "trained with spacing"),
        ("inference+paper", {}, "no weights ship"),
        ("inference+paper", {"weights": bundle.weights}, "does not match"),
    ]:
        with pytest.raises(BundleError, match=message):
            bundle.run(configs, input=scan, output_dir=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("section", ["preprocessing", "postprocessing"])
def test_case_that_exhausts_memory_fails_and_the_others_finish(spine, scan, tmp_path, section):
    (tmp_path / "in").mkdir()
    for name in "abc":
        shutil.copy(scan, tmp_path / "in" / f"{name}.nii.gz")
    allocate = (
        "torch.empty(2**60, dtype=torch.uint8)" if section == "preprocessing" else "np.empty(2**60, 'u1')"
    )
    function = f"$lambda data: {allocate} if data['case'].name == 'b' else data"
    with pytest.raises(BundleError, match=r"1 of 3 cases failed:\n.*b\.nii\.gz: does not fit in .* memory"):
        spine.run_overlay(
            "inference", {f"+{section}#transforms": [function]}, tmp_path / "out", input=tmp_path / "in"
        )
    with (tmp_path / "out/vertebrae.csv").open() as table:
        assert [row["status"] for row in csv.DictReader(table)] == ["ok", "failed", "ok"]


def test_segment_issues_the_warnings_of_the_reader(spine, scan, tmp_path):
    image = nib.Nifti1Image(np.asarray(nib.load(scan).dataobj)[..., :8], None)
    image.header.set_zooms((1.25, 1.25, 1.5))
    image.to_filename(tmp_path / "unoriented.nii")
    with pytest.warns(UserWarning, match="orientation"):
        segment(spine.name, tmp_path / "unoriented.nii")


def test_segment_rejects_a_header_that_the_anatomy_contradicts(bundle, scan):
    image = nib.load(scan)
    with pytest.raises(BundleError, match="anterior-posterior axis is reversed"):
        segment(bundle.name, nib.Nifti1Image(np.asarray(image.dataobj)[:, ::-1], image.affine))


def test_segment_warns_of_an_uncertain_numbering(spine, scan, monkeypatch):
    monkeypatch.setattr("custom_components.measurements.column_check.MIN_LEVEL_CONFIDENCE", 1.1)
    with pytest.warns(UserWarning, match="known_level"):
        segment(spine.name, nib.load(scan).slicer[:, :, 20:36], "levels")


def test_segment_handles_geometry_like_the_command(spine, scan, tmp_path):
    image = nib.load(scan).slicer[:, :, 20:36]
    expected = segment(spine.name, image).get_fdata()
    assert expected.sum() > 1000
    in_metres = nib.Nifti1Image(np.asarray(image.dataobj), np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine)
    in_metres.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "scan.nii")
    for source in (in_metres, sitk.ReadImage(tmp_path / "scan.nii")):
        assert (segment(spine.name, source).get_fdata() != expected).sum() < 0.001 * expected.sum()
    tilted = image.affine.copy()
    tilted[1, 2] += 0.45
    segment(spine.name, nib.Nifti1Image(np.asarray(image.dataobj), tilted)).to_filename(tmp_path / "mask.nii")
    assert sitk.ReadImage(tmp_path / "mask.nii").GetSize() == image.shape


def test_segment_rejects_the_directory_of_the_other_bundle(airway, spine, scan):
    with pytest.raises(BundleError, match="not a directory of the bundle 'spine_attention_unet'"):
        segment(spine.name, scan, bundle_root=airway.root)


def test_segment_returns_the_levels_and_applies_known_level(airway, spine, scan):
    levels = segment(spine.name, scan, "levels", known_level="T4:top").get_fdata()
    numbers = np.unique(levels)[1:]
    assert 11 in numbers
    assert len(numbers) >= 3
    heights = [
        nib.affines.apply_affine(nib.load(scan).affine, np.argwhere(levels == n).mean(0))[2] for n in numbers
    ]
    assert heights == sorted(heights, reverse=True)
    with pytest.raises(BundleError, match="weights that predict levels"):
        segment(airway.name, nib.load(scan).slicer[:, :, :4], "levels")

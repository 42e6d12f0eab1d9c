"""The files and the summary of one case."""

import json
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from custom_components.errors import BundleError
from custom_components.measurements.analysis import Analysis, Segmentation
from custom_components.outputs import writers
from tests.outputs.cases import FAILED, REVIEW, read_files, read_table, run_case

pytestmark = pytest.mark.filterwarnings("error")


def test_default_run_writes_mask_preview_and_summary(create_writer, create_case, tube, tmp_path):
    scan, mask = tube
    name, writer = "scan é 1.2", create_writer(settings={"window": (64, 64), "file": Path("a")})
    summary = writer.write(
        create_case(name), Segmentation(replace(scan, warnings=("From the reader.",)), mask)
    )
    directory = tmp_path / "out" / name
    assert list(read_files(directory)) == [f"{name}_airways.{suffix}" for suffix in ("json", "nii.gz", "png")]
    assert summary == json.loads((directory / f"{name}_airways.json").read_text())
    assert summary["format_version"] == 1
    assert summary["provenance"] == writer.provenance
    assert summary["settings"] == {"window": [64, 64], "file": "a"}
    assert summary["measurements"] == {"volume_ml": round(mask.sum() * scan.voxel_ml, 3)}
    assert summary["quality"] == {"verdict": "ok", "reasons": []}
    assert summary["grid"]["orientation"] == "LPS"
    assert (summary["cut_edges"], summary["warnings"]) == (["superior"], ["From the reader."])
    np.testing.assert_array_equal(nib.load(directory / summary["files"]["mask"]).dataobj, mask)
    with Image.open(directory / summary["files"]["preview"]) as preview:
        assert preview.format == "PNG"


def test_label_maps_have_their_documented_names(create_writer, case, segmentation, directory):
    levels, branches = segmentation.mask * 20, segmentation.mask.astype(np.uint16) * 300
    writer = create_writer(
        analyze=lambda _: Analysis({}, instances=branches),
        writers=[writers.LevelsWriter(), writers.BranchesWriter()],
    )
    writer.write(case, replace(segmentation, levels=levels))
    np.testing.assert_array_equal(nib.load(directory / "a_vertebra_levels.nii.gz").dataobj, levels)
    np.testing.assert_array_equal(nib.load(directory / "a_airway_branches.nii.gz").dataobj, branches)


def test_new_format_is_one_class(create_writer, case, segmentation, directory):
    class VoxelCountWriter(writers.Writer):
        key, suffix = "count", "{structure}.txt"

        def write(self, result, path):
            path.write_text(str(result.segmentation.mask.sum()))

    summary = create_writer(writers=[VoxelCountWriter()]).write(case, segmentation)
    assert summary["files"] == {"count": "a_airways.txt"}
    assert int((directory / "a_airways.txt").read_text()) == segmentation.mask.sum()


def test_inapplicable_extras_give_warnings_and_count_as_complete(create_writer, case, tube, directory):
    writer = create_writer("report", "mesh", "dicom_seg", resume=True)
    summary = writer.write(case, Segmentation(tube[0], 0 * tube[1]))
    assert summary["warnings"] == [
        "The mask is empty: no airways were found in this scan.",
        "No mesh was written, because the mask is empty.",
        "No DICOM SEG was written, because the input is not DICOM.",
    ]
    assert {*filter(None, summary["files"].values()), "a_airways.json"} == set(read_files(directory))
    assert not writer.prepare(case)


def test_summary_is_strict_json(create_writer, case, segmentation):
    writer = create_writer(analyze=lambda _: Analysis({"a": np.int64(3), "b": [{"c": np.float32("nan")}]}))
    assert writer.write(case, segmentation)["measurements"] == {"a": 3, "b": [{"c": None}]}


def test_review_finding_reaches_summary_and_table(create_writer, case, segmentation, tmp_path):
    summary = run_case(create_writer(findings=[REVIEW]), case, segmentation)
    assert summary["quality"] == {"verdict": "review", "reasons": [REVIEW._asdict()]}
    (row,) = read_table(tmp_path)
    assert (row["status"], row["quality"], row["quality_reasons"]) == ("ok", "review", "detached_lobe")
    assert row["warnings"] == REVIEW.message


def test_failed_finding_leaves_only_diagnostic_outputs(
    create_writer, case, segmentation, directory, tmp_path
):
    run_case(create_writer("mesh"), case, segmentation)
    writer = create_writer("mesh", "report", findings=[REVIEW, FAILED], resume=True)
    assert run_case(writer, case, segmentation) is None
    assert writer.failures == {"a": f"{case.path}: {FAILED.message}"}
    assert list(read_files(directory)) == ["a_airways.html", "a_airways.json", "a_airways.png"]
    summary = json.loads((directory / "a_airways.json").read_text())
    assert (summary["quality"]["verdict"], summary["measurements"]) == ("failed", {})
    (row,) = read_table(tmp_path)
    assert {column: value for column, value in row.items() if value} == {
        "case": "a",
        "status": "failed",
        "cause": FAILED.message,
        "quality": "failed",
        "quality_reasons": "wrong_spacing detached_lobe",
    }
    assert writer.prepare(case)


def test_name_too_long_for_the_file_system_fails_the_case(create_writer, create_case, segmentation):
    writer = create_writer()
    run_case(writer, create_case("a" * 250), segmentation)
    assert "cannot be written" in writer.failures["a" * 250]


@pytest.mark.parametrize("name", ["", ".", "..", "a/b"])
def test_case_name_must_be_one_directory(create_writer, create_case, name):
    with pytest.raises(BundleError, match="single directory name"):
        create_writer().prepare(create_case(name))


def test_missing_highdicom_is_reported_at_construction(monkeypatch):
    monkeypatch.setattr(writers, "find_spec", lambda name: None)
    assert not writers.DicomSegWriter(False).enabled
    with pytest.raises(BundleError, match="dicom-seg"):
        writers.DicomSegWriter()

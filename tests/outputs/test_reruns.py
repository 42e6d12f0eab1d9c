"""Resumed and repeated runs, and the edits that they keep."""

import json
import os
from dataclasses import replace

import nibabel as nib
import pytest

from custom_components.errors import BundleError
from custom_components.outputs import writers
from custom_components.outputs.mask import write_mask
from tests.outputs.cases import FAILED, read_files, read_table, run_case

pytestmark = pytest.mark.filterwarnings("error")


def test_resume_requires_the_same_scan_weights_settings_and_outputs(
    create_writer, create_case, case, segmentation
):
    writer = create_writer(resume=True, settings={"overlap": 8})
    assert writer.prepare(case)
    create_writer("mesh", settings={"overlap": 8}).write(case, segmentation)
    assert not writer.prepare(case)
    assert not replace(writer, provenance=writer.provenance | {"device": "cuda"}).prepare(case)
    assert replace(writer, resume=False).prepare(case)
    assert replace(writer, provenance={"weights": {"sha256": "cd"}}).prepare(case)
    assert replace(writer, settings={"overlap": 16}).prepare(case)
    assert replace(writer, writers=[writers.ReportWriter()]).prepare(case)
    assert writer.prepare(create_case(content="other voxels"))


@pytest.mark.parametrize(
    ("suffix", "content"),
    [("nii.gz", None), ("png", ""), ("json", None), ("json", "")],
)
def test_resume_repairs_an_incomplete_case(create_writer, case, segmentation, directory, suffix, content):
    create_writer().write(case, segmentation)
    expected = read_files(directory)
    path = directory / f"a_airways.{suffix}"
    path.unlink()
    if content is not None:
        path.write_text(content)
    assert run_case(create_writer(resume=True), case, segmentation)
    assert read_files(directory) == expected


@pytest.mark.parametrize("content", ['{"format_', "[]", '{"format_version": 1}'])
def test_resume_replaces_a_corrupt_summary(create_writer, case, segmentation, directory, content):
    summary = create_writer().write(case, segmentation)
    (directory / "a_airways.json").write_text(content)
    assert run_case(create_writer(resume=True), case, segmentation) == summary


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"settings": {"overlap": 16}}])
def test_rerun_keeps_an_edited_mask(create_writer, case, segmentation, shifted, directory, tmp_path, options):
    create_writer("mesh").write(case, segmentation)
    original = read_files(directory)
    write_mask(shifted.mask, shifted.scan.affine, directory / "a_airways.nii.gz")
    edited, writer = read_files(directory), create_writer(**options)
    assert run_case(writer, case, segmentation) is None
    assert (read_files(directory), writer.failures) == (edited, {})
    assert read_table(tmp_path)[0]["quality_reasons"] == "edited_mask"
    assert run_case(create_writer(overwrite=True, **options), case, segmentation)
    assert read_files(directory)["a_airways.nii.gz"] == original["a_airways.nii.gz"]


@pytest.mark.parametrize("suffix", ["png", "stl", "json"])
def test_rerun_keeps_any_edited_file(create_writer, case, segmentation, shifted, directory, suffix):
    create_writer("mesh").write(case, segmentation)
    path = directory / f"a_airways.{suffix}"
    path.write_bytes(path.read_bytes().replace(b"{", b'{"note": 1,', 1) + b" ")
    expected = read_files(directory)
    assert not create_writer().prepare(case)
    with pytest.raises(BundleError, match=rf"a_airways\.{suffix}.*set overwrite"):
        create_writer(settings={"overlap": 16}).prepare(case)
    with pytest.raises(BundleError, match=rf"a_airways\.{suffix}"):  # an edit after `prepare`
        create_writer().write(case, shifted)
    assert read_files(directory) == expected


def test_rerun_keeps_a_mask_without_summary(create_writer, case, segmentation, shifted, directory):
    create_writer().write(case, shifted)
    (directory / "a_airways.json").unlink()
    expected = read_files(directory)
    with pytest.raises(BundleError, match="unrecorded"):
        create_writer().write(case, segmentation)
    assert read_files(directory) == expected


def test_measuring_in_place_never_modifies_the_mask(create_writer, case, segmentation, shifted, directory):
    create_writer().write(case, segmentation)
    nib.save(nib.Nifti1Image(shifted.mask, shifted.scan.affine), path := directory / "a_airways.nii.gz")
    expected = path.read_bytes()
    summary = create_writer(provenance={}).write(case, shifted, [path])
    assert (summary["corrected"], summary["files"]["mask"]) == (True, path.name)
    assert not create_writer().prepare(case)
    for label_files in ([], [case.path]):
        with pytest.raises(BundleError, match="overwrite"):
            create_writer().write(case, segmentation, label_files)
    with pytest.raises(BundleError, match=FAILED.message):
        create_writer(findings=[FAILED]).write(case, shifted, [path])
    assert path.read_bytes() == expected


def test_rerun_keeps_valid_extras_and_updates_stale_ones(
    create_writer, case, segmentation, shifted, directory
):
    create_writer("mesh", structure="vertebrae").write(case, segmentation)
    create_writer("mesh", "report").write(case, segmentation)
    (directory / "a_airways.notes.txt").write_text("note")
    before, mtime = read_files(directory), (directory / "a_airways.stl").stat().st_mtime_ns
    for writer in (create_writer(), create_writer(writers=[writers.MaskWriter()])):
        assert writer.write(case, segmentation)["files"]["mesh"] == "a_airways.stl"
        assert (directory / "a_airways.stl").stat().st_mtime_ns == mtime
    create_writer().write(case, shifted)
    after = read_files(directory)
    changed = {name for name in before if after[name] != before[name]}
    assert changed == {f"a_airways.{suffix}" for suffix in ("json", "nii.gz", "png", "stl", "html")}
    create_writer(writers=[writers.MaskWriter()]).write(case, segmentation)
    assert before.keys() - read_files(directory).keys() == {
        "a_airways.png",
        "a_airways.stl",
        "a_airways.html",
    }


@pytest.fixture
def release_0_3_0_result(create_writer, case, segmentation, directory):
    """Rewrite a result with the summary fields of release 0.3.0."""
    summary = create_writer("mesh").write(case, segmentation)
    for field in ("quality", "corrected", "settings", "checksums", "acquisition"):
        del summary[field]
    del summary["files"]["levels"]
    (directory / "a_airways.json").write_text(json.dumps(summary))


@pytest.mark.usefixtures("release_0_3_0_result")
def test_unedited_0_3_0_result_is_resumed_or_replaced(create_writer, case, shifted, directory, tmp_path):
    os.utime(directory / "a_airways.nii.gz")  # as after a copy
    assert run_case(create_writer(resume=True, settings={"overlap": 8}), case, shifted) is None
    assert [(row["status"], row["quality"]) for row in read_table(tmp_path)] == [("ok", "")]
    assert run_case(create_writer(), case, shifted)["files"]["mesh"] == "a_airways.stl"


@pytest.mark.usefixtures("release_0_3_0_result")
@pytest.mark.parametrize("edit", ["same volume", "old timestamp", "mesh"])
def test_edited_0_3_0_result_is_kept(create_writer, case, segmentation, shifted, directory, edit):
    path = directory / "a_airways.nii.gz"
    if edit == "same volume":
        nib.save(nib.Nifti1Image(shifted.mask, shifted.scan.affine), path)
        os.utime(path, (0, (directory / "a_airways.json").stat().st_mtime + 0.1))
    elif edit == "old timestamp":
        write_mask(shifted.mask | segmentation.mask, shifted.scan.affine, path)
        os.utime(path, (0, 0))
    else:
        os.utime(directory / "a_airways.stl", (0, path.stat().st_mtime + 60))
    expected = read_files(directory)
    assert run_case(create_writer(), case, segmentation) is None
    assert read_files(directory) == expected
    if edit == "same volume":
        assert read_table(directory.parents[1])[0]["quality_reasons"] == "edited_mask"

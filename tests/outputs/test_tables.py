"""The cohort tables that `ResultWriter` rebuilds."""

from dataclasses import replace

import pytest

from custom_components.errors import BundleError
from custom_components.measurements.analysis import Analysis, Segmentation
from custom_components.utils.scan import Acquisition
from tests.outputs.cases import read_statuses, read_table, run_case

pytestmark = pytest.mark.filterwarnings("error")


def test_table_covers_the_cases_of_every_run(create_writer, create_case, segmentation, tmp_path):
    writer = create_writer()
    writer.record_failure(create_case("b"), MemoryError("Unable to\nallocate"))
    writer.record_skipped("scout", "a localizer")
    run_case(writer, create_case("c"), segmentation)
    run_case(create_writer(), create_case("a"), segmentation)
    assert read_statuses(tmp_path) == [("a", "ok"), ("b", "failed"), ("c", "ok"), ("scout", "skipped")]
    assert read_table(tmp_path)[1]["cause"].endswith("b.nii: MemoryError: Unable to allocate")
    run_case(create_writer(), create_case("b"), segmentation)
    run_case(create_writer(), create_case("c", directory="other"), segmentation)
    assert read_statuses(tmp_path)[:4] == [("a", "ok"), ("b", "ok"), ("c", "failed"), ("c", "ok")]
    writer.record_failure(create_case("c"), BundleError("is truncated"))
    writer.write_tables()
    assert read_statuses(tmp_path)[2:] == [("c", "failed"), ("scout", "skipped")]
    assert [path.name for path in (tmp_path / "out").glob("*.csv")] == ["airways.csv"]


def test_tables_have_scalars_covariates_and_long_rows(create_writer, case, tube, tmp_path):
    rows = [{"level": "L1", "centroid_ras_mm": [1, 2, 3]}, {"level": "L2", "centroid_ras_mm": None}]
    measurements = {"volume_ml": 1.5, "extent_mm": {"left_right": 40}, "mean_hu": None, "vertebrae": rows}
    scan = replace(tube[0], warnings=("One.", "Two."), acquisition=Acquisition(1.25, "=B30f", 120))
    writer = create_writer(structure="vertebrae", analyze=lambda _: Analysis(measurements))
    run_case(writer, case, Segmentation(scan, tube[1]))
    assert (tmp_path / "out" / "vertebrae.csv").read_text().splitlines() == [
        '"case","status","cause","quality","quality_reasons","volume_ml","extent_mm_left_right","mean_hu",'
        '"slice_thickness_mm","kernel","kvp","cut_edges","warnings"',
        '"a","ok","","ok","",1.5,40,"",1.25,"\'=B30f",120,"superior","One. | Two."',
    ]
    assert (tmp_path / "out" / "vertebra_levels.csv").read_text().splitlines() == [
        '"case","quality","level","centroid_r_mm","centroid_a_mm","centroid_s_mm",'
        '"slice_thickness_mm","kernel","kvp"',
        '"a","ok","L1",1,2,3,1.25,"\'=B30f",120',
        '"a","ok","L2","","","",1.25,"\'=B30f",120',
    ]


def test_edited_table_is_kept_as_a_backup(create_writer, case, segmentation, tmp_path):
    run_case(create_writer(), case, segmentation)
    (tmp_path / "out" / "airways.csv").write_text("case,note\na,checked\n")
    run_case(create_writer(), case, segmentation)
    (backup,) = (tmp_path / "out").glob("airways.backup-*.csv")
    assert backup.read_text() == "case,note\na,checked\n"
    assert read_statuses(tmp_path) == [("a", "ok")]

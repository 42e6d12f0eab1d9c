"""Running a case through `ResultWriter`, and reading what it wrote."""

import csv

from custom_components.errors import BundleError
from custom_components.measurements.analysis import Finding

REVIEW = Finding("detached_lobe", "review", "The tree has 2 components.")
FAILED = Finding("wrong_spacing", "failed", "The spacing is implausible.")


def run_case(writer, case, segmentation):
    """Run one case as inference does. Return its summary, or None if it is skipped or fails."""
    try:
        return writer.write(case, segmentation) if writer.prepare(case) else None
    except BundleError as error:
        writer.record_failure(case, error)
        return None
    finally:
        writer.write_tables()


def read_files(directory):
    return {path.name: path.read_bytes() for path in sorted(directory.iterdir())}


def read_table(tmp_path, name="airways.csv"):
    with (tmp_path / "out" / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_statuses(tmp_path):
    return [(row["case"], row["status"]) for row in read_table(tmp_path)]

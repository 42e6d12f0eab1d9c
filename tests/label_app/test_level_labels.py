from pathlib import Path

import numpy as np
import pytest

from custom_components.errors import BundleError
from custom_components.reading.scans import read_labels
from custom_components.transforms import LabelMap
from label_app.level_labels import SEGMENT_VALUES, convert_submitted_labels, convert_to_segment_values
from tests.bundle.test_monai_label import load_classes, submit_labels

NAMES = ["background", "airways", "vertebrae", *SEGMENT_VALUES]
SEGMENTS = [{"name": name, "idx": value} for value, name in enumerate(NAMES) if value]


def create_column(*names):
    """Return a submitted label with one slice of each segment, from caudal to cranial."""
    return [NAMES.index(name) for name in names], SEGMENTS


def test_served_values_are_consecutive():
    assert convert_to_segment_values(np.array([0, 1, 19, 28, 20, 25])).tolist() == [0, 1, 19, 26, 20, 25]
    assert list(SEGMENT_VALUES.values()) == list(range(1, 27))


def test_level_segments_are_converted_to_verse_numbers(tmp_path):
    labels = [
        create_column("L6", "L1", "T13", "T12", "airways", "C1"),
        create_column("vertebrae", *["L1"] * 60),
        ([0, 21, 20], None),  # a file with VerSe numbers
    ]
    items = convert_submitted_labels(submit_labels(tmp_path, labels), tmp_path / "converted")
    columns = [read_labels(item["label"]).voxels[0, 0].tolist() for item in items]
    assert columns == [[25, 20, 28, 19, 0, 1], [0, *[20] * 60], [0, 21, 20]]


def test_t13_is_kept_although_its_segment_value_is_the_verse_number_of_the_sacrum(tmp_path):
    segments = [{"name": name, "idx": value} for name, value in SEGMENT_VALUES.items()]
    items = submit_labels(tmp_path, [([20, 26, 19], segments), ([26, 21, 20], None)])
    converted = convert_submitted_labels(items, tmp_path / "converted")
    columns = [LabelMap("vertebrae").read_labels(item["label"]).voxels[0, 0].tolist() for item in converted]
    assert columns == [[20, 28, 19], [0, 21, 20]]
    assert [load_classes(item, "vertebrae") for item in items] == [[1, 1, 1], [0, 1, 1]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["airways", "vertebrae"], "has no level segments"),
        (["T12", "L1"], "not in craniocaudal order"),
        (["vertebrae", "L1", "T12"], "extends beyond the level segments"),
    ],
)
def test_label_without_complete_levels_is_skipped(tmp_path, caplog, names, message):
    complete = create_column("L1", "T12")
    items = submit_labels(tmp_path, [complete, create_column(*names), complete])
    assert [item["image"] for item in convert_submitted_labels(items, tmp_path)] == [0, 2]
    assert message in caplog.text
    with pytest.raises(
        BundleError, match=rf"1 of 2 labels have.*\n.*{Path(items[1]['label']).name}.*{message}"
    ):
        convert_submitted_labels(items[:2], tmp_path)

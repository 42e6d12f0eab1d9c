import numpy as np
import pytest

from custom_components.measurements.analysis import Segmentation
from custom_components.measurements.vertebrae import analyze_vertebrae
from custom_components.simulation.chest import simulate_chest
from custom_components.utils.scan import Scan


@pytest.fixture(scope="module")
def chest():
    return simulate_chest(spacing=(2.0, 2.0, 2.0))


def get_findings(scan, levels, confidence=0.99, binary=False):
    segmentation = Segmentation(scan, np.minimum(levels, 1), None if binary else levels, confidence)
    return {finding.code: finding for finding in analyze_vertebrae(segmentation).findings}


def relabel(levels, mapping):
    table = np.arange(256, dtype=np.uint8)
    table[list(mapping)] = list(mapping.values())
    return table[levels]


def test_reference_passes(chest):
    assert get_findings(chest.scan, chest.vertebrae) == {}
    assert get_findings(chest.scan, chest.vertebrae, confidence=None) == {}
    assert get_findings(chest.scan, chest.vertebrae, binary=True) == {}


def test_low_confidence_names_the_setting(chest):
    (finding,) = get_findings(chest.scan, chest.vertebrae, confidence=0.89).values()
    assert finding[:2] == ("uncertain_numbering", "review")
    assert "known_level" in finding.message


def test_empty_mask_fails_only_if_the_scan_shows_a_spine(chest):
    empty = np.zeros_like(chest.vertebrae)
    assert get_findings(chest.scan, empty)["no_vertebrae"].severity == "failed"
    anterior = Scan(chest.scan.voxels[:, 70:], chest.scan.affine)
    assert get_findings(anterior, empty[:, 70:])["no_vertebrae"].severity == "review"
    empty[40:47, 80:87, 40:47] = 1
    assert "2.7 ml" in get_findings(anterior, empty[:, 70:])["no_vertebrae"].message


def test_binary_mask_with_a_gap_or_little_coverage(chest):
    mask = chest.vertebrae.copy()
    mask[:, :, 70:80] = 0
    assert list(get_findings(chest.scan, mask, binary=True)) == ["column_gap"]
    mask[:, :, 50:] = 0
    assert list(get_findings(chest.scan, mask, binary=True)) == ["incomplete_column"]


@pytest.mark.parametrize(
    ("mapping", "code", "level"),
    [
        ({13: 0}, "missing_level", "T6"),
        ({13: 14, 14: 13}, "level_order", "T6 and T7"),
        ({13: 12, 14: 13, 15: 14, 16: 15, 17: 16, 18: 17, 19: 18}, "implausible_vertebra_size", "T5"),
        ({13: 0, 14: 13, 15: 14, 16: 15, 17: 16, 18: 17, 19: 18}, "irregular_vertebra_spacing", "T5"),
    ],
    ids=["missing", "swapped", "merged", "skipped"],
)
def test_faulty_levels_are_named(chest, mapping, code, level):
    finding = get_findings(chest.scan, relabel(chest.vertebrae, mapping))[code]
    assert finding.severity == "review"
    assert level in finding.message


def test_wrong_header_is_the_only_finding(chest):
    flipped = Scan(chest.scan.voxels[:, ::-1], chest.scan.affine)
    assert list(get_findings(flipped, np.zeros_like(chest.vertebrae))) == ["orientation_mismatch"]


@pytest.mark.parametrize("last_label", [0, 16])
def test_mask_without_levels_is_flagged(chest, last_label):
    levels = chest.vertebrae * (chest.vertebrae <= last_label)
    analysis = analyze_vertebrae(Segmentation(chest.scan, np.minimum(chest.vertebrae, 1), levels))
    assert [finding[:2] for finding in analysis.findings] == [("unnamed_bone", "review")]

import numpy as np
import pytest

from custom_components.errors import BundleError
from custom_components.utils.scan import Scan
from recipes import numbering
from recipes.airways import BRANCH_THRESHOLD, SUSPECT_THRESHOLD, extend_tree, fuse_probabilities
from recipes.vertebrae import find_uncertain_voxels, find_unlabelled_ends


def create_column(*numbers):
    """Vertebrae of 20 slices, from the top down, with 20 empty slices at each end."""
    levels = np.zeros((30, 30, 20 * len(numbers) + 40), np.uint8)
    levels[10:20, 10:20, 20:-20] = np.repeat(numbers[::-1], 20)
    return Scan(levels, np.eye(4))


@pytest.mark.parametrize(
    ("numbers", "expected"), [((20, 21), [1, 0, 1]), ((23, 24), [0, 0, 1]), ((1, 2), [1, 0, 0])]
)
def test_unlabelled_ends_are_ignored_unless_the_spine_ends(numbers, expected):
    column = create_column(*numbers)
    assert find_unlabelled_ends(column.voxels, column)[0, 0, [0, 40, -1]].tolist() == expected


def test_unnamed_foreground_is_ignored_only_near_the_column():
    levels = np.pad(create_column(20, 21).voxels, ((0, 30), (0, 0), (0, 0)))
    probability = (levels > 0) * np.uint8(255)
    probability[[22, 50], 15, 40] = 255
    assert find_uncertain_voxels(probability, levels)[[15, 22, 50], 15, 40].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("name", "confidence", "expected"),
    [
        ("other", 0.99, [22, 23, 24]),
        ("other", 0.5, [1, 1, 1]),
        ("shifted", 0.99, [23, 24, 0]),
        ("unclear", 0.99, [1, 1, 1]),
    ],
)
def test_renumbering(monkeypatch, name, confidence, expected):
    monkeypatch.setattr(numbering, "KNOWN_LEVELS", {"shifted": "L5:52", "unclear": None})
    assert (
        numbering.renumber_levels(name, create_column(22, 23, 24), confidence)[15, 15, [70, 50, 30]].tolist()
        == expected
    )


def test_faint_branch_is_added_without_widening_the_tree():
    probability, hu = np.zeros((80, 40, 60), np.uint8), np.full((80, 40, 60), -850, np.int16)
    probability[9:17, 16:24], probability[10:16, 17:23] = 70, 255
    probability[16:50, 20, 30] = probability[70:75, 5, 5] = 70
    label, ignore = extend_tree(probability, hu, np.ones(3))
    assert label[10:50, 20, 30].all()
    assert label[..., 10].sum() == 36
    assert ignore[70:75, 5, 5].all()
    assert not (label & ignore).any()


def test_second_model_confirms_suspected_voxels_and_only_suspects_others():
    fused = fuse_probabilities(np.uint8([250, 30, 0, 30]), np.uint8([0, 250, 250, 0]))
    assert (fused > 127).tolist() == [True, True, False, False]
    assert SUSPECT_THRESHOLD < fused[2] < BRANCH_THRESHOLD


def test_fragment_is_not_the_bottom_vertebra(monkeypatch):
    monkeypatch.setattr(numbering, "KNOWN_LEVELS", {"scan": "L5:bottom"})
    column = create_column(20, 21, 22)
    column.voxels[..., :38] = 0
    assert numbering.renumber_levels("scan", column, 0.5)[15, 15, [70, 50, 39]].tolist() == [23, 24, 0]


def test_known_level_outside_the_column_is_rejected(monkeypatch):
    monkeypatch.setattr(numbering, "KNOWN_LEVELS", {"scan": "L5:-100"})
    with pytest.raises(BundleError, match="outside the column"):
        numbering.renumber_levels("scan", create_column(20, 21, 22), 0.5)

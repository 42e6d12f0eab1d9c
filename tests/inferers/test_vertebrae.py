import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch import nn

from custom_components.errors import BundleError
from custom_components.inferers import VertebraInferer
from custom_components.inferers.instances import cluster_votes
from custom_components.transforms import LabelVertebraed, RestoreOriginalGridd
from custom_components.utils.scan import Scan

SPACING_MM, PITCH = 3.0, 9
AFFINE = np.diag([SPACING_MM] * 3 + [1])


class PhantomNetwork(nn.Module):
    """Reads the level from the attenuation, which is 300 HU plus 10 times the VerSe number."""

    def __init__(self):
        super().__init__()
        self.input, self.offset_head, self.level_classifier = (
            nn.Linear(1, 1),
            nn.Identity(),
            PhantomClassifier(),
        )
        self.input.register_buffer("spacing", torch.tensor(SPACING_MM))

    def predict_with_offsets(self, image):
        offsets = torch.zeros(1, 3, *image.shape[2:])
        for value in image[image > 300].unique():
            voxels = (image[0, 0] == value).nonzero()
            offsets[0, :, *voxels.T] = (voxels.float().mean(0) - voxels).T * SPACING_MM
        return torch.where(image > 300, 10.0, -10.0), offsets


class PhantomClassifier(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, crops):
        numbers = (crops[:, 0, 19:21, 19:21, 15:17].flatten(1).amax(1) - 300) / 10
        return -3 * (torch.arange(1, 25) - numbers[:, None]).abs()


def create_column(numbers, sway=0):
    """Return the levels of touching blocks on a curve, in which the number 0 leaves a gap."""
    levels = np.zeros((90, 70, PITCH * len(numbers) + 20), np.uint8)
    for index, number in enumerate(reversed(numbers)):
        x, z = 40 + round(sway * np.sin(index / 3)), 10 + PITCH * index
        levels[x : x + 12, 15:27, z : z + PITCH] = number
    return levels


def predict_levels(levels, known_level=None):
    hu = np.where(levels > 0, 300 + 10 * levels.astype(np.int16), 0).astype(np.int16)
    hu[5:85, 50:60] = 200  # bone that is not the spine
    image = MetaTensor(torch.from_numpy(hu)[None].float(), torch.tensor(AFFINE))
    inferer = VertebraInferer((32, 32, 32), roi_size=(32, 32, 32), seed_above_hu=150, refine_column=True)
    data = {"image": image, "scan": Scan(hu, AFFINE), "pred": inferer(image[None], PhantomNetwork())[0]}
    return LabelVertebraed(known_level=known_level)(RestoreOriginalGridd()(data))


@pytest.mark.parametrize(
    ("numbers", "sway"),
    [(range(8, 25), 0), (range(8, 25), 18), ([8, 9, 10, 11, 0, 13, 14, 15, 16], 0), ([20], 0), ([0, 0], 0)],
    ids=["straight", "scoliosis", "missing vertebra", "one vertebra", "no spine"],
)
def test_tracks_separates_and_numbers_the_column(numbers, sway):
    expected = create_column(numbers, sway)
    result = predict_levels(expected)
    np.testing.assert_array_equal(result["pred"][0].numpy(), expected > 0)
    assert (result["levels"][0].numpy() != expected).sum() <= 0.01 * np.count_nonzero(expected)


@pytest.mark.parametrize("known_level", ["T4:top", "t6 : Bottom", "T5:70.5"])
def test_known_level_shifts_the_numbering(known_level):
    result = predict_levels(create_column([10, 11, 12]), known_level)
    assert np.unique(result["levels"].numpy()).tolist() == [0, 11, 12, 13]
    assert result["level_confidence"] is None


@pytest.mark.parametrize(
    ("known_level", "message"),
    [
        ("L7:top", "must be a level"),
        ("L1", "must be a level"),
        ("L1:900", "outside"),
        ("C1:bottom", "does not fit"),
    ],
)
def test_rejects_invalid_known_level(known_level, message):
    with pytest.raises(BundleError, match=message):
        predict_levels(create_column([10, 11, 12]), known_level)


def test_votes_beside_the_column_belong_to_no_vertebra():
    centroids = np.array([(0, 0, 60), (0, 0, 30), (0, 0, 0), (90, 0, 28)])
    expected = np.repeat([1, 2, 3, 0], [3000, 3000, 3000, 1500])
    votes = centroids[expected - 1] + np.random.default_rng(0).normal(0, 2, (len(expected), 3))
    numbers, count = cluster_votes(votes, voxel_ml=0.003)
    assert count == 3
    np.testing.assert_array_equal(numbers, expected)


@pytest.mark.parametrize(("height", "expected_count"), [(47, 4), (-30, 5)], ids=["process", "cut vertebra"])
def test_small_peak_is_a_vertebra_only_at_the_usual_distance(height, expected_count):
    centroids = np.array([(0, 0, 90), (0, 0, 60), (0, 0, 30), (0, 0, 0), (0, -20, height)])
    votes = np.repeat(centroids, [9000] * 4 + [2000], axis=0) + np.random.default_rng(0).normal(
        0, 2, (38000, 3)
    )
    numbers, count = cluster_votes(votes, voxel_ml=0.003)
    assert count == expected_count
    assert numbers.all()


def count_votes_by_level(*groups):
    """Cluster the votes of (superior coordinate in mm, count) `groups`, between four regular vertebrae."""
    heights, counts = zip(*[(150, 9000), (120, 9000), *groups, (0, 9000), (-30, 9000)], strict=True)
    votes = np.outer(np.repeat(heights, counts), (0, 0, 1)) + np.random.default_rng(0).normal(
        0, 2, (sum(counts), 3)
    )
    return np.bincount(cluster_votes(votes, voxel_ml=0.003)[0])[1:]


def test_collapsed_vertebra_is_a_level():
    counts = count_votes_by_level((89, 9000), (73, 2500), (46, 9000), (23, 9000))
    assert counts == pytest.approx([9000, 9000, 9000, 2500, 9000, 9000, 9000, 9000], abs=100)


def test_fusion_with_an_extra_peak_keeps_its_number_of_levels():
    counts = count_votes_by_level((90, 9000), (60, 7000), (45, 5000), (30, 7000))
    assert counts == pytest.approx([9000] * 7, rel=0.1)


def test_fused_vertebra_without_a_peak_is_a_level():
    line = [(height, 200 + 12 * abs(height - 60)) for height in range(88, 31, -2)]
    assert len(count_votes_by_level((90, 5000), *line, (30, 5000))) == 7


def test_vertebra_without_votes_is_not_invented():
    assert count_votes_by_level((90, 9000), (30, 9000)) == pytest.approx([9000] * 6, abs=100)


def test_tip_of_a_process_belongs_to_the_vertebra_that_it_adjoins():
    expected = create_column([10, 11, 12])
    expected[44:47, 3:15, 22:25] = 11
    levels = expected.copy()
    levels[44:47, 3:6, 22:25] = 10
    np.testing.assert_array_equal(predict_levels(levels)["levels"][0].numpy(), expected)

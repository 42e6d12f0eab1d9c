import cc3d
import numpy as np
import pytest

from custom_components.transforms.component_filters import FilterAirwayComponentsd, FilterSpineComponentsd
from custom_components.transforms.loading import create_meta_tensor
from custom_components.utils.scan import Scan

SPACING = np.ones(3)


@pytest.fixture
def chest():
    """The probability of a trachea with a bronchus, and Hounsfield units with lung at x < 50."""
    probability, hu = np.zeros((140, 60, 120), np.uint8), np.zeros((140, 60, 120), np.int16)
    probability[60:72, 24:36, 50:] = probability[25:60, 28:32, 80:84] = 255
    hu[:50] = -850
    return probability, hu


def test_filter_keeps_disconnected_lobe_without_bridging(chest):
    probability, hu = chest
    probability[15:19, 28:32, 10:40] = 255
    np.testing.assert_array_equal(
        FilterAirwayComponentsd().select_foreground(probability, hu, SPACING), probability > 0
    )


def test_filter_keeps_trachea_on_both_sides_of_stenosis(chest):
    probability, hu = chest
    probability[..., 90:105] = 0
    np.testing.assert_array_equal(
        FilterAirwayComponentsd().select_foreground(probability, hu, SPACING), probability > 0
    )


def test_filter_keeps_trachea_if_only_a_distal_branch_is_in_lung(chest):
    probability, hu = chest
    probability[25:60], probability[15:19, 28:32, 70:100] = 0, 255
    probability[60:72, 24:36, :50] = 255
    np.testing.assert_array_equal(
        FilterAirwayComponentsd().select_foreground(probability, hu, SPACING), probability > 0
    )


def test_filter_removes_larger_extrapulmonary_components(chest):
    probability, hu = chest
    expected = probability > 0
    probability[30:125, 10:50, 0:28], hu[30:125, 10:50, 0:28] = 255, -900
    probability[10:12, 20:22, 20:22] = 255
    np.testing.assert_array_equal(
        FilterAirwayComponentsd().select_foreground(probability, hu, SPACING), expected
    )


def test_filter_removes_bowel_gas_with_a_border_that_resembles_lung():
    probability, hu = np.zeros((100, 60, 60), np.uint8), np.zeros((100, 60, 60), np.int16)
    probability[40:60, 20:40, 20:40] = probability[60:72, 29:32, 29:32] = 255
    hu[62:76, 20:40, 20:40] = -700
    assert not FilterAirwayComponentsd().select_foreground(probability, hu, SPACING).any()


@pytest.mark.parametrize(("width", "is_kept"), [(30, True), (80, False)], ids=["neck", "abdomen"])
def test_truncated_tube_is_a_trachea_only_in_a_neck(width, is_kept):
    probability, hu = np.zeros((width, width, 40), np.uint8), np.zeros((width, width, 40), np.int16)
    probability[12:16, 12:16, :20] = 255
    assert FilterAirwayComponentsd().select_foreground(probability, hu, np.array([4, 4, 3])).any() == is_kept


@pytest.mark.parametrize("bronchus_mm", [0, 45])
def test_trachea_with_few_distal_branches_is_preferred_to_a_channel_in_the_table(bronchus_mm):
    probability, hu = np.zeros((160, 140, 80), np.uint8), np.full((160, 140, 80), -1000, np.int16)
    hu[10:150, 90:130], hu[20:65, 95:125], hu[95:140, 95:125] = 0, -850, -850
    probability[74:86, 104:116, 10:70] = probability[74 - bronchus_mm : 74, 107:113, 20:26] = 255
    expected = probability > 0
    hu[65:95, 35:55], probability[78:82, 43:47] = -900, 255
    mask = FilterAirwayComponentsd().select_foreground(probability, hu, SPACING)
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize(("in_gap", "bridged"), [(40, True), (0, False)])
def test_gap_is_bridged_only_above_bridge_probability(chest, in_gap, bridged):
    probability, hu = chest
    probability[30:57, 30, 55], probability[57:60, 30, 55] = 255, in_gap
    mask = FilterAirwayComponentsd().select_foreground(probability, hu, SPACING)
    assert mask[30:60, 30, 55].tolist() == [bridged] * 30
    assert cc3d.connected_components(mask).max() == 1


@pytest.mark.parametrize(
    ("bottom", "top", "slices", "kept"),
    [
        (0, 26, 40, True),
        (1, 27, 40, True),
        (14, 40, 40, True),
        (5, 32, 40, False),
        (0, 20, 40, False),
        (0, 12, 13, True),
    ],
    ids=[
        "lower tube",
        "lower tube without its first slice",
        "upper tube",
        "inner tube",
        "sinus",
        "all but one slice of a slab",
    ],
)
def test_without_lung_only_truncated_tubes_are_kept(bottom, top, slices, kept):
    hu, box = np.zeros((30, 30, slices), np.int16), np.s_[10:22, 10:22, bottom:top]
    assert (
        FilterAirwayComponentsd()
        .select_foreground(np.full(hu[box].shape, 255, np.uint8), hu, np.array([1, 1, 2]), box)
        .any()
        == kept
    )


@pytest.mark.parametrize(("right_hu", "kept"), [(-850, True), (0, False)], ids=["trachea", "colon"])
def test_tube_without_branches_in_lung_is_kept_only_between_the_lungs(chest, right_hu, kept):
    probability, hu = chest
    probability[25:60], probability[..., 110:], hu[90:] = 0, 0, right_hu
    mask = FilterAirwayComponentsd().select_foreground(probability, hu, SPACING)
    np.testing.assert_array_equal(mask, (probability > 0) & kept)


def test_lower_oesophagus_between_the_lung_bases_is_removed():
    probability, hu = np.zeros((140, 60, 120), np.uint8), np.zeros((140, 60, 120), np.int16)
    hu[:50, :, 70:] = hu[90:, :, 70:] = -850
    probability[64:76, 24:36, 70:105] = 255
    assert not FilterAirwayComponentsd().select_foreground(probability, hu, SPACING).any()


def test_trachea_in_a_neck_is_preferred_to_mastoid_cells():
    probability, hu = np.zeros((140, 60, 140), np.uint8), np.zeros((140, 60, 140), np.int16)
    probability[64:76, 24:36, :90] = 255
    expected = probability > 0
    probability[20:32, 24:36, 92:110] = probability[25:27, 29:31, 110:125] = 255
    hu[5:45, 15:45, 110:130] = -700
    hu[50:90, 15:45, 100:110] = -700
    mask = FilterAirwayComponentsd().select_foreground(probability, hu, SPACING)
    np.testing.assert_array_equal(mask, expected)


def test_both_shallow_trees_below_the_carina_are_kept():
    probability, hu = np.zeros((160, 60, 80), np.uint8), np.zeros((160, 60, 80), np.int16)
    hu[:50] = hu[110:] = -850
    probability[52:66, 24:36, 60:] = probability[20:52, 28:32, 64:68] = 255
    probability[94:108, 24:36, 65:] = probability[108:125, 29:31, 68:70] = 255
    mask = FilterAirwayComponentsd().select_foreground(probability, hu, SPACING)
    np.testing.assert_array_equal(mask, probability > 0)


def test_shallow_tree_whose_volume_lies_mostly_in_the_neck_is_kept():
    probability, hu = np.zeros((260, 200, 160), np.uint8), np.zeros((260, 200, 160), np.int16)
    hu[20:110, 60:140, :45] = -850
    probability[120:136, 92:108, 20:150] = probability[85:120, 98:102, 20:24] = 255
    mask = FilterAirwayComponentsd().select_foreground(probability, hu, SPACING)
    np.testing.assert_array_equal(mask, probability > 0)


def test_filter_keeps_vertebrae_beyond_gap_and_removes_shoulder():
    probability = np.zeros((140, 40, 160), np.uint8)
    probability[10:40, 5:35, :70] = probability[15:45, 5:35, 120:] = 255
    expected = probability > 0
    probability[100:135, 5:35, 120:] = 255
    np.testing.assert_array_equal(
        FilterSpineComponentsd().select_foreground(probability, probability, SPACING), expected
    )


def test_filter_keeps_adjacent_vertebrae_and_removes_distant_bone():
    probability = np.zeros((100, 40, 120), np.uint8)
    for z in range(0, 120, 20):
        probability[10:30, 10:30, z : z + 15] = 255
    probability[10:30, 10:30, 15] = 255  # one is the largest
    expected = probability > 0
    probability[70:80, 10:20, 40:50] = 255
    np.testing.assert_array_equal(
        FilterSpineComponentsd().select_foreground(probability, probability, SPACING), expected
    )


@pytest.mark.parametrize("component_filter", [FilterAirwayComponentsd(), FilterSpineComponentsd()])
@pytest.mark.parametrize("value", [0, 255])
def test_single_small_component_gives_empty_mask(component_filter, value):
    probability = np.zeros((20, 20, 20), np.uint8)
    probability[5:8, 5:8, 5:8] = value
    assert not component_filter.select_foreground(
        probability, np.zeros(probability.shape, np.int16), SPACING
    ).any()


@pytest.mark.parametrize("patient", [True, False])
def test_filter_removes_channel_in_table(patient):
    hu, probability = np.full((200, 200, 120), -1000, np.int16), np.zeros((200, 200, 120), np.uint8)
    hu[50:150, 70:170] = 0
    hu[58:70, 38:50], hu[60:68, 40:48], probability[60:68, 40:48] = 200, -1000, 255
    hu[96:102, 110:116], probability[96:102, 110:116] = -1000, 255 * patient
    box = np.s_[55:110, 35:120, 0:120]
    mask = FilterAirwayComponentsd().select_foreground(probability[box], hu, SPACING, box)
    assert mask.sum() == 6 * 6 * 120 * patient


def test_filter_keeps_tree_in_lung_masked_scan():
    hu, probability = np.full((200, 200, 100), -1024, np.int16), np.zeros((200, 200, 100), np.uint8)
    hu[50:150, 50:150], probability[98:102, 98:102, 20:80] = -850, 255
    np.testing.assert_array_equal(
        FilterAirwayComponentsd().select_foreground(probability, hu, SPACING), probability > 0
    )


def test_filter_removes_oesophagus_beside_the_trachea(chest):
    probability, hu = chest
    expected = probability > 0
    probability[62:70, 10:18, 60:110] = 255
    np.testing.assert_array_equal(
        FilterAirwayComponentsd().select_foreground(probability, hu, SPACING), expected
    )


@pytest.mark.parametrize(
    ("spacing", "margin"), [(0.35, 40), (1, 10)], ids=["infant", "padded crop of an adult"]
)
def test_filter_keeps_the_tree_in_a_narrow_body(chest, spacing, margin):
    probability, hu = chest
    probability[22:26, 28:32, 10:40], hu[:12], hu[:, :12], hu[:, -12:] = (
        255,
        0,
        0,
        0,
    )  # a lobe; the chest wall
    probability, hu = np.pad(probability, margin), np.pad(hu, margin, constant_values=-1000)
    affine = np.diag([spacing] * 3 + [1.0])
    masks = {"pred": (probability > 0).view(np.uint8), "pred_probability": probability}
    data = {key: create_meta_tensor(mask, affine, filename_or_obj="scan") for key, mask in masks.items()}
    result = FilterAirwayComponentsd()(
        data | {"scan": Scan(hu, affine), "pred_box": tuple(slice(0, n) for n in hu.shape)}
    )
    np.testing.assert_array_equal(result["pred"][0], probability > 0)


def test_filter_fills_the_air_in_a_gap_of_the_trachea(chest):
    probability, hu = chest
    probability[72:100, 28:32, 50:54] = probability[96:100, 10:50, 50:54] = 255
    expected = probability > 0
    hu[expected], probability[..., 90:105] = -1000, 0
    np.testing.assert_array_equal(
        FilterAirwayComponentsd().select_foreground(probability, hu, SPACING), expected
    )

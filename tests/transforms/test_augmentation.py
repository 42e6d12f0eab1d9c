from pathlib import Path

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from custom_components import transforms
from custom_components.bundle import find_bundle_root

KEYS = ("image", "label")


def apply_transform(transform, seed=0, **volumes):
    result = transform.set_random_state(seed)({key: volume[None] for key, volume in volumes.items()})
    return {key: volume[0] for key, volume in result.items()}


@pytest.fixture
def paper_augmentation():
    configs = Path(find_bundle_root("spine_attention_unet"), "configs")
    parser = ConfigParser()
    parser.read_config([str(configs / name) for name in ("train.json", "paper.json")])
    parser["patch_keys"] = KEYS
    (one_of,) = parser.get_parsed_content("train#random_transforms")
    return one_of


@pytest.mark.parametrize("index", range(8))
def test_each_paper_augmentation_changes_image_and_label_alike(paper_augmentation, index):
    label = torch.zeros(40, 40, 16, dtype=torch.uint8)
    label[3:24, 12:37, 5:] = 1
    result = apply_transform(paper_augmentation.transforms[index], 4, image=label * 1000.0, label=label)
    assert (result["label"] != label).any()
    assert ((result["image"] > 500) != result["label"]).sum() < 0.02 * label.sum()


def test_eight_paper_augmentations_have_a_probability_of_5_percent_each(paper_augmentation):
    assert paper_augmentation.weights == pytest.approx([0.05] * 8 + [0.6])
    assert type(paper_augmentation.transforms[-1]).__name__ == "Identityd"


@pytest.mark.parametrize("transform", [transforms.RandReconstructionKerneld(), transforms.RandThickSlicesd()])
def test_filters_change_edges_and_preserve_uniform_tissue(transform):
    image = torch.full((30, 30, 30), 40.0)
    image[:6, :6, :6] = 500
    result = apply_transform(transform, image=image)["image"]
    assert not torch.allclose(result, image, atol=1)
    torch.testing.assert_close(result[15:], image[15:], atol=0.01, rtol=0)


@pytest.mark.parametrize("axis", range(3))
def test_thick_slices_blur_only_the_selected_axis(axis):
    image = torch.zeros(15, 15, 15)
    image[7, 7, 7] = 1000
    result = apply_transform(transforms.RandThickSlicesd(axis_probs=np.eye(3)[axis]), image=image)["image"]
    assert np.flatnonzero(np.ptp(np.argwhere(result.numpy() > 1), axis=0)).tolist() == [axis]


def test_bone_loss_lowers_cortex_and_marrow_and_preserves_other_tissue():
    image, label = torch.full((30, 30, 30), 45.0), torch.zeros(30, 30, 30, dtype=torch.uint8)
    image[:3], image[8:22, 8:22, 8:22], image[9:21, 9:21, 9:21] = -100, 900, 60
    label[8:22, 8:22, 8:22] = 1
    result = apply_transform(transforms.RandBoneLossd(), 0, image=image.clone(), label=label.clone())
    assert torch.equal(result["label"], label)
    assert torch.equal(result["image"][label == 0], image[label == 0])
    cortex = result["image"][image == 900]
    assert 300 < cortex.min() < cortex.max() - 100 < 800
    assert result["image"][15, 15, 15] < 45


@pytest.mark.parametrize(("radius", "is_blurred"), [(1, True), (5, False)])
def test_blur_hides_a_segment_of_a_thin_branch_and_preserves_its_label(radius, is_blurred):
    label, centerline = torch.zeros(2, 21, 21, 40, dtype=torch.uint8)
    label[10 - radius : 11 + radius, 10 - radius : 11 + radius] = centerline[10, 10] = 1
    volumes = {"image": label * -1000.0, "label": label.clone(), "centerline": centerline}
    result = apply_transform(transforms.RandBlurBranchesd(count=1), **volumes)
    assert torch.equal(result["label"], label)
    assert (result["image"][10, 10].max() > -700) == is_blurred
    assert (result["image"][10, 10] < -950).sum() >= 31


def test_truncation_pads_the_image_with_air_where_it_clears_the_label():
    result = apply_transform(
        transforms.RandTruncateFOVd(KEYS), image=torch.zeros(9, 9, 9), label=torch.ones(9, 9, 9)
    )
    assert 0 < result["label"].sum() < 9**3
    assert torch.equal(result["image"] == -1000, result["label"] == 0)


@pytest.mark.parametrize("prob", [0, 0.25, 1])
def test_prob_is_the_fraction_of_transformed_patches(prob):
    transform = transforms.RandCorrelatedNoised(prob=prob).set_random_state(0)
    changed = [bool(transform({"image": torch.zeros(1, 2, 2, 2)})["image"].any()) for _ in range(400)]
    assert np.mean(changed) == pytest.approx(prob, abs=0.06)

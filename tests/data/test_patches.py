from itertools import islice
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms
from monai.bundle import ConfigParser
from torch.utils.data import default_collate

from custom_components import AtrousAttentionUNet
from custom_components.bundle import BUNDLES, find_bundle_root
from custom_components.data import LevelPatchDataset, MemmapCache, RandomPatchDataset, RandomPose
from custom_components.data.patch_reader import PatchReader, PatchRegion
from custom_components.errors import BundleError
from custom_components.losses import compute_batch_loss
from custom_components.networks import ClassSoftmax
from custom_components.transforms import (
    CropAndResampled,
    GridPlanner,
    LabelMap,
    LoadAlignedLabeld,
    LoadCTImaged,
    RandCorrelatedNoised,
)
from custom_components.utils.boxes import crop_with_padding

KEYS = ("image", "label")
RESCALE = transforms.ScaleIntensityRanged("image", -1000, 600, 0, 1)


@pytest.fixture
def create_dataset(tmp_path):
    """A scan with two vertebrae of 600 HU, whose centroids are in slices 10 and 30."""
    labels = np.zeros((40, 40, 49), np.uint8)
    labels[8:24, 12:30, 5:16], labels[8:24, 12:30, 25:36] = 21, 20
    image = np.where(labels, 600, 0).astype(np.int16)
    image[0, 0], image[:, -4:] = np.arange(49), -1000

    def create(
        roi_size, preprocessing=(), item=None, marker_hu=0, dataset_type=RandomPatchDataset, **arguments
    ):
        image[1, 1, 1] = marker_hu
        paths = {name: str(tmp_path / f"{name}.nii") for name in KEYS}
        for name, voxels in zip(KEYS, (image, labels), strict=True):
            nib.save(nib.Nifti1Image(voxels, np.eye(4)), paths[name])
        steps = [LoadCTImaged(), LoadAlignedLabeld("label", LabelMap("vertebrae"))]
        transform = transforms.Compose([*steps, CropAndResampled(KEYS, GridPlanner()), *preprocessing])
        torch.manual_seed(0)
        cache = MemmapCache(tmp_path / "run", centerline=arguments.pop("centerline", False))
        return dataset_type([paths | (item or {})], transform, cache, roi_size, **arguments)

    return create


def assert_label_matches_image(patch, threshold=300):
    bright, label = patch["image"] > threshold, patch["label"] > 0
    assert (bright & label).sum() > 0.85 * (bright | label).sum()


def test_partly_labelled_scan_is_ignored_beyond_the_outer_centroids(create_dataset):
    patch = next(iter(create_dataset((-1, -1, -1), item={"partly_labelled": True})))
    assert np.flatnonzero((patch["ignore"][0].numpy() == 0).any((0, 1))).tolist() == list(range(10, 31))


def test_rotated_and_flipped_patches_keep_image_and_label_aligned(create_dataset):
    arguments = {
        "pose": RandomPose(1, 25, (0.8, 1.3)),
        "random_transforms": [transforms.RandFlipd(KEYS, 0.5)],
    }
    for patch in islice(create_dataset((24, 20, 16), **arguments), 20):
        assert {(type(x), x.shape) for x in patch.values()} == {(torch.Tensor, (1, 24, 20, 16))}
        assert_label_matches_image(patch)


@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandAffined(KEYS, prob=1, rotate_range=(0.3,) * 3, translate_range=(4,) * 3),
        transforms.OneOf([transforms.RandRotate90d(KEYS, 1), transforms.RandFlipd(KEYS, 1)]),
        transforms.RandSpatialCropSamplesd(KEYS, (30, 30, 40), 2),
    ],
)
def test_stock_transform_of_image_and_label_also_moves_centerline_and_ignore(
    create_dataset, tmp_path, transform
):
    item = {"ignore": str(tmp_path / "label.nii")}
    for patch in islice(
        create_dataset((-1, -1, -1), item=item, centerline=True, random_transforms=[transform]), 4
    ):
        assert_label_matches_image(patch)
        assert torch.equal(patch["ignore"], patch["label"])
        assert patch["label"][patch["centerline"] > 0].all()


@pytest.mark.parametrize("keys", ["image", KEYS])
def test_stock_spatial_preprocessing_keeps_the_label_aligned(create_dataset, keys):
    steps = [transforms.Flipd(keys, 0), transforms.Spacingd(keys, (0.7, 0.8, 1.0))]
    assert_label_matches_image(next(iter(create_dataset((-1, -1, -1), steps))))


def test_rescaled_intensities_are_cached_as_floats(create_dataset):
    patch = next(iter(create_dataset((64, 64, 64), [RESCALE])))
    assert {0, 0.625, 1} <= set(patch["image"].unique().tolist())
    assert (patch["image"].min(), patch["image"].max()) == (0, 1)
    assert_label_matches_image(patch, 0.75)


def test_rescaled_intensities_are_rejected_by_parts_that_require_hounsfield_units(create_dataset):
    with pytest.raises(BundleError, match="hu_window"):
        create_dataset((8, 8, 8), [RESCALE]).fill_cache(AtrousAttentionUNet())
    with pytest.raises(BundleError, match="RandCorrelatedNoised require Hounsfield"):
        create_dataset((8, 8, 8), [RESCALE], random_transforms=[RandCorrelatedNoised()]).fill_cache()


def test_transforms_that_would_be_silently_wrong_are_rejected(create_dataset):
    with pytest.raises(BundleError, match="move RandGaussianNoised to train#random_transforms"):
        create_dataset((8, 8, 8), [transforms.RandGaussianNoised("image")])
    with pytest.raises(BundleError, match='must have the keys "image" and "label"'):
        create_dataset((8, 8, 8), random_transforms=[transforms.RandFlipd("image")])


def test_maximum_int16_value_does_not_overflow_in_the_cache(create_dataset):
    assert next(iter(create_dataset((-1, -1, -1), marker_hu=32767)))["image"][0, 1, 1, 1] > 30000


def test_slabs_of_16_overlap_by_5(create_dataset):
    slabs = list(islice(create_dataset((-1, -1, 16), sampling_ratios=(0, 0, 1), slab_overlap=5), 40))
    assert {slab["image"].shape for slab in slabs} == {(1, 40, 40, 16)}
    assert {slab["image"][0, 0, 0, 0].item() for slab in slabs} == {0, 11, 22, 33}


def test_2d_patches_are_axial_slices_with_foreground(create_dataset):
    for patch in islice(create_dataset((-1, -1)), 20):
        assert patch["label"].shape == (1, 40, 40)
        assert patch["label"].sum() == 16 * 18


def test_uniform_sampling_draws_every_slice(create_dataset):
    patches = islice(create_dataset((-1, -1), sampling_ratios=(0, 0, 1)), 500)
    assert {patch["image"][0, 0, 0].item() for patch in patches} == set(range(49))


@pytest.mark.parametrize("bundle", BUNDLES)
@pytest.mark.parametrize("group_size", [1, 3])
def test_default_transforms_and_loss_read_nothing_back_from_the_device(create_dataset, bundle, group_size):
    """A tensor on the "meta" device has no values, so any read raises."""
    parser = ConfigParser()
    parser.read_config(Path(find_bundle_root(bundle), "configs", "train.json"))
    for transform in (random_transforms := parser.get_parsed_content("train#random_transforms")):
        transform.prob = 1
    arguments = {"pose": RandomPose(1, 25, (0.8, 1.3)), "random_transforms": random_transforms}
    if is_spine := bundle == "spine_attention_unet":
        arguments["dataset_type"] = LevelPatchDataset
    dataset = create_dataset((16, 16, 16), device="meta", group_size=group_size, **arguments)
    dataset.include_levels = True
    assert dataset.group_size == group_size
    batch = {key: x.to("meta") for key, x in default_collate(list(islice(dataset, 3))).items()}
    network = parser.get_parsed_content("network_def").to("meta")
    output = network(batch["image"], batch["crops"]) if is_spine else network(batch["image"])
    compute_batch_loss(parser.get_parsed_content("loss"), ClassSoftmax(), output, batch).backward()
    assert any(parameter.grad is not None for parameter in network.parameters())


def test_grouped_patches_differ_and_keep_image_and_label_aligned(create_dataset):
    flip = transforms.RandFlipd((*KEYS, "centerline", "ignore"), 0.5)
    dataset = create_dataset(
        (24, 20, 16), pose=RandomPose(0.5, 25, (0.8, 1.3)), random_transforms=[flip], group_size=4
    )
    patches = list(islice(dataset, 8))
    assert (dataset.group_size, len({patch["image"].sum().item() for patch in patches[:4]})) == (4, 4)
    for patch in patches:
        assert patch["image"].shape == (1, 24, 20, 16)
        assert_label_matches_image(patch)
    assert (
        create_dataset(
            (8, 8, 8), random_transforms=[transforms.RandGaussianNoised("image")], group_size=4
        ).group_size
        == 1
    )


@pytest.mark.parametrize("start", [(-5, 30, 3), (-90, 0, 0), (0, 0, 90)])
def test_reader_gives_the_same_patch_whether_or_not_the_case_fits_the_device(create_dataset, start):
    (dataset := create_dataset((8, 8, 8))).fill_cache()
    region = PatchRegion(dataset.cases[0], np.array(start), np.array([20, 16, 12]), None)
    readers = [PatchReader(torch.device("cpu"), free_bytes) for free_bytes in (10, 10**6)]
    expected = crop_with_padding(dataset.cases[0].load_array("image"), region.start, region.size, -1000)
    for reader in readers:
        np.testing.assert_array_equal(reader.read_patches([region])["image"], expected)
    assert [reader.free_bytes for reader in readers] == [10, 10**6 - 3 * 40 * 40 * 49]


def test_cache_replaces_that_of_a_killed_run_and_is_deleted_on_close(create_dataset, tmp_path):
    (stale := tmp_path / "run" / "patch-cache-0-killed").mkdir(parents=True)
    dataset = create_dataset((8, 8, 8))
    dataset.fill_cache()
    assert not stale.exists()
    assert dataset.cases[0].load_array("target").any()
    dataset.cache.close()
    assert not list(stale.parent.iterdir())

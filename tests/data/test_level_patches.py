from itertools import islice

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandAffined, RandFlipd

from custom_components.data import LevelPatchDataset, MemmapCache, RandomPose
from custom_components.transforms import LabelMap, LoadAlignedLabeld, LoadCTImaged

KEYS = ["image", "label"]


def create_dataset(directory, numbers, random_transforms=(), pose=None, group_size=1):
    """Three blocks, from the top down, of 300 HU plus 10 times their label value."""
    labels = np.zeros((48, 48, 48), np.uint8)
    for index, number in enumerate(numbers):
        labels[20:28, 18:30, 27 - 7 * index : 33 - 7 * index] = number
    hu = np.where(labels > 0, 300 + 10 * labels.astype(np.int16), 0).astype(np.int16)
    hu[:2] = -1000
    item = {key: str(directory / f"{key}.nii") for key in KEYS}
    for key, voxels in zip(KEYS, (hu, labels), strict=True):
        nib.save(nib.Nifti1Image(voxels, np.diag([1.5, 1.5, 1.5, 1])), item[key])
    loaders = Compose([LoadCTImaged(), LoadAlignedLabeld("label", LabelMap("vertebrae"))])
    dataset = LevelPatchDataset(
        [item],
        loaders,
        MemmapCache(directory),
        (56, 56, 56),
        pose=pose,
        random_transforms=random_transforms,
        group_size=group_size,
    )
    dataset.fill_cache()
    return dataset


@pytest.mark.parametrize(
    "transform",
    [
        RandFlipd([*KEYS, "centerline", "ignore", "levels"], prob=1, spatial_axis=0),
        RandFlipd(KEYS, prob=1, spatial_axis=0),
        RandAffined(KEYS, prob=1, rotate_range=(0.4, 0.4, 0.4)),
    ],
)
def test_offsets_point_to_the_centroids_after_spatial_transforms(tmp_path, transform):
    torch.manual_seed(0)
    dataset = create_dataset(tmp_path, [20, 21, 22], [transform], RandomPose(1, 20, (0.9, 1.1)), group_size=4)
    dataset.include_levels, errors = True, []
    for sample in islice(dataset, 4):
        assert sample["label"].max() == 1
        voxels = (sample["offsets"][3] * ((sample["image"][0] - 510).abs() < 1)).nonzero()
        if len(voxels) and voxels.min() > 3 and voxels.max() < 52:
            votes = voxels * 1.5 + sample["offsets"][:3, *voxels.T].T
            errors.append((votes - voxels.float().mean(0) * 1.5).norm(dim=1).median())
        assert sample["crops"][:, 20, 20, 16].shape == sample["crop_classes"].shape
        assert set(sample["crop_classes"].tolist()) <= {19, 20, 21}
    assert errors
    assert max(errors) < 2


@pytest.mark.parametrize("numbers", [[1, 1, 1], [3, 2, 1]], ids=["binary", "numbered upwards"])
def test_labels_without_verse_numbers_have_no_levels(tmp_path, numbers):
    dataset = create_dataset(tmp_path, numbers)
    assert not dataset.has_levels
    assert set(next(iter(dataset))) == {"image", "label", "centerline", "ignore"}

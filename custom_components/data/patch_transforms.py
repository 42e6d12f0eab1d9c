"""Adaptation of stock transforms, which name only "image" and "label", to the other keys of a patch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from monai.transforms import Compose, InvertibleTransform, MapTransform, RandFlipd
from monai.utils import ensure_tuple

from custom_components.errors import BundleError
from custom_components.transforms.augmentation import RandPatchTransformd

AUXILIARY_KEYS = ("centerline", "ignore")


def list_leaf_transforms(transform: Any) -> list[Any]:
    """Return the transforms in a tree of `Compose`, `OneOf` and their subclasses."""
    if not isinstance(transform, Compose):
        return [transform]
    return [leaf for child in transform.transforms for leaf in list_leaf_transforms(child)]


def is_channelwise(transform: Any) -> bool:
    """Return whether `transform` is known to treat each channel as a separate patch."""
    return all(isinstance(leaf, RandPatchTransformd | RandFlipd) for leaf in list_leaf_transforms(transform))


def include_auxiliary_keys(transform: Any, auxiliary_keys: Sequence[str] = AUXILIARY_KEYS) -> Any:
    """Return `transform`, changed so that each spatial transform also moves the `auxiliary_keys`.

    Those that a stock transform does not name are appended to "label" as channels while it runs.

    Raises:
        BundleError: if a spatial transform would move only one of "image" and "label".
    """
    if isinstance(transform, Compose):
        transform.transforms = tuple(
            include_auxiliary_keys(child, auxiliary_keys) for child in transform.transforms
        )
        return transform
    if not isinstance(transform, MapTransform):
        return transform
    keys = set(transform.keys)
    missing_keys = [key for key in auxiliary_keys if key not in keys] if "label" in keys else []
    if isinstance(transform, RandPatchTransformd):
        transform.keys = (*ensure_tuple(transform.keys), *missing_keys)
        return transform
    is_spatial = type(transform).__module__.startswith(
        ("monai.transforms.spatial", "monai.transforms.croppad")
    )
    if is_spatial and "LowResolution" not in type(transform).__name__ and len(keys & {"image", "label"}) == 1:
        raise BundleError(
            f'{type(transform).__name__} must have the keys "image" and "label", got {transform.keys}'
        )
    if not (missing_keys and (is_spatial or isinstance(transform, InvertibleTransform))):
        return transform
    stacked_keys = ["label", *missing_keys]
    return Compose([partial(_stack_keys, stacked_keys), transform, partial(_unstack_keys, stacked_keys)])


def _stack_keys(keys: Sequence[str], data: dict) -> dict:
    return data | {"label": torch.cat([data[key] for key in keys])}


def _unstack_keys(keys: Sequence[str], data: dict) -> dict:
    return data | dict(zip(keys, data["label"].split(1), strict=True))

"""Transforms from the scan's grid to the working grid, and back."""

from collections.abc import Hashable

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform

from custom_components.errors import BundleError, add_error_context
from custom_components.networks.outputs import ClassSoftmax
from custom_components.reading.alignment import align_labels
from custom_components.transforms.grid import GridPlanner
from custom_components.transforms.loading import Data, create_meta_tensor, get_ras_affine, get_scan
from custom_components.transforms.regions import estimate_range
from custom_components.transforms.resampling import GridMapping
from custom_components.utils.boxes import Box, compute_bounding_box
from custom_components.utils.scan import Scan


def _replace_voxels(image: MetaTensor, voxels: torch.Tensor, affine: np.ndarray) -> MetaTensor:
    """Return `voxels` with the RAS+ `affine`, and the other metadata of `image`."""
    meta = image.meta | {"affine": torch.tensor(affine), "space": "RAS"}
    if "original_affine" in meta:
        meta["original_affine"] = get_ras_affine(image, "original_affine")
    return MetaTensor(voxels, meta=meta, applied_operations=list(image.applied_operations))


def _stack_channels(channels: list[torch.Tensor]) -> torch.Tensor:
    return channels[0][None] if len(channels) == 1 else torch.stack(channels)  # `stack` always copies


def _bound_values_above(values: np.ndarray, threshold: float) -> Box | None:
    """Return the box of the (x, y, z) `values` above `threshold`, with a margin of 2."""
    if values.dtype == np.float16 and threshold == 0:
        values = values.view(np.int16)  # has the same sign, and is many times faster
    if (axial := compute_bounding_box(np.fmax.reduce(values, 2) > threshold, margin=2)) is None:
        return None
    return axial + (compute_bounding_box(np.fmax.reduce(values[axial], (0, 1)) > threshold, margin=2) or ())


class CropAndResampled(MapTransform, InvertibleTransform):
    """Crop, reorient to RAS and resample in one pass. The image becomes float16.

    Args:
        keys: the key of the image, followed by those of label maps.
        planner: computes the output grid from the image.
        allow_missing_keys: do not raise if a key is missing.
    """

    def __init__(self, keys: KeysCollection, planner: GridPlanner, allow_missing_keys: bool = False) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self.planner = planner

    def __call__(self, data: Data) -> dict:
        result, image = dict(data), data[self.keys[0]]
        channels = image.numpy().reshape(-1, *image.shape[-3:])
        grid = self.planner(Scan(channels[0], get_ras_affine(image)))
        for key in self.key_iterator(data):
            affine, shape = get_ras_affine(data[key]), data[key].shape[-3:]
            if key == self.keys[0]:
                voxels = _stack_channels([grid.resample(channel) for channel in channels])
            else:
                labels = data[key].as_tensor().reshape(shape).byte().numpy()
                voxels = torch.from_numpy(
                    GridMapping(affine, grid.affine, grid.shape).resample_labels(labels)
                )[None]
            result[key] = _replace_voxels(data[key], voxels, grid.affine)
            self.push_transform(
                result[key], orig_size=shape, extra_info={"affine": affine, "shape": grid.shape}
            )
        return result

    def inverse(self, data: Data) -> dict:
        """Resample to the input grid, with zeros outside the crop. Integer values are not mixed."""
        result = dict(data)
        for key in self.key_iterator(data):
            image = data[key]
            operation = self.pop_transform(image)
            if image.shape[1:] != tuple(operation["extra_info"]["shape"]):
                raise BundleError("Invertd cannot follow RestoreOriginalGridd; use one of them")
            affine, shape = np.asarray(operation["extra_info"]["affine"]), tuple(operation["orig_size"])
            mapping = GridMapping(get_ras_affine(image), affine, shape)
            output = np.zeros((len(image), *shape), np.float32)
            for channel, target in zip(image.as_tensor().float().cpu().numpy(), output, strict=True):
                if np.array_equal(labels := channel.clip(0, 255).astype(np.uint8), channel):
                    target[...] = mapping.resample_labels(labels)
                else:
                    target[...] = min(channel.min(), 0)
                    mapping.resample(channel, tuple(slice(0, n) for n in channel.shape), target)
            result[key] = _replace_voxels(image, torch.from_numpy(output), affine)
        return result


class RestoreOriginalGridd(MapTransform):
    """Convert logits on any grid to (1, x, y, z) uint8 class indices on the scan's grid.

    The grid is read from the tensor's affine, so stock flips, crops and resampling are undone too. Only the
    bounding box of the foreground is restored, and probabilities are interpolated before the threshold of
    0.5. The foreground probability, scaled to [0, 255], is stored as "<key>_probability", the restored
    box of the RAS-oriented scan as "<key>_box", and the metadata of the input as "<key>_source_meta".

    An input in [0, 1], as from `Activationsd`, is taken as probabilities, and a single channel of
    non-negative integers, as from `AsDiscreted`, as class indices.

    Args:
        keys: the keys of the predictions.
        activation: the interpretation of the logits.
    """

    def __init__(
        self,
        keys: KeysCollection = "pred",
        activation: ClassSoftmax = ClassSoftmax(),  # noqa: B008 (immutable)
    ) -> None:
        super().__init__(keys)
        self.activation = activation

    def __call__(self, data: Data) -> dict:
        scan, image = get_scan(data), data["image"]
        result: dict[Hashable, object] = {**data, "scan": scan}
        if "original_affine" in image.meta:
            loaded = np.broadcast_to(0, [int(length) for length in image.meta["spatial_shape"][:3]])
            with add_error_context("the image loader and read_scan disagree on the geometry"):
                align_labels(Scan(loaded, get_ras_affine(image, "original_affine")), scan)
        for key in self.key_iterator(data):
            affine = get_ras_affine(data[key] if isinstance(data[key], MetaTensor) else image)
            prediction = data[key].as_subclass(torch.Tensor).detach().cpu()
            mapping = GridMapping(affine, scan.affine, scan.voxels.shape)
            *arrays, box = self._restore(prediction, mapping)
            filename = image.meta.get("filename_or_obj", "image")
            result[key], result[f"{key}_probability"] = (
                create_meta_tensor(array, scan.affine, filename_or_obj=filename) for array in arrays
            )
            result[f"{key}_box"] = box and mapping.map_box_to_ras(box)
            result[f"{key}_source_meta"] = getattr(data[key], "meta", {}) | {"affine": affine}
        return result

    def _restore(
        self, prediction: torch.Tensor, mapping: GridMapping
    ) -> tuple[np.ndarray, np.ndarray, Box | None]:
        class_count = self.activation.class_count
        is_logits = estimate_range(prediction)[0] < 0 or bool(prediction.min() < 0)
        if not is_logits and len(prediction) == 1 and torch.equal(prediction, prediction.byte()):
            mask = mapping.resample_labels(prediction[0].byte().numpy())
            return mask, (mask > 0) * np.uint8(255), None
        if not is_logits and prediction.max() <= 1:
            self.activation.subtract_background(prediction[None, :, :1])  # validates the channel count
            channels, is_logits = prediction[-class_count:].float(), False
        elif class_count > 1:
            channels, is_logits = self.activation(prediction[None].float())[0], False
        else:  # the sigmoid is deferred to the slabs of the bounding box
            channels, is_logits = self.activation.subtract_background(prediction[None])[0], True
            channels = channels if channels.dtype == torch.float16 else channels.float()
        foreground = channels[0] if class_count == 1 else channels.sum(0)
        box = _bound_values_above(foreground.numpy(), 0 if is_logits else 0.5)

        def restore_channel(channel: torch.Tensor) -> np.ndarray:
            output = np.zeros(mapping.shape, np.uint8, order="F")
            mapping.resample(
                channel.numpy(), box, output, lambda x: (x.sigmoid_() if is_logits else x).mul_(255.998)
            )
            return output

        probability = restore_channel(foreground)
        mask = np.zeros(mapping.shape, np.uint8, order="F")
        if found := compute_bounding_box(probability):
            mask[found] = probability[found] > 127
            if class_count > 1:
                scores = np.stack([restore_channel(channel)[found].copy() for channel in channels])
                mask[found] *= scores.argmax(0).astype(np.uint8) + 1
        return mask, probability, box

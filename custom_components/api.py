"""Segmentation of one scan from Python, with the configs of the command line."""

import os
import warnings
from pathlib import Path
from typing import Any

import nibabel as nib
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.networks import eval_mode

from custom_components.bundle.location import find_bundle_root, read_bundle_name
from custom_components.bundle.settings import validate_config
from custom_components.errors import BundleError, find_bundle_error
from custom_components.handlers.iterations import predict_case
from custom_components.handlers.savers import create_segmentation
from custom_components.measurements.analysis import Segmentation
from custom_components.measurements.column_check import check_confidence
from custom_components.measurements.header_check import check_header
from custom_components.outputs.mask import create_label_image
from custom_components.reading.scans import create_scan_from_array, create_scan_from_image, read_scan
from custom_components.transforms.loading import get_ras_affine
from custom_components.utils.scan import Scan


def segment(bundle: str, image: Any, output: str = "mask", **settings: Any) -> nib.Nifti1Image:
    """Return a uint8 label map of one CT scan, on the scan's grid. No file is written.

    The warnings of the reader, of the header check and of an uncertain numbering are issued with
    `warnings.warn`.

    Args:
        bundle: "airway_agn" or "spine_attention_unet".
        image: the path of a file or a DICOM directory; or a nibabel image, a SimpleITK image or a
            `MetaTensor` in Hounsfield units.
        output: "mask", or "levels" for the VerSe number of each vertebra.
        settings: any id of `inference.json`, such as `weights` or `device`.

    Raises:
        BundleError: for invalid input, settings or weights, or a header that the anatomy contradicts.
    """
    if output not in ("mask", "levels"):
        raise BundleError(f"output must be 'mask' or 'levels', got {output!r}")
    segmentation = predict_segmentation(bundle, image, **settings)
    if (labels := getattr(segmentation, output)) is None:
        raise BundleError("output 'levels' requires spine_attention_unet, with weights that predict levels")
    if output == "levels":
        for finding in check_confidence(segmentation.level_confidence):
            warnings.warn(finding.message, stacklevel=2)
    return create_label_image(labels, segmentation.scan)


def predict_segmentation(bundle: str, image: Any, **settings: Any) -> Segmentation:
    """Like `segment`, but return the scan, the mask, the levels and their confidence from one run."""
    root = Path(settings.pop("bundle_root", None) or find_bundle_root(bundle))
    if read_bundle_name(root) != bundle:
        raise BundleError(f"{root}: bundle_root is not a directory of the bundle {bundle!r}")
    parser = ConfigParser()
    parser.read_config(root / "configs" / "inference.json")
    parser.update({**settings, "bundle_root": str(root)})
    validate_config(parser.get(), root / "configs")
    scan = _convert_to_scan(image)
    findings = check_header(scan)
    if failures := [finding.message for finding in findings if finding.severity == "failed"]:
        raise BundleError("; ".join(failures))
    for message in (*scan.warnings, *(finding.message for finding in findings)):
        warnings.warn(message, stacklevel=3)
    try:
        ids = ("network", "preprocessing", "inferer", "postprocessing")
        network, preprocessing, inferer, postprocessing = (parser.get_parsed_content(name) for name in ids)
        path = str(image) if isinstance(image, str | os.PathLike) else "image"
        with eval_mode(network):
            data = predict_case(preprocessing({"image": path, "scan": scan}), inferer, network)
            return create_segmentation(postprocessing(data))
    except Exception as error:
        if cause := find_bundle_error(error):
            raise cause from None
        raise


def _convert_to_scan(image: Any) -> Scan:
    if isinstance(image, Scan):
        return image
    if isinstance(image, str | os.PathLike):
        return read_scan(Path(image))
    if isinstance(image, MetaTensor):
        voxels = image.as_tensor().detach().cpu()
        voxels = voxels.squeeze(0) if voxels.ndim == 4 else voxels
        return create_scan_from_array(voxels, get_ras_affine(image), "the image")
    return create_scan_from_image(image)

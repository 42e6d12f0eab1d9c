"""The attributes of one DICOM file that group, position and name it. Errors never quote their values."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.multival import MultiValue

from custom_components.reading.dicom.files import read_dataset, suppress_dicom_messages
from custom_components.reading.dicom.identity import Identity, read_identity
from custom_components.reading.dicom.image_types import ImageKind, classify_image
from custom_components.utils.scan import Acquisition

LPS_DIRECTIONS = dict(zip("LPHRAF", np.vstack([np.eye(3), -np.eye(3)]), strict=True))
#: Maps the keywords of a functional group sequence and of an attribute to one frame's value, or None.
FrameLookup = Callable[[str, str], Any]


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice, in LPS millimetres.

    Attributes:
        index: its index in a multi-frame file.
        position: the centre of its first pixel.
        axes: 2x3 steps to the next column and to the next row.
        size: the number of columns and rows.
    """

    path: Path
    index: int
    position: np.ndarray
    axes: np.ndarray
    size: tuple[int, int]
    thickness: float
    slope: float
    intercept: float

    @property
    def normal(self) -> np.ndarray:
        """The unit normal of the slice plane."""
        normal = np.cross(*self.axes)
        return normal / np.linalg.norm(normal)

    @property
    def is_axial(self) -> bool:
        """Whether the normal is closest to the craniocaudal axis."""
        return bool(np.abs(self.normal).argmax() == 2)

    def is_parallel_to(self, other: "Frame") -> bool:
        """Whether both frames have the same size, pixel spacing and orientation."""
        return self.size == other.size and bool(np.abs(self.axes - other.axes).max() * max(self.size) < 0.2)


@dataclass(frozen=True, eq=False, repr=False)
class Header:
    """One file.

    Attributes:
        acquisition_time: seconds since midnight.
        frames: empty if the file states no valid geometry.
        error: why a CT file cannot be used, as the predicate of a sentence.
    """

    path: Path
    kind: ImageKind
    modality: str = ""
    study_uid: str = ""
    series_uid: str = ""
    series_number: int | None = None
    acquisition_number: int | None = None
    acquisition_time: float | None = None
    acquisition: Acquisition = field(default_factory=Acquisition)
    frames: tuple[Frame, ...] = ()
    identity: Identity = field(default_factory=Identity)
    error: str | None = None


def read_header(path: Path) -> Header:
    """Parse a file up to its pixel data. If parsing fails, the result has the kind DAMAGED."""
    try:
        with suppress_dicom_messages():
            return _parse_header(path, read_dataset(path, stop_before_pixels=True))
    except Exception:  # pydicom raises many unrelated exception types for damaged files
        return Header(path, ImageKind.DAMAGED)


def parse_frames(path: Path, dataset: pydicom.Dataset) -> tuple[Frame, ...]:
    """Return the frames of the file at `path`, or none if the geometry of any is missing or invalid."""
    lookups = _create_lookups(dataset)
    try:
        frames = tuple(_parse_frame(path, index, dataset, lookup) for index, lookup in enumerate(lookups))
        return frames if int(dataset.get("NumberOfFrames") or 1) in (1, len(frames)) else ()
    except (TypeError, ValueError, IndexError):
        return ()


def _create_lookups(dataset: pydicom.Dataset) -> list[FrameLookup]:
    shared_groups = list(dataset.get("SharedFunctionalGroupsSequence") or [])
    frame_groups = [
        [group, *shared_groups] for group in dataset.get("PerFrameFunctionalGroupsSequence") or []
    ]
    return [partial(_get_frame_value, dataset, groups) for groups in frame_groups or [shared_groups]]


def _parse_header(path: Path, dataset: pydicom.Dataset) -> Header:
    frames, lookups = parse_frames(path, dataset), _create_lookups(dataset)
    units = {
        str(lookup("PixelValueTransformationSequence", "RescaleType") or "").strip() for lookup in lookups
    }
    for mapping in [
        item
        for group in [dataset, *(dataset.get("SharedFunctionalGroupsSequence") or [])]
        for item in group.get("RealWorldValueMappingSequence") or []
    ]:
        units |= {
            str(code.get("CodeValue") or "") for code in mapping.get("MeasurementUnitsCodeSequence") or []
        }
    kernel = lookups[0]("CTReconstructionSequence", "ConvolutionKernel") or ""
    time = re.match(
        r"(\d\d):?(\d\d):?(\d\d(\.\d+)?)?", str(dataset.get("AcquisitionTime") or dataset.get("ContentTime"))
    )
    return Header(
        path,
        classify_image(dataset, bool(frames), bool(frames) and frames[0].is_axial, units),
        modality=str(dataset.get("Modality") or ""),
        study_uid=str(dataset.get("StudyInstanceUID") or ""),
        series_uid=str(dataset.get("SeriesInstanceUID") or ""),
        series_number=_parse_number(int, lambda: dataset.get("SeriesNumber")),
        acquisition_number=_parse_number(int, lambda: dataset.get("AcquisitionNumber")),
        acquisition_time=3600 * int(time[1]) + 60 * int(time[2]) + float(time[3] or 0) if time else None,
        acquisition=Acquisition(
            slice_thickness_mm=(frames[0].thickness or None) if frames else None,
            kernel=("\\".join(kernel) if isinstance(kernel, MultiValue) else str(kernel)) or None,
            kvp=_parse_number(float, lambda: lookups[0]("CTXRayDetailsSequence", "KVP")) or None,
        ),
        frames=frames,
        identity=read_identity(dataset),
        error=_find_error(dataset, frames),
    )


def _parse_number(number_type: type, get_value: Callable[[], Any]) -> Any:
    """Return `number_type(get_value())`, or None if the attribute is absent or malformed."""
    try:
        return number_type(get_value())
    except (TypeError, ValueError):
        return None


def _get_frame_value(
    dataset: pydicom.Dataset, groups: list[pydicom.Dataset], sequence: str, keyword: str
) -> Any:
    """Return the per-frame value, or else the shared value, or else the top-level value."""
    items = [*(item for group in groups for item in group.get(sequence) or []), dataset]
    return next((value for item in items if (value := item.get(keyword)) is not None), None)


def _parse_frame(path: Path, index: int, dataset: pydicom.Dataset, lookup: FrameLookup) -> Frame:
    position = np.array(lookup("PlanePositionSequence", "ImagePositionPatient"), float).reshape(3)
    cosines = np.array(lookup("PlaneOrientationSequence", "ImageOrientationPatient"), float).reshape(2, 3)
    row_spacing, column_spacing = map(float, lookup("PixelMeasuresSequence", "PixelSpacing"))
    axes = cosines * [[column_spacing], [row_spacing]]
    if not (np.isfinite(position).all() and np.isfinite(axes).all() and np.cross(*axes).any()):
        raise ValueError("degenerate geometry")
    return Frame(
        path,
        index,
        position,
        axes,
        size=(int(dataset.get("Columns")), int(dataset.get("Rows"))),
        thickness=abs(float(lookup("PixelMeasuresSequence", "SliceThickness") or 0)),
        slope=float(lookup("PixelValueTransformationSequence", "RescaleSlope") or 1),
        intercept=float(lookup("PixelValueTransformationSequence", "RescaleIntercept") or 0),
    )


def _find_error(dataset: pydicom.Dataset, frames: tuple[Frame, ...]) -> str | None:
    if not frames:
        return "states no slice position, orientation or pixel spacing"
    if dataset.get("AnatomicalOrientationType") == "QUADRUPED":
        return "has the AnatomicalOrientationType QUADRUPED; only human patient coordinates are supported"
    if dataset.get("ModalityLUTSequence"):
        return "has a ModalityLUTSequence; only RescaleSlope and RescaleIntercept are supported"
    codes = dataset.get("PatientOrientation")
    for code, axis in zip(codes if isinstance(codes, MultiValue) else (), frames[0].axes, strict=False):
        if code[:1] in LPS_DIRECTIONS and LPS_DIRECTIONS[code[0]] @ axis < -np.linalg.norm(axis) / 2:
            return "has a PatientOrientation that is opposite to its ImageOrientationPatient"
    return None

"""The source headers of a derived DICOM object, and the labels resampled to the source frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from nibabel.affines import apply_affine
from pydicom.uid import generate_uid
from pydicom.valuerep import DA, TM
from scipy import ndimage

from custom_components.errors import BundleError
from custom_components.measurements.analysis import Segmentation
from custom_components.outputs.structures import STRUCTURES, UNNAMED_COLOR
from custom_components.reading.dicom.files import read_dataset, suppress_dicom_messages
from custom_components.reading.dicom.headers import Frame, parse_frames
from custom_components.reading.volume import LPS_TO_RAS
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.levels import LEVEL_NAMES
from custom_components.utils.scan import Scan

MANUFACTURER = "ct-segmentation-bundles"
UTF_8 = "ISO_IR 192"
GRID_TOLERANCE_VOXELS = 0.25
UNNAMED_LEVEL = 255
# Type 2 attributes: required, but may be empty. Anonymizers often remove them.
REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
OPTIONAL_KEYWORDS = (
    *("IssuerOfPatientID", "PatientIdentityRemoved"),
    *("DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
SHARED_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
IMAGE_KEYWORDS = (
    *("SpecificCharacterSet", "SOPClassUID", "SOPInstanceUID", "Modality"),
    *("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod"),
    *("Rows", "Columns", "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness"),
    *("NumberOfFrames", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
)


class Segment(NamedTuple):
    """One segment of a SEG, or one ROI of an RT Structure Set. `level` is a name in `LEVEL_NAMES`."""

    name: str
    color: list[int]
    level: str | None = None


class SourceSeries:
    """The headers of a scan's DICOM files, restricted to the attributes that a derived object needs.

    Attributes:
        datasets: one for each file, in UTF-8.
        frames: the geometry of each frame, in the order of `datasets`.
        warnings: the defects of the source, for the object that `object_name` names.
    """

    def __init__(self, scan: Scan, object_name: str) -> None:
        self.datasets = [_read_source(file) for file in scan.dicom_files]
        self.frames = [
            frame for frames in map(parse_frames, scan.dicom_files, self.datasets) for frame in frames
        ]
        if len(self.frames) != sum(int(dataset.get("NumberOfFrames") or 1) for dataset in self.datasets):
            raise ValueError("a source frame has no geometry")
        self._to_mask = [np.linalg.inv(scan.affine) @ _compute_frame_affine(frame) for frame in self.frames]
        self._frame_shape = (self.datasets[0].Rows, self.datasets[0].Columns)
        self.warnings = []
        if keywords := _repair_uids(self.datasets):
            self.warnings.append(
                f"The DICOM input has a missing or inconsistent {', '.join(keywords)}. The {object_name} has "
                "a substitute, so a viewer may not link it to the scan."
            )
        if not self._matches_grid(scan.voxels.size):
            self.warnings.append(
                "The source slices are not on the mask's regular grid. "
                f"The {object_name} holds the mask at the source slices only."
            )

    def sample_segments(self, structure: str, segmentation: Segmentation) -> tuple[np.ndarray, list[Segment]]:
        """Return the segment numbers, with shape (frames, rows, columns), and the segments from number 1.

        There is one segment for each level if the levels are known, and otherwise one for each class. The
        labels are sampled at each frame's own pixels, so axis order, tilt and file order have no effect.
        """
        palette = STRUCTURES[structure].create_palette()
        numbers = np.zeros((len(self.frames), *self._frame_shape), np.uint8)
        box = compute_bounding_box(segmentation.mask)
        if box is None:
            return numbers, [Segment(structure, palette[1].tolist())]
        crop = segmentation.mask[box].astype(np.uint8, copy=False)
        if segmentation.levels is not None:
            levels = segmentation.levels[box]
            crop = np.where(levels > 0, levels, (crop > 0) * np.uint8(UNNAMED_LEVEL))
        present = np.unique(crop[crop != 0]).tolist()
        if segmentation.levels is None:
            names = {value: structure if present == [1] else f"{structure} {value}" for value in present}
            segments = {value: Segment(name, palette[value].tolist()) for value, name in names.items()}
        else:
            named = {value: name for value, name in LEVEL_NAMES.items() if value in present}
            segments = {value: Segment(name, palette[value].tolist(), name) for value, name in named.items()}
            if len(named) < len(present):
                segments[UNNAMED_LEVEL] = Segment(structure, list(UNNAMED_COLOR))
        lookup = np.full(256, len(segments), np.uint8)
        lookup[[0, *segments]] = range(len(segments) + 1)
        crop = lookup[crop]
        crop_corners = np.array(list(product(*((-0.5, side - 0.5) for side in crop.shape))))
        for frame, matrix in zip(numbers, self._to_mask, strict=True):
            # Only the pixels inside the projection of the crop onto the frame are sampled.
            linear, origin = matrix[:3, :3], matrix[:3, 3] - [side.start for side in box]
            pixels = (crop_corners - origin) @ np.linalg.pinv(linear[:, :2]).T
            low, high = np.clip([pixels.min(axis=0), pixels.max(axis=0) + 1], 0, frame.shape).astype(int)
            output, offset = frame[low[0] : high[0], low[1] : high[1], None], origin + linear[:, :2] @ low
            if output.size:
                ndimage.affine_transform(crop, linear, offset, output=output, order=0, mode="grid-constant")
        return numbers, list(segments.values())

    def _matches_grid(self, voxel_count: int) -> bool:
        """Return whether the pixels of the frames coincide with the voxels of the mask."""
        corners = list(product(*((0, side - 1) for side in self._frame_shape), [0]))
        indices = np.array([apply_affine(matrix, corners) for matrix in self._to_mask])
        has_same_count = len(self.frames) * np.prod(self._frame_shape) == voxel_count
        return bool(has_same_count and np.abs(indices - indices.round()).max() < GRID_TOLERANCE_VOXELS)


@contextmanager
def redact_dicom_errors(path: Path, setting: str) -> Iterator[None]:
    """Suppress the libraries' messages, which quote header values, and convert errors to `BundleError`."""
    with suppress_dicom_messages():
        try:
            yield
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise BundleError(
                f"{path}: cannot be written: the source files' headers are unreadable, incomplete or "
                f"not of one stack of slices ({type(error).__name__}); run without {setting}"
            ) from None


def _read_source(file: Path) -> pydicom.Dataset:
    """Read only the listed keywords, so that no other attribute can reach the derived object."""
    keywords = [*REQUIRED_KEYWORDS, *OPTIONAL_KEYWORDS, *SHARED_UID_KEYWORDS, *IMAGE_KEYWORDS]
    source = read_dataset(file, stop_before_pixels=True, specific_tags=keywords)
    source.decode()
    source.SpecificCharacterSet = UTF_8
    for keyword in REQUIRED_KEYWORDS:
        source.setdefault(keyword, None)
    for keyword in ("PatientName", "ReferringPhysicianName"):  # `PersonName` caches its encoded bytes
        setattr(source, keyword, str(source.get(keyword) or ""))
    for keyword in ("SOPClassUID", "SOPInstanceUID"):
        if not source.get(keyword):
            setattr(source, keyword, source.file_meta.get(f"MediaStorage{keyword}"))
    # Anonymizers leave invalid placeholders, such as a birth date of 00000000.
    for keyword, parse in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
        try:
            parse(source.get(keyword))
        except ValueError:
            setattr(source, keyword, None)
    if source.PatientSex not in ("M", "F", "O"):
        source.PatientSex = None
    return source


def _repair_uids(datasets: list[pydicom.Dataset]) -> list[str]:
    """Generate the missing UIDs, unify those that a series must share, and return their keywords."""
    repaired = []
    for keyword in SHARED_UID_KEYWORDS:
        uid = datasets[0].get(keyword) or generate_uid()
        for dataset in datasets:
            if dataset.get(keyword) != uid:
                setattr(dataset, keyword, uid)
                repaired.append(keyword)
    for dataset in datasets:
        if not dataset.get("SOPInstanceUID"):
            dataset.SOPInstanceUID = generate_uid()
            repaired.append("SOPInstanceUID")
    return list(dict.fromkeys(repaired))


def _compute_frame_affine(frame: Frame) -> np.ndarray:
    """Return the 4x4 map from (row, column, 0) to RAS+ millimetres."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([*frame.axes[::-1], np.zeros(3), frame.position])
    return LPS_TO_RAS @ affine

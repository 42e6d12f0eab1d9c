"""Quality control of a scan's header: the spine's orientation and size in the voxels must agree with it."""

import itertools

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from custom_components.measurements.analysis import Finding
from custom_components.measurements.column_profile import (
    measure_arch_slope,
    measure_period_range,
    straighten_column,
)
from custom_components.measurements.spinal_canal import Canal, find_canal_candidates
from custom_components.utils.scan import Scan

AXIS_NAMES = ("left-right", "anterior-posterior", "superior-inferior")
#: The factor by which another geometry must outscore the header's.
FAILED_SCORE_RATIO, REVIEW_SCORE_RATIO = 1.6, 1.4
#: Spacings that a header with 1 mm voxels may have replaced: thick sagittal or coronal slices.
REPLACED_SPACINGS = ((2, 1, 1), (3, 1, 1), (1, 2, 1), (1, 3, 1))
#: The sizes of the square slices that scanners reconstruct. Resampling to 1 mm gives the field of view in mm.
SCANNER_MATRIX_SIZES = (512, 768, 1024)
#: A vertebra's width relative to an average adult's: the adult range for each template, and the maximum.
ADULT_WIDTHS, MAX_WIDTH = np.array([(0.74, 1.3), (0.74, 1.3), (0.8, 1.45)]), 1.72
AVERAGE_PIXEL_MM = 2.85
#: The distance between vertebrae, in template pixels.
ADULT_PERIODS, ADULT_CERVICAL_PERIODS, POSSIBLE_PERIODS = (6.8, 14), (5, 14), (3.5, 20)
#: The range at any age. It applies to a spacing of 1 mm, which may be a placeholder whatever the origin.
UNIT_SPACING_PERIODS = (4.5, 16)


def check_header(scan: Scan) -> list[Finding]:
    """Compare the spine's orientation and size with the header. A scan without a visible spine passes."""
    return inspect_spine(scan)[0]


def orient_to_ras(scan: Scan) -> Scan:
    """Return a view of `scan` whose array axes are the nearest to right, anterior and superior."""
    orientation = io_orientation(scan.affine)
    affine = scan.affine @ inv_ornt_aff(orientation, scan.voxels.shape)
    return Scan(apply_orientation(scan.voxels, orientation), affine)


def inspect_spine(scan: Scan) -> tuple[list[Finding], Canal | None]:
    """Return the findings of `check_header`, and the canal if it lies as the header states.

    The canal's points index the array of `orient_to_ras(scan)`.
    """
    placeholder = _has_unit_spacing(scan) and not scan.affine[:3, 3].round(4).any()
    ras = orient_to_ras(scan)
    candidates = find_canal_candidates(ras.voxels, ras.spacing)
    if placeholder:  # thinner slabs, in case the slices are thick
        candidates += find_canal_candidates(ras.voxels, np.array([1.0, 1.0, 3.0]))
    canal = max((item for item in candidates if item.rotation == 0), key=_get_score, default=None)
    best = max(candidates, key=_get_score, default=None)
    header_score = canal.score if canal else 0.0

    if canal and best and canal.is_reliable() and best.score < REVIEW_SCORE_RATIO * canal.score:
        findings = _check_column(ras, canal, placeholder)
    else:
        canal = None
        match = (best, 2) if best and best.is_reliable() else _search_geometries(ras, placeholder)
        findings = _describe_mismatch(ras, *match, header_score, placeholder) if match else []
    if placeholder and (findings or header_score > 0.2 or scan.voxels.size > 100**3):
        findings.append(_describe_placeholder(scan))
    return findings, canal


def _has_unit_spacing(scan: Scan) -> bool:
    return bool(np.allclose(scan.spacing, 1, atol=1e-4))


def _describe_placeholder(scan: Scan) -> Finding:
    """Report 1 mm voxels at origin 0; as a failure if the array has evidently not been resampled."""
    values = "the header's spacing of 1 x 1 x 1 mm and origin of 0"
    for size in SCANNER_MATRIX_SIZES:
        if scan.voxels.shape.count(size) >= 2:
            message = f"{values} are placeholders on a scanner's {size} x {size} matrix; write the real ones"
            return Finding("placeholder_geometry", "failed", message)
    return Finding("placeholder_geometry", "review", f"{values} may be placeholders; write the real ones")


def _get_score(canal: Canal) -> float:
    return canal.score


def _format_spacing(scan: Scan) -> str:
    return "the header's spacing of " + " x ".join(f"{step:.3g}" for step in scan.spacing) + " mm"


def _search_geometries(ras: Scan, placeholder: bool) -> tuple[Canal, int] | None:
    """Search each array axis with each order of the spacing; return the first reliable canal and its axis."""
    spacings = dict.fromkeys(itertools.permutations(ras.spacing.round(1).clip(0.1)))
    geometries = list(itertools.product(spacings, (2, 1, 0)))[1:]  # the first is the header's
    if placeholder:
        geometries += [(spacing, 2) for spacing in REPLACED_SPACINGS]
    for spacing, axis in geometries:
        order = [other for other in range(3) if other != axis] + [axis]
        candidates = find_canal_candidates(ras.voxels.transpose(order), np.array(spacing, float)[order])
        best = max(candidates, key=_get_score, default=None)
        if best and best.is_reliable(searched=True):
            return best, axis
    return None


def _describe_mismatch(
    ras: Scan, canal: Canal, axis: int, header_score: float, placeholder: bool
) -> list[Finding]:
    """Report a canal that runs along array axis `axis`, if it outscores the header's geometry."""
    code, failed_ratio, review_ratio = "orientation_mismatch", FAILED_SCORE_RATIO, REVIEW_SCORE_RATIO
    if axis != 2:
        cause = f"the spine runs along the header's {AXIS_NAMES[axis]} axis"
        failed_ratio, review_ratio = 2.8, 1.8  # in a narrow crop, a foramen may resemble the canal
    elif canal.rotation == 2:
        cause = f"the {AXIS_NAMES[1]} axis is reversed: the vertebral bodies are posterior to the canal"
    elif canal.rotation:
        cause = f"the scan is rotated about the {AXIS_NAMES[2]} axis: the bodies are lateral to the canal"
    else:
        code, cause = "spacing_mismatch", f"the vertebrae are distorted at {_format_spacing(ras)}"
        failed_ratio, review_ratio = (1.5, 1.3) if placeholder else (2.5, 2.0)
    if canal.score < review_ratio * header_score:
        return []
    message = f"{cause} (template score {canal.score:.2f}; {header_score:.2f} for the header's geometry)"
    return [Finding(code, "failed" if canal.score >= failed_ratio * header_score else "review", message)]


def _check_column(ras: Scan, canal: Canal, placeholder: bool) -> list[Finding]:
    """Check the size and the cranial direction of a column whose cross-section agrees with the header."""
    column, step = straighten_column(ras, canal)
    width, period = canal.pixel_mm / AVERAGE_PIXEL_MM, measure_period_range(column, step)
    # Any size from an infant's is accepted, unless the header has the values of a placeholder.
    widths, periods = (0.0, MAX_WIDTH), UNIT_SPACING_PERIODS if _has_unit_spacing(ras) else POSSIBLE_PERIODS
    if placeholder:
        widths = tuple(canal.region_weights @ ADULT_WIDTHS)
        periods = ADULT_CERVICAL_PERIODS if canal.region_weights[0] > 1 / 3 else ADULT_PERIODS
    if not widths[0] <= width <= widths[1] or (period and (period[1] < periods[0] or period[0] > periods[1])):
        message = f"at {_format_spacing(ras)}, the vertebrae are {width:.1f} times as wide as an adult's"
        message += f" and {period[0] * canal.pixel_mm:.0f} mm apart" if period else ""
        return [Finding("spacing_mismatch", "failed", message)]

    margins = np.minimum(canal.points, ras.voxels.shape - canal.points) * ras.spacing / canal.pixel_mm
    if np.median(margins[:, :2], axis=0).min() < 6:  # the field of view cuts the arches or the bodies
        return []
    # The slope of a short column is less certain.
    slope, uncertainty = measure_arch_slope(column, step), 4 / (column.shape[2] * step)
    if slope < 0.08 + uncertainty:
        return []
    message = (
        f"the {AXIS_NAMES[2]} axis is reversed: the vertebral arches slope cranially (index {slope:.2f})"
    )
    return [Finding("orientation_mismatch", "failed" if slope >= 0.15 + uncertainty else "review", message)]

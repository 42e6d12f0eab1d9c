"""Quality control of a vertebra segmentation against the anatomy of the column."""

import itertools

import numpy as np

from custom_components.measurements.analysis import Analysis, Finding, Segmentation
from custom_components.measurements.header_check import inspect_spine, orient_to_ras
from custom_components.measurements.spinal_canal import Canal
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.levels import LEVEL_NAMES
from custom_components.utils.scan import Scan

MIN_LEVEL_CONFIDENCE = 0.9
MIN_NAMED_FRACTION = 0.9
#: The least fraction of the detected canal that has labelled bone beside it.
MIN_COVERAGE = 0.6
MAX_GAP_MM = 15.0
#: Without a detected canal, a mask smaller than any adult vertebra is probably another bone.
MIN_UNCONFIRMED_ML = 5.0
#: The greatest factor between adjacent vertebrae: in volume, and in the distances between their bodies.
MAX_VOLUME_RATIO, MAX_DISTANCE_RATIO = 1.9, 1.5
MAX_VOLUME_ML = 150.0
#: Levels that a normal column may lack.
OPTIONAL_LEVELS = {"T12", "T13"}


def check_column(segmentation: Segmentation, column: Analysis | None) -> list[Finding]:
    """Check the header, the mask and the levels. `column` is the result of `measure_levels`, if any."""
    findings, canal = inspect_spine(segmentation.scan)
    if any(finding.severity == "failed" for finding in findings):
        return findings  # the remaining checks assume a correct header
    findings += _check_mask(orient_to_ras(Scan(segmentation.mask, segmentation.scan.affine)), canal)
    mask_ml = np.count_nonzero(segmentation.mask) * segmentation.scan.voxel_ml
    if column is None or not mask_ml:
        return findings
    named_fraction = sum(row["volume_ml"] for row in column.measurements["vertebrae"]) / mask_ml
    if named_fraction < MIN_NAMED_FRACTION:
        message = f"only {named_fraction:.0%} of the mask is assigned to a vertebral level"
        findings.append(Finding("unnamed_bone", "review", message))
    if not column.measurements["vertebrae"]:
        return findings
    return findings + check_confidence(segmentation.level_confidence) + _check_levels(column)


def check_confidence(confidence: float | None) -> list[Finding]:
    """Report a `level_confidence` under `MIN_LEVEL_CONFIDENCE`."""
    if confidence is None or confidence >= MIN_LEVEL_CONFIDENCE:
        return []
    message = f"level_confidence is {confidence:.3f}, under {MIN_LEVEL_CONFIDENCE}"
    message += "; verify the numbering, and correct it with the setting known_level"
    return [Finding("uncertain_numbering", "review", message)]


def _check_mask(mask: Scan, canal: Canal | None) -> list[Finding]:
    box = compute_bounding_box(mask.voxels)
    if box is None and canal:
        return [Finding("no_vertebrae", "failed", "the mask is empty, but the scan shows a spine")]
    volume_ml = np.count_nonzero(mask.voxels[box]) * mask.voxel_ml if box else 0.0
    if box is None or (canal is None and volume_ml < MIN_UNCONFIRMED_ML):
        message = f"the mask has {volume_ml:.1f} ml, and no spine was detected in the scan"
        return [Finding("no_vertebrae", "review", message)]

    findings = []
    occupied = np.flatnonzero(mask.voxels[box].max(axis=(0, 1)))
    gap_mm = (np.diff(occupied).max(initial=1) - 1) * mask.spacing[2]
    if gap_mm > MAX_GAP_MM:
        findings.append(
            Finding("column_gap", "review", f"the mask has a gap of {gap_mm:.0f} mm along the column")
        )
    if canal:
        radii = 6 * canal.pixel_mm / mask.spacing
        covered = [
            mask.voxels[
                tuple(map(slice, (point - radii).clip(0).astype(int), (point + radii).astype(int) + 1))
            ].any()
            for point in canal.points
        ]
        coverage = np.average(covered, weights=canal.scores)
        if coverage < MIN_COVERAGE:
            message = f"the mask covers {coverage:.0%} of the spine that the scan shows"
            findings.append(Finding("incomplete_column", "review", message))
    return findings


def _check_levels(column: Analysis) -> list[Finding]:
    rows = column.measurements["vertebrae"]
    present, names = [row["level"] for row in rows], list(LEVEL_NAMES.values())
    spanned = names[names.index(present[0]) : names.index(present[-1])]
    missing = [level for level in spanned if level not in present and level not in OPTIONAL_LEVELS]

    # Cut vertebrae have no reliable volume or center, and C1 and C2 differ from the others.
    volumes = {row["level"]: row["volume_ml"] for row in rows if row["complete"] and row["label"] > 2}
    centers = {item.name: item.points_ras_mm[0] for item in column.annotations if item.kind == "level"}
    pairs = [(upper, lower) for upper, lower in itertools.pairwise(present) if {upper, lower} <= set(volumes)]
    distances = {pair: float(np.linalg.norm(centers[pair[0]] - centers[pair[1]])) for pair in pairs}
    oversized = [f"{level} ({volume:.0f} ml)" for level, volume in volumes.items() if volume > MAX_VOLUME_ML]
    unequal = [
        f"{upper} and {lower} ({volumes[upper]:.1f} and {volumes[lower]:.1f} ml)"
        for upper, lower in pairs
        if _exceeds_ratio(volumes[upper], volumes[lower], MAX_VOLUME_RATIO)
    ]
    irregular = [
        f"{above[1]} ({distances[above]:.0f} mm above, {distances[below]:.0f} mm below)"
        for above, below in itertools.pairwise(pairs)
        if above[1] == below[0] and _exceeds_ratio(distances[above], distances[below], MAX_DISTANCE_RATIO)
    ]
    inverted = [f"{upper} and {lower}" for upper, lower in pairs if centers[upper][2] <= centers[lower][2]]
    checks = (
        ("missing_level", "the column lacks", missing),
        ("implausible_vertebra_size", "implausible volume of", oversized + unequal),
        ("irregular_vertebra_spacing", "unequal distances to the vertebrae adjacent to", irregular),
        ("level_order", "reversed order of", inverted),
    )
    return [Finding(code, "review", f"{cause} {', '.join(items)}") for code, cause, items in checks if items]


def _exceeds_ratio(first: float, second: float, ratio: float) -> bool:
    return max(first, second) > ratio * min(first, second)

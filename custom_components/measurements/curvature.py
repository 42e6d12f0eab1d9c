"""The Cobb angle, thoracic kyphosis and lumbar lordosis, from the endplates of the vertebral bodies."""

import itertools
from typing import Any

import numpy as np

from custom_components.measurements.analysis import Annotation
from custom_components.measurements.vertebral_body import Endplate, VertebralBody, normalize_vector

MIN_COBB_BODIES = 3
#: Within one curve, the coronal tilt changes monotonically, apart from this much noise.
MAX_REVERSAL_DEGREES = 5.0


def measure_curvature(bodies: dict[str, VertebralBody]) -> tuple[dict[str, Any], list[Annotation]]:
    """Measure the angles of a column, in degrees; None where the required bodies are absent.

    Args:
        bodies: the measurable bodies by level name, from cranial to caudal.

    Returns:
        The measurements, and an "endplate" annotation for each endplate that defines an angle.
    """
    measurements: dict[str, Any] = dict.fromkeys(
        (
            "cobb_angle_deg",
            "cobb_upper_level",
            "cobb_lower_level",
            "thoracic_kyphosis_deg",
            "lumbar_lordosis_deg",
        )
    )
    annotations: list[Annotation] = []
    bodies = {level: body for level, body in bodies.items() if not level.startswith("C")}
    if not bodies:
        return measurements, annotations
    # The planes are the patient's, so that the position on the table does not change an angle.
    right = normalize_vector(np.median([body.axes[0] for body in bodies.values()], axis=0))
    coronal_normals = _estimate_coronal_normals(bodies, right) if len(bodies) >= MIN_COBB_BODIES else {}

    def annotate_endplates(name: str, upper: str, lower: str, axis: int) -> None:
        for level, endplate in ((upper, bodies[upper].superior), (lower, bodies[lower].inferior)):
            plane = endplate if axis else endplate._replace(normal=coronal_normals[level])
            points = _compute_endplate_line(plane, right, axis, 1.5 * bodies[level].radii[axis])
            annotations.append(Annotation("endplate", f"{level} {name}", points))

    if coronal_normals:
        tilts = np.degrees(np.arcsin([normal @ right for normal in coronal_normals.values()]))
        ends = _find_largest_curve(tilts)
        upper, lower = (list(bodies)[index] for index in ends)
        angle = round(float(np.ptp(tilts[list(ends)])), 1)
        measurements.update(cobb_angle_deg=angle, cobb_upper_level=upper, cobb_lower_level=lower)
        annotate_endplates("Cobb", upper, lower, axis=0)

    for key, name, upper, lower, sign in (
        ("thoracic_kyphosis_deg", "kyphosis", "T4", "T12", 1),
        ("lumbar_lordosis_deg", "lordosis", "L1", "L5", -1),
    ):
        if upper in bodies and lower in bodies:
            first, last = np.cross([bodies[upper].superior.normal, bodies[lower].inferior.normal], right)
            angle = float(np.degrees(np.arctan2(np.cross(first, last) @ right, first @ last)))
            measurements[key] = round(sign * angle, 1)
            annotate_endplates(name, upper, lower, axis=1)
    return measurements, annotations


def _estimate_coronal_normals(bodies: dict[str, VertebralBody], right: np.ndarray) -> dict[str, np.ndarray]:
    """Return each body's cranial axis, with the median coronal tilt of its two endplates and of the column.

    The Cobb angle is a maximum, which one misfitted endplate would inflate: a step of one thick slice across
    an endplate tilts it by 10 degrees or more.
    """
    tangents = -np.gradient([body.center for body in bodies.values()], axis=0)
    normals = {}
    for (level, body), tangent in zip(bodies.items(), tangents, strict=True):
        sine = np.median(
            [body.superior.normal @ right, body.inferior.normal @ right, normalize_vector(tangent) @ right]
        )
        sagittal = normalize_vector(body.axes[2] - (body.axes[2] @ right) * right)
        normals[level] = sine * right + np.sqrt(1 - sine**2) * sagittal
    return normals


def _find_largest_curve(tilts: np.ndarray) -> tuple[int, int]:
    """Return the indices of the end vertebrae: the greatest change in `tilts` without an opposite curve."""

    def compute_angle(ends: tuple[int, int]) -> float:
        rising = tilts[ends[0] : ends[1] + 1] * np.sign(tilts[ends[1]] - tilts[ends[0]])
        reversal = (np.maximum.accumulate(rising) - rising).max()
        return float(rising[-1] - rising[0]) if reversal <= MAX_REVERSAL_DEGREES else 0.0

    return max(itertools.combinations(range(len(tilts)), 2), key=compute_angle)


def _compute_endplate_line(endplate: Endplate, right: np.ndarray, axis: int, radius: float) -> np.ndarray:
    """Return the ends of a line in the endplate: left to right for `axis` 0, posterior to anterior for 1."""
    anterior = normalize_vector(np.cross(endplate.normal, right))
    direction = anterior if axis else np.cross(anterior, endplate.normal)
    return endplate.center + np.outer([-radius, radius], direction)

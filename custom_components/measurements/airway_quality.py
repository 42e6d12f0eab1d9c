"""Quality control of an airway tree against the anatomy of a chest."""

import numpy as np

from custom_components.measurements.analysis import Finding
from custom_components.measurements.bronchial_names import LOBAR_BRONCHI, Anatomy
from custom_components.measurements.centerlines import Branch
from custom_components.measurements.lungs import Lungs

#: An adult's tree has about 0.01 of the lungs' volume, and the trachea alone about 0.005.
MIN_AIRWAY_TO_LUNG_RATIO = 0.001
#: The second limit applies to truncated lungs, in which the largest branch may be a main bronchus.
MAX_TRACHEA_ANGLE_DEGREES, MAX_BRONCHUS_ANGLE_DEGREES = 60, 75
#: The trachea ends at most this many of its diameters below the lung apex; normally at that level.
MAX_TRACHEA_DEFICIT_DIAMETERS = 1.25
#: A detached component is reported if it has this fraction of the tree's length or volume, or half of a lobe.
MIN_DETACHED_FRACTION = 0.05


def check_tree(
    branches: list[Branch], root: int, anatomy: Anatomy, lungs: Lungs | None, volume_ml: float
) -> list[Finding]:
    """Return the findings for a mask of `volume_ml`, in whose `branches` the trachea starts at index `root`.

    A complete tree is expected only if the scan includes the hila.
    """
    is_chest = lungs is not None and lungs.includes_hila
    if lungs and is_chest and (not branches or volume_ml < MIN_AIRWAY_TO_LUNG_RATIO * lungs.volume_ml):
        message = (
            f"the airway mask has {volume_ml:.1f} ml, but the scan shows {lungs.volume_ml:.0f} ml of lung"
        )
        return [Finding("airway_tree_missing", "failed", message)]
    if not branches:
        return []
    # Without lungs, the branches are recesses of the pharynx.
    angle = _measure_trachea_angle(branches) if lungs else None
    has_complete_lungs = lungs is not None and not lungs.is_truncated
    max_angle = MAX_TRACHEA_ANGLE_DEGREES if has_complete_lungs else MAX_BRONCHUS_ANGLE_DEGREES
    if angle is not None and angle > max_angle:
        message = f"the trachea points {angle:.0f} degrees from superior; check the header's orientation"
        return [Finding("trachea_misoriented", "failed" if has_complete_lungs else "review", message)]

    findings = _check_components(branches, root, anatomy) if is_chest or anatomy.lobes else []
    if lungs and is_chest and anatomy.lobes:
        deficit_mm = lungs.top_mm - branches[root].points[:, 2].max()
        if deficit_mm > MAX_TRACHEA_DEFICIT_DIAMETERS * branches[root].diameter_mm:
            message = f"the trachea ends {deficit_mm:.0f} mm below the top of the lungs: obstructed or missed"
            findings.append(Finding("trachea_incomplete", "review", message))
    missing_lobes = [lobe for lobe in LOBAR_BRONCHI if lobe not in anatomy.lobes.values()]
    if anatomy.is_mirrored:
        message = "the right main bronchus is longer than the left: mirrored header or situs inversus"
        findings.append(Finding("airway_tree_mirrored", "review", f"{message}; lobes are not named"))
    elif is_chest and not anatomy.lobes:
        message = "no trachea with a bronchial tree in each lung was found; lobes are not named"
        findings.append(Finding("airway_tree_unnamed", "review", message))
    elif is_chest and missing_lobes:
        message = f"no bronchus was found for {', '.join(missing_lobes)}: obstructed, resected or missed"
        findings.append(Finding("lobe_missing", "review", message))
    return findings


def _measure_trachea_angle(branches: list[Branch]) -> float | None:
    """Return the angle between superior and the trachea's direction away from the bronchi, in degrees.

    The trachea is the branch that is clearly the largest. Names cannot identify it: they assume that the
    orientation is right. Return None if there is no such branch, or no bronchial tree.
    """
    trachea, *others = sorted(branches, key=lambda branch: -branch.volume_ml)
    if len(others) < 6 or trachea.volume_ml < 1.5 * others[0].volume_ml:
        return None
    if others[0].root != trachea.root:  # the two bronchial trees of a scan that lies below the carina
        return None
    lengths = [branch.length_mm for branch in others]
    centroid = np.average([branch.points.mean(axis=0) for branch in others], axis=0, weights=lengths)
    near, far = sorted(trachea.points[[0, -1]], key=lambda point: np.linalg.norm(point - centroid))
    if np.linalg.norm(far - near) < 3 * trachea.diameter_mm:
        return None
    return float(np.degrees(np.arccos((far - near)[2] / np.linalg.norm(far - near))))


def _check_components(branches: list[Branch], root: int, anatomy: Anatomy) -> list[Finding]:
    """Report the components, other than the trachea's, that are large enough to be central airways."""
    roots = np.array([branch.root for branch in branches])
    lengths, volumes = np.array([(branch.length_mm, branch.volume_ml) for branch in branches]).T
    branch_lobes = np.array([anatomy.lobes.get(index, "") for index in range(len(branches))])
    criteria = [(lengths, MIN_DETACHED_FRACTION), (volumes, MIN_DETACHED_FRACTION)]
    criteria += [(lengths * (branch_lobes == lobe), 0.5) for lobe in LOBAR_BRONCHI]
    is_large = np.any([np.bincount(roots, sizes) > fraction * sizes.sum() for sizes, fraction in criteria], 0)
    is_large[root] = False
    detached = np.flatnonzero(is_large[roots]).tolist()
    if not detached:
        return []
    lobes = [lobe for lobe in LOBAR_BRONCHI if lobe in branch_lobes[detached]]
    location = f" in {', '.join(lobes)}" if lobes else ""
    message = (
        f"part of the tree{location} is not connected to the rest, as beyond a stenosis; "
        f"generation is null for {len(detached)} of {len(roots)} branches"
    )
    return [Finding("airway_tree_detached", "review", message)]

"""Detection of the spinal canal in a CT volume, by the shape of a vertebra's cross-section.

Slices are averaged into slabs. At each scale, a sparse filter scores every position as a canal's center, and
dynamic programming links the slabs. The mean cross-section along that path is correlated with templates.
Lengths without a unit are in template pixels; one is about 2.5 mm in an adult.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
from scipy import ndimage

SLAB_MM = 20.0
MAX_SLABS = 12
SLICES_PER_SLAB = 6
MAX_PIXEL_MM = 6.0
TEMPLATE_SCALES = (0.88, 1.0, 1.14)
SCALE_STEP = 1.25
SECTION_RADIUS = 16
#: Offsets (right, anterior) from the canal's center, mirrored left to right. Each group must contain bone.
BONE_PROBES = (((0, 6),), ((0, 8),), ((3, 6),), ((4, 0), (5, -2), (7, 1)), ((2, -4), (3, -3), (4, -4)))
#: The paraspinal muscles.
MUSCLE_PROBE = (5, -10)
FULL_CONTRAST_HU = 50
#: The contrast of the spinous process with the muscles, for half of the score and for the full score.
SPINOUS_CONTRASTS_HU = (30, 70)
#: A longer volume extends beyond the spine, and its slabs are farther apart.
SCORED_LENGTH = 150
#: Cervical, thoracic and lumbar cross-sections, as ellipses drawn in order and mirrored left to right:
#: (right, anterior, right radius, anterior radius, relative attenuation). The last is the canal.
TEMPLATES = (
    (
        (0, -8, 1.3, 6, 0.5),
        (0, -1.5, 5.5, 4, 0.9),
        (7, 0.5, 4, 3.3, 0.9),
        (0, 4, 7, 5.5, 1),
        (0, 0, 4, 2.6, 0),
    ),
    (
        (11, -5, 8, 2, 0.3),
        (0, -8, 1.2, 5.5, 0.8),
        (0, 4, 5.5, 9, 0.7),
        (0, -2, 5.5, 3.5, 1),
        (0, 0, 2.6, 2.7, 0),
    ),
    ((0, -9, 1.3, 5.5, 0.7), (0, 7.5, 8, 8, 0.6), (0, -1, 7, 5, 0.8), (4, -3, 3, 2.5, 1), (0, 0, 3.4, 3, 0)),
)


@dataclass(frozen=True, eq=False)
class Canal:
    """A candidate for the spinal canal, which runs along the last axis of a volume.

    Attributes:
        rotation: the number of `numpy.rot90` rotations that put the vertebral bodies at the end of axis 1.
        pixel_mm: the length of a template pixel.
        region_weights: the fraction of the score that each of `TEMPLATES` contributes.
        points: (n, 3) voxel indices of the canal's center, one for each slab.
        scores: each slab's squared correlation with the best template, weighted by its contrast.
        score: the mean of `scores` over the best `SCORED_LENGTH` of the path, in [0, 1].
    """

    rotation: int
    pixel_mm: float
    region_weights: np.ndarray
    points: np.ndarray
    scores: np.ndarray
    score: float

    def is_reliable(self, searched: bool = False) -> bool:
        """Whether `score` exceeds what other anatomy attains by chance.

        That is more with fewer slabs, and if the candidate is the best of many `searched` geometries.
        """
        base, per_slab = (0.175, 0.85) if searched else (0.195, 0.6)
        return self.score >= base + per_slab / len(self.scores)


def find_canal_candidates(voxels: np.ndarray, spacing: np.ndarray) -> list[Canal]:
    """Return the best path along the last axis of `voxels` (HU) for each scale and rotation."""
    extent = np.multiply(voxels.shape[:2], spacing[:2])
    pixel_mm = max(float(np.clip(extent.max() / 200, 0.9, 2.2)), extent.max() / 320)
    strides = np.maximum(pixel_mm / spacing[:2] + 0.3, 1).astype(int)
    slabs, slab_centers = _average_slabs(voxels[:: strides[0], :: strides[1]], spacing[2])
    candidates: list[Canal] = []
    while pixel_mm < min(MAX_PIXEL_MM, extent.min() / 14):
        steps = pixel_mm / (strides * spacing[:2])
        image = np.pad(_resample_slabs(slabs, steps), ((0, 0), *[(SECTION_RADIUS, SECTION_RADIUS)] * 2))
        contrast = _compute_contrast(image)
        length_ratio = max(voxels.shape[2] * spacing[2] / pixel_mm / SCORED_LENGTH, 1)
        path = _trace_path(contrast, (1, 2, 4) if length_ratio == 1 else (1, 2, 4, 4))
        points = np.column_stack([((path + 0.5) * steps - 0.5) * strides, slab_centers])
        size = 2 * SECTION_RADIUS + 1
        sections = np.array(
            [slab[x : x + size, y : y + size] for slab, (x, y) in zip(image, path, strict=True)]
        )
        weights = np.minimum(contrast[np.arange(len(path)), path[:, 0], path[:, 1]] / FULL_CONTRAST_HU, 1)
        scored_count = math.ceil(len(path) / min(length_ratio, 1.5))
        candidates += _score_rotations(sections, weights, scored_count, pixel_mm, points)
        pixel_mm *= SCALE_STEP
    return candidates


def _score_rotations(
    sections: np.ndarray, weights: np.ndarray, scored_count: int, pixel_mm: float, points: np.ndarray
) -> Iterator[Canal]:
    """Score a path's `sections` in each rotation, over the best `scored_count` consecutive slabs."""
    templates, template_scales = _build_templates()
    sections, center = sections.clip(0, 300).astype(np.float32), SECTION_RADIUS
    normalized = _normalize_sections(sections)
    # An osteoporotic body also has a dense rim, but it is denser than the canal and has no spinous process.
    weights = weights * np.interp(sections[:, center, center], (60, 120), (1, 0))
    for rotation in range(4):
        correlations = np.rot90(normalized, rotation, (1, 2)).reshape(len(sections), -1) @ templates.T
        best, scores = correlations.argmax(axis=1), correlations.max(axis=1) ** 2 * weights + 1e-6
        posterior = np.rot90(sections, rotation, (1, 2))[:, center - 5 : center + 6, center - 8 : center - 6]
        profile = np.average(posterior.mean(axis=2), axis=0, weights=scores)
        scores *= np.interp(profile[3:-3].max() - profile[[0, -1]].mean(), SPINOUS_CONTRASTS_HU, (0.5, 1))
        regions = best * len(TEMPLATES) // len(templates)
        yield Canal(
            rotation,
            pixel_mm / float(np.average(template_scales[best], weights=scores)),
            region_weights=np.bincount(regions, scores, len(TEMPLATES)) / scores.sum(),
            points=points,
            scores=scores,
            score=float(np.convolve(scores, np.ones(scored_count) / scored_count, "valid").max()),
        )


def _average_slabs(voxels: np.ndarray, slice_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each slab, stacked along axis 0, and the slice index of its center."""
    count = voxels.shape[2]
    thickness = min(SLAB_MM / slice_mm, max(count / MAX_SLABS, 12), count)
    centers = np.linspace(
        thickness / 2, count - thickness / 2, int(np.clip(1.5 * count / thickness, 1, MAX_SLABS))
    )
    offsets = thickness * ((np.arange(SLICES_PER_SLAB) + 0.5) / SLICES_PER_SLAB - 0.5)
    sample = np.moveaxis(voxels, 2, 0)[(centers[:, None] + offsets).astype(int)]
    return sample.clip(-200, 500).mean(axis=1, dtype=np.float32), centers - 0.5


def _resample_slabs(slabs: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Resample axes 1 and 2 with a triangular kernel; `steps` is the new pixel size in old pixels."""
    weights = []
    for size, step in zip(slabs.shape[1:], steps, strict=True):
        distances = np.abs(np.arange(step / 2, size, step)[:, None] - 0.5 - np.arange(size))
        kernel = np.maximum(1 - distances / max(step, 1), 0).astype(np.float32)
        weights.append(kernel / kernel.sum(axis=1, keepdims=True))
    return (weights[0] @ slabs @ weights[1].T).astype(np.int16)


def _compute_contrast(padded: np.ndarray) -> np.ndarray:
    """Return the least bone probe minus the greatest soft-tissue probe, in the best of four directions."""
    _, width, depth = np.array(padded.shape) - 2 * SECTION_RADIUS

    def read_probe(offset: complex) -> np.ndarray:
        x, y = SECTION_RADIUS + round(offset.real), SECTION_RADIUS + round(offset.imag)
        return padded[:, x : x + width, y : y + depth]

    center = reduce(
        np.maximum, map(read_probe, (1, 1j, -1, -1j)), np.maximum(20 - read_probe(0), 30)
    )  # not air
    contrast = np.zeros_like(center)
    for rotation in (1, 1j, -1, -1j):
        groups = {
            tuple(complex(side * x, y) * rotation for x, y in group)
            for group in BONE_PROBES
            for side in (1, -1)
        }
        bone = reduce(np.minimum, (reduce(np.maximum, map(read_probe, group)) for group in groups))
        muscles = [
            read_probe(complex(side * MUSCLE_PROBE[0], MUSCLE_PROBE[1]) * rotation) for side in (1, -1)
        ]
        np.maximum(contrast, bone - reduce(np.maximum, muscles, center), out=contrast)
    return contrast


def _trace_path(contrast: np.ndarray, dilations: tuple[int, ...]) -> np.ndarray:
    """Return the (n, 2) path of greatest total contrast; a step is at most the sum of `dilations`."""
    totals = [np.sqrt(contrast[0], dtype=np.float32)]
    for slab in contrast[1:]:
        reachable = totals[-1].copy()
        for view, shift in itertools.product((reachable, reachable.T), dilations):
            view[shift:] = np.maximum(view[shift:], view[:-shift])
            view[:-shift] = np.maximum(view[shift:], view[:-shift])
        totals.append(reachable + np.sqrt(slab, dtype=np.float32))
    path = [np.array(np.unravel_index(totals[-1].argmax(), totals[-1].shape))]
    radius = sum(dilations)
    for total in totals[-2::-1]:
        low = np.maximum(path[-1] - radius, 0)
        window = total[low[0] : path[-1][0] + radius + 1, low[1] : path[-1][1] + radius + 1]
        path.append(low + np.unravel_index(window.argmax(), window.shape))
    return np.array(path[::-1])


def _normalize_sections(sections: np.ndarray) -> np.ndarray:
    """Band-pass filter the last two axes, remove the part that all four rotations share, and normalize."""
    x, y = np.ogrid[-SECTION_RADIUS : SECTION_RADIUS + 1, -SECTION_RADIUS : SECTION_RADIUS + 1]
    narrow, wide = (ndimage.gaussian_filter(sections, sigma, axes=(-2, -1)) for sigma in (0.8, 4))
    filtered = (narrow - wide) * np.exp(-(x**2 + y**2) / (2 * 13**2), dtype=np.float32)
    filtered -= sum(np.rot90(filtered, count, (-2, -1)) for count in range(4)) / 4
    return filtered / np.maximum(np.linalg.norm(filtered, axis=(-2, -1), keepdims=True), 1e-6)


@cache
def _build_templates() -> tuple[np.ndarray, np.ndarray]:
    """Draw each template at several scales, angles and offsets; return the flattened sections and scales."""
    x, y = np.ogrid[-SECTION_RADIUS : SECTION_RADIUS + 1, -SECTION_RADIUS : SECTION_RADIUS + 1]
    poses = list(itertools.product(TEMPLATE_SCALES, np.radians([-12, 0, 12]), (0, 1j, -1j, 0.7, -0.7)))
    grids = np.array([(x + 1j * y + offset) * scale * np.exp(1j * angle) for scale, angle, offset in poses])
    right, anterior = np.abs(grids.real).astype(np.float32), grids.imag.astype(np.float32)

    templates = np.zeros((len(TEMPLATES), *grids.shape), np.float32)
    for template, ellipses in zip(templates, TEMPLATES, strict=True):
        for x0, y0, width, depth, attenuation in ellipses:
            template[((right - x0) / width) ** 2 + ((anterior - y0) / depth) ** 2 <= 1] = attenuation
    scales = np.tile([pose[0] for pose in poses], len(TEMPLATES))
    return _normalize_sections(templates).reshape(len(scales), -1), scales

"""Count the verdicts of the header check on real scans, with right and with wrong headers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from benchmarks.common import create_argument_parser, format_header, format_row
from custom_components.measurements.header_check import check_header, inspect_spine, orient_to_ras
from custom_components.reading.scans import read_scan
from custom_components.utils.scan import Scan

VERDICTS = ("ok", "review", "failed")
CROP_MM = np.array([100, 130, 90])


def generate_valid_variants(ras: Scan) -> Iterator[tuple[str, Scan]]:
    """Yield the name and the scan of each variant whose header is right."""
    voxels = ras.voxels
    yield "Unchanged", ras
    yield "Scaled to 0.4 of its size", Scan(voxels, ras.affine @ np.diag([0.4, 0.4, 0.4, 1]))
    canal = inspect_spine(ras)[1]
    center = canal.points[len(canal.points) // 2] if canal else np.divide(voxels.shape, 2)
    start, stop = ((center + sign * CROP_MM / ras.spacing / 2).clip(0).astype(int) for sign in (-1, 1))
    yield "Cropped to 100 x 130 x 90 mm", Scan(voxels[tuple(map(slice, start, stop))], ras.affine)
    axes = zip(voxels.shape, ras.spacing, strict=True)
    resampled = voxels[np.ix_(*((np.arange(int(size * step)) / step).astype(int) for size, step in axes))]
    yield "Resampled to 1 mm", Scan(resampled, from_matvec(np.eye(3), ras.affine[:3, 3]))
    yield "Resampled to 1 mm, at origin 0", Scan(resampled, np.eye(4))


def generate_invalid_variants(ras: Scan) -> Iterator[tuple[str, Scan]]:
    """Yield the name and the scan of each variant whose header is wrong."""
    voxels = ras.voxels
    yield "Flipped front to back", Scan(voxels[:, ::-1], ras.affine)
    yield "Upside down", Scan(voxels[:, :, ::-1], ras.affine)
    for axes in ((0, 1), (1, 2), (2, 0)):
        yield "Rotated by 90° about each axis", Scan(np.rot90(voxels, 1, axes), ras.affine)
    if not np.allclose(ras.spacing, 1):
        yield "Given 1 mm voxels at origin 0", Scan(voxels, np.eye(4))
        yield "The same, without the scanner's matrix size", Scan(voxels[1:-1, 1:-1], np.eye(4))
        yield "Given 1 mm voxels at its own origin", Scan(voxels, from_matvec(np.eye(3), ras.affine[:3, 3]))


def count_verdicts(scans: Iterable[Scan]) -> dict[str, Counter]:
    """Return the number of each of `VERDICTS` for each variant of `scans`."""
    counts: dict[str, Counter] = defaultdict(Counter)
    for ras in map(orient_to_ras, scans):
        for name, variant in (*generate_valid_variants(ras), *generate_invalid_variants(ras)):
            severities = [finding.severity for finding in check_header(variant)]
            counts[name][max(severities, key=VERDICTS.index, default="ok")] += 1
    return counts


def main(scans: list[Path]) -> None:
    print(format_header("Input", *(f"`{verdict}`" for verdict in VERDICTS)))
    for name, counts in count_verdicts(map(read_scan, scans)).items():
        print(format_row([name, *(str(counts[verdict]) for verdict in VERDICTS)]))


if __name__ == "__main__":
    parser = create_argument_parser()
    parser.add_argument("scans", type=Path, nargs="+", help="NIfTI or NRRD files whose headers are right")
    main(**vars(parser.parse_args()))

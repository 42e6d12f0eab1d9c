"""Time the inference command on one scan and on a cohort, beside other checkouts and the stock baseline."""

import json
import shutil
from functools import partial
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.common import REPOSITORY, create_argument_parser, format_header, format_row
from benchmarks.processes import run_inference, run_module


class CohortTiming(NamedTuple):
    """The cost of one pipeline.

    Attributes:
        first_s: the wall time of a process that segments the first scan.
        further_s: the mean time that each of the other scans adds to that process.
        peak_gb: the peak memory of the process that segments all scans.
    """

    first_s: float
    further_s: float
    peak_gb: float


def measure_checkout(bundle: str, scans: list[Path], checkout: Path) -> CohortTiming:
    """Run the command of `checkout` on `scans[0]`, and then on its directory, which holds all `scans`."""
    first, cohort = (run_inference(bundle, source, checkout) for source in (scans[0], scans[0].parent))
    return CohortTiming(first.seconds, (cohort.seconds - first.seconds) / (len(scans) - 1), cohort.peak_gb)


def measure_subset(bundle: str, scans: list[Path]) -> CohortTiming:
    """Run this checkout on `scans`, without the other files of their directory."""
    with TemporaryDirectory() as directory:
        copies = [shutil.copyfile(scan, Path(directory, scan.name)) for scan in scans]
        return measure_checkout(bundle, copies, REPOSITORY)


def measure_baseline(bundle: str, scans: list[Path]) -> CohortTiming:
    """Run the baseline once. It processes `scans` sequentially, and reports the time of each."""
    with TemporaryDirectory() as output_directory:
        result = run_module("benchmarks.baselines", bundle, output_directory, *scans)
        _, *further = json.loads(Path(output_directory, "seconds.json").read_bytes())
    return CohortTiming(result.seconds - sum(further), mean(further), result.peak_gb)


def format_timing(timing: CohortTiming, reference: CohortTiming) -> list[str]:
    """Return the table cells of `timing`, with the ratio of each time to that of another `reference`."""
    times = [
        f"{seconds:.1f} s" + ("" if timing is reference else f" ({seconds / reference_seconds:.2f}x)")
        for seconds, reference_seconds in zip(timing[:2], reference[:2], strict=True)
    ]
    return [*times, f"{timing.peak_gb:.2f} GB"]


def main(
    scans: list[Path], bundles: list[str], checkouts: list[Path], baseline_scans: int, repeats: int
) -> None:
    print(format_header("Bundle", "Pipeline", "One scan", "Each further scan", "Peak memory"))
    with TemporaryDirectory() as cohort_directory:
        # The prefix preserves the order, and the copy puts each file in the page cache.
        targets = [Path(cohort_directory, f"{index:03}_{scan.name}") for index, scan in enumerate(scans)]
        scans = list(map(shutil.copyfile, scans, targets))
        for bundle in bundles:
            measure = partial(measure_checkout, bundle, scans)
            # The checkouts alternate, so that a varying load on the machine affects all of them.
            rounds = [[measure(checkout) for checkout in (REPOSITORY, *checkouts)] for _ in range(repeats)]
            reference, *others = (
                CohortTiming(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
            )
            for name, timing in zip(("This checkout", *checkouts), (reference, *others), strict=True):
                print(format_row([bundle, str(name), *format_timing(timing, reference)]), flush=True)
            if subset := scans[:baseline_scans]:
                if subset != scans:
                    reference = measure_subset(bundle, subset)
                    name = f"This checkout, first {len(subset)} scans"
                    print(format_row([bundle, name, *format_timing(reference, reference)]), flush=True)
                cells = format_timing(measure_baseline(bundle, subset), reference)
                print(format_row([bundle, f"Baseline, first {len(subset)} scans", *cells]), flush=True)


if __name__ == "__main__":
    parser = create_argument_parser("--bundles")
    parser.add_argument("scans", type=Path, nargs="+", help="two or more different NIfTI or NRRD files")
    parser.add_argument(
        "--checkout",
        type=Path,
        action="append",
        default=[],
        dest="checkouts",
        metavar="DIRECTORY",
        help="another checkout of this repository, timed in this Python environment; may be repeated",
    )
    parser.add_argument(
        "--baseline-scans",
        type=int,
        default=2,
        metavar="N",
        help="time the baseline, which takes minutes for a scan on a CPU, on the first N scans; 0 skips it",
    )
    parser.add_argument("--repeats", type=int, default=1, help="runs of each checkout; the median is printed")
    args = parser.parse_args()
    if len(args.scans) < 2 or args.repeats < 1:
        parser.error(f"expected at least 2 scans and 1 repeat, got {len(args.scans)} and {args.repeats}")
    if args.baseline_scans < 0 or args.baseline_scans == 1:
        parser.error(f"--baseline-scans must be 0 or at least 2, got {args.baseline_scans}")
    if missing := [path for path in args.scans if not path.is_file()]:
        parser.error(f"{missing[0]}: no such file")
    if missing := [path for path in args.checkouts if not (path / "custom_components").is_dir()]:
        parser.error(f"{missing[0]}: --checkout must be a directory that contains custom_components")
    main(**vars(args))

"""Time the Python call, and then each stage of the inference command and each output, in one process."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monai.bundle import ConfigParser

from benchmarks.common import REPOSITORY, create_argument_parser, format_header, format_row, get_config_paths
from custom_components.api import segment
from custom_components.handlers.iterations import predict_case
from custom_components.handlers.savers import create_segmentation
from custom_components.outputs.summary import create_summary
from custom_components.outputs.writers import CaseResult
from custom_components.reading.scans import read_scan


def time_stages(bundle: str, path: Path, directory: str) -> None:
    """Print a table row for each stage of `bundle`, whose outputs are written to `directory`."""

    def time_call(stage: str, function: Callable, *arguments: object) -> Any:
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        result = function(*arguments)
        times = (time.perf_counter() - wall_start, time.process_time() - cpu_start)
        print(format_row([bundle, stage, *(f"{seconds:.2f} s" for seconds in times)]), flush=True)
        return result

    for stage in ("`segment`, first call", "`segment`, second call"):
        time_call(stage, segment, bundle, path)
    parser = ConfigParser()
    parser.read_config(get_config_paths(bundle, "inference"))
    parser.update({"bundle_root": str(REPOSITORY / "bundles" / bundle), "output_dir": directory})
    ids = ("network", "preprocessing", "inferer", "postprocessing", "writer")
    network, preprocessing, inferer, postprocessing, writer = map(parser.get_parsed_content, ids)
    scan = time_call("Reading", read_scan, path)
    data = time_call("Preprocessing", preprocessing, {"image": str(path), "scan": scan})
    data = time_call("Prediction", predict_case, data, inferer, network)
    segmentation = create_segmentation(time_call("Postprocessing", postprocessing, data))
    analysis = time_call("Measurements", writer.analyze, segmentation)
    run_fields = {"corrected": False, "source": {}, "provenance": writer.provenance, "settings": {}}
    summary = create_summary("case", writer.structure, segmentation, analysis, run_fields)
    result = CaseResult(writer.structure, segmentation, analysis, summary)
    for output in writer.writers:
        if scan.dicom_files or not output.suffix.endswith(".dcm"):
            target = Path(directory, output.suffix.format(structure=writer.structure))
            time_call(f"`{output.key}`", replace(output, enabled=True).write, result, target)


def main(scan: Path, bundles: list[str]) -> None:
    print(format_header("Bundle", "Stage", "Wall time", "CPU time"))
    for bundle in bundles:
        with TemporaryDirectory() as directory:
            time_stages(bundle, scan, directory)


if __name__ == "__main__":
    parser = create_argument_parser("--bundles")
    parser.add_argument("scan", type=Path, help="a file, or a DICOM directory, which adds the DICOM outputs")
    main(**vars(parser.parse_args()))

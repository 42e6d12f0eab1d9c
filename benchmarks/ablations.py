"""Train variants of a network for equal CPU time, and compare their validation scores.

Each run saves its weights and scores in results_directory, and a rerun skips the completed runs. Use a new
directory after a change of the data or the configs.
"""

import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.bundle import ConfigParser
from monai.networks.nets import DynUNet

from benchmarks.ablation_table import format_table
from benchmarks.common import create_argument_parser
from benchmarks.robustness import score_mask
from benchmarks.trainers import create_training_parser, run_training
from custom_components.api import segment
from custom_components.networks.pixel_shuffle import INITIAL_LOGIT, PixelUnshuffleStem
from custom_components.reading.alignment import align_labels
from custom_components.reading.scans import read_labels, read_scan
from custom_components.utils.boxes import compute_bounding_box
from custom_components.utils.scan import Scan

DYNUNET = {
    "_target_": "benchmarks.ablations.BaselineDynUNet",
    "hu_window": "@hu_window",
    "spacing": "@spacing",
}
#: Patches of about half the default volume give a short run more steps. `DynUNet` has no level heads.
BUNDLE_SETTINGS: dict[str, dict[str, Any]] = {
    "airway_agn": {"window": [48, 48, 48]},
    "spine_attention_unet": {"window": [56, 48, 48], "levels": False},
}
MARGIN_MM = 15
THESIS_2D = {"channels": [16, 32, 64, 128], "delta": 4, "max_travel_time": 10, "fold": 1}
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "airway_agn": {
        "Default": {},
        "CNN alone": {"pretraining": 1},
        "Self loops only": {"max_travel_time": 0},
        "2D": THESIS_2D | {"window": [128, 128], "batch_size": 4},
        "DynUNet": {"network_def": DYNUNET, "pretraining": 1},
    },
    "spine_attention_unet": {
        "Default": {},
        "No atrous paths": {"atrous": False},
        "No attention": {"attention": False},
        "Layer norm": {"norm": "layer"},
        "Volume norm": {"norm": "volume"},
        "DynUNet": {"network_def": DYNUNET},
    },
}


class BaselineDynUNet(torch.nn.Sequential):
    """A narrow MONAI `DynUNet`, with the input scaling, norm and initial bias of the bundles' networks."""

    def __init__(self, hu_window: list[float], spacing: float) -> None:
        network = DynUNet(3, 1, 1, [3] * 4, [1, 2, 2, 2], [2] * 3, [16, 32, 64, 128], norm_name="batch")
        torch.nn.init.constant_(network.output_block.conv.conv.bias, INITIAL_LOGIT)
        super().__init__(PixelUnshuffleStem(3, hu_window, spacing, 1), network)


class CPUTimeScheduleHandler:
    """Sets the learning rate and the training phase from the CPU time, and stops after `minutes` of it."""

    def __init__(self, parser: ConfigParser, minutes: float) -> None:
        self.parser, self.duration_s = parser, 60 * minutes

    def attach(self, trainer: Engine) -> None:
        self.start = time.process_time()
        trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, trainer: Any) -> None:
        fraction = min((time.process_time() - self.start) / self.duration_s, 1)
        factor = min(0.05 + fraction / 0.02, (1 + math.cos(math.pi * fraction)) / 2)
        trainer.optimizer.param_groups[0]["lr"] = self.parser.get_parsed_content("learning_rate") * factor
        if fraction > self.parser.get("pretraining", 1):
            trainer.network.start_joint_phase()
        if fraction == 1:
            trainer.terminate()


def create_variant_parser(bundle: str, settings: dict[str, Any]) -> ConfigParser:
    """Return the training config of a variant, with an epoch count that no run reaches."""
    common = BUNDLE_SETTINGS[bundle] | {"device": "cpu", "epochs": 10**6}
    return create_training_parser(bundle, common | settings)


def score_validation_cases(bundle: str, parser: ConfigParser) -> dict[str, float]:
    """Return the mean scores of the trained network on the validation scans, cropped to their labels.

    On an uncropped scan, one false-positive component that is larger than the anatomy would dominate the
    score of a briefly trained network.
    """
    get_component: Any = parser.get_parsed_content
    settings = {name: get_component(name) for name in ("network", "window", "device")}
    rows = []
    for item in get_component("validate#dataset#data"):
        scan = read_scan(item["image"])
        labels = align_labels(read_labels(item["label"]), scan)
        box = compute_bounding_box(labels, np.rint(MARGIN_MM / scan.spacing).astype(int).tolist()) or ...
        mask = segment(bundle, Scan(scan.voxels[box], scan.affine), **settings)
        rows.append(score_mask(bundle, np.asarray(mask.dataobj), labels[box], scan.affine))
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def main(
    bundle: str,
    datalist: str,
    results_directory: Path,
    minutes: float,
    seeds: list[int],
    variants: list[str] | None,
) -> None:
    torch.set_num_threads(1)
    directory = results_directory / f"{bundle}_{minutes:g}_minutes"
    directory.mkdir(parents=True, exist_ok=True)
    selected = {name: VARIANTS[bundle][name] for name in variants or VARIANTS[bundle]}
    for seed in seeds:
        for name, settings in selected.items():
            if not (path := directory / f"{name} {seed}.json").exists():
                parser = create_variant_parser(bundle, settings | {"datalist": datalist, "seed": seed})
                run_training(parser, [CPUTimeScheduleHandler(parser, minutes)])
                trainer = parser.get_parsed_content("train#trainer")
                torch.save(trainer.network.state_dict(), path.with_suffix(".pt"))
                scores = score_validation_cases(bundle, parser)
                path.write_text(json.dumps({"variant": name, "steps": trainer.state.iteration, **scores}))
    runs = [json.loads(path.read_bytes()) for path in sorted(directory.glob("*.json"))]
    print(format_table({name: [run for run in runs if run["variant"] == name] for name in selected}))


if __name__ == "__main__":
    arguments = create_argument_parser("bundle", "datalist")
    arguments.add_argument("results_directory", type=Path)
    arguments.add_argument("--minutes", type=float, default=20, help="the CPU time of each run, on one core")
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments.add_argument("--variants", nargs="+", help="the first is the reference; default: all")
    main(**vars(arguments.parse_args()))

"""Run one round of self-training: label the unlabelled scans with the given weights, and fine-tune those."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from custom_components.bundle import find_bundle_root
from custom_components.errors import BundleError
from custom_components.handlers.serialization import read_tensors, write_tensors
from custom_components.outputs.atomic import compute_checksum
from recipes import airways, vertebrae
from recipes.files import Workspace

RECIPES = {"airway_agn": airways, "spine_attention_unet": vertebrae}


def run_recipe(
    bundle: str,
    data: Path,
    output_directory: Path,
    corpus: Path | None = None,
    weights: Path | None = None,
    **overrides: int | None,
) -> Path:
    """Run or resume the recipe of `bundle`, and return the path of the resulting weights."""
    root, recipe = Path(find_bundle_root(bundle)), RECIPES[bundle]
    weights = (weights or root / "models" / "model.pt").resolve()
    workspace = Workspace(bundle, data.resolve(), corpus, output_directory.resolve(), weights)
    datalist = workspace.output_directory / "datalist.json"
    origin = f"weights {compute_checksum(weights)}, corpus {corpus and corpus.resolve()}"
    workspace.output_directory.mkdir(parents=True, exist_ok=True)
    if not (record := datalist.with_name("origin.txt")).exists():
        record.write_text(origin)
    if record.read_text() != origin:
        raise BundleError(
            f"{output_directory} was labelled with {record.read_text()}; choose another directory"
        )
    if not datalist.exists():
        datalist.write_text(json.dumps(recipe.prepare_datalist(workspace), indent=1))
    settings = {name: value for name, value in overrides.items() if value is not None}
    # A trial has its own directory, so that the full run does not resume from it.
    run = datalist.with_name("_".join(["run", *(f"{name}_{value}" for name, value in settings.items())]))
    options: dict = {"config_file": root / "configs" / "train.json", "datalist": datalist, "weights": weights}
    options |= {"output_dir": run, "resume": True, **recipe.SETTINGS, **settings}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-m", "monai.bundle", "run", "training", *arguments], check=True)
    # The last weights, because the validation scans are too few to select an epoch.
    initial, trained = read_tensors(weights), read_tensors(run / "checkpoint.pt")["network"]
    for key, tensor in trained.items():
        if key in initial and tensor.is_floating_point() and key.startswith(recipe.AVERAGED_PREFIXES):
            trained[key] = (initial[key] + tensor) / 2
    write_tensors(trained, run / "result.pt")
    return run / "result.pt"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m recipes", description=__doc__)
    parser.add_argument("bundle", choices=RECIPES)
    parser.add_argument("data", type=Path, help="the directory of labelled scans; see docs/training.md")
    parser.add_argument("output_directory", type=Path, help="receives the cases and the run; a rerun resumes")
    parser.add_argument("--corpus", type=Path, help="the directory of the scans in DATA/corpus.tsv")
    parser.add_argument("--weights", type=Path, help="the initial weights; by default the shipped ones")
    parser.add_argument("--epochs", type=int, help="overrides the recipe's value, for a trial")
    parser.add_argument("--steps_per_epoch", type=int, help="likewise")
    print(run_recipe(**vars(parser.parse_args())))

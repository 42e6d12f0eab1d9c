import json
import re
import shutil
import socket
import sqlite3
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from custom_components.api import segment
from custom_components.errors import BundleError

pytestmark = pytest.mark.integration


def build_torchrun_arguments():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]


def read_scores(bundle, directory):
    return json.loads((directory / f"{bundle.structure}_scores.json").read_bytes())["scores"]


def test_training_learns_and_evaluation_agrees_with_validation(bundle, simulated, tmp_path):
    data = {"dataset_dir": simulated / bundle.structure, **bundle.tiny_settings}
    length = {"epochs": 4, "steps_per_epoch": 50, "val_interval": 1, "learning_rate": 0.01}
    result = bundle.run_command("run training", "train", cwd=tmp_path, output_dir="run", **data, **length)

    logs = EventAccumulator(str(tmp_path / "run" / "logs")).Reload()
    dice = [event.value for event in logs.Scalars("val_dice")]
    assert len(dice) == 4
    assert max(dice) > 0.6
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["checkpoint.pt", "logs", "model.pt"]
    if bundle.structure == "airways":  # pretraining, then joint training
        assert ["mean_degree" in line for line in re.findall("Epoch.*", result.stdout)] == [
            False,
            True,
            True,
            True,
        ]

    bundle.run(
        "inference+evaluate", weights=tmp_path / "run" / "model.pt", output_dir=tmp_path / "out", **data
    )
    measured = read_scores(bundle, tmp_path / "out")
    assert measured.get("whole_mask_dice", measured["dice"])["mean"] == pytest.approx(max(dice), abs=0.01)
    with pytest.raises(BundleError, match="earlier run"):
        bundle.run("train", output_dir=tmp_path / "run", **data)


def test_the_paper_recipe_trains_segments_and_evaluates(bundle, crop_dataset, tmp_path):
    crop_dataset(bundle.structure, 16)
    length = {
        "epochs": 1,
        "centreline_weight": 0.1,
        "steps_per_epoch": 4 if bundle.structure == "airways" else 1,
    }
    bundle.run("train+paper", dataset_dir=tmp_path, output_dir=tmp_path / "run", **length)
    weights = tmp_path / "run" / "model.pt"
    state_dict = torch.load(weights)
    if bundle.structure == "airways":
        assert state_dict["joint"]
        assert state_dict["cnn.stages.3.0.0.weight"].shape == (512, 256, 3, 3)
    else:
        assert state_dict["encoder.3.0.0.weight"].shape == (128, 64, 3, 3, 3)
        assert not any("running_mean" in key for key in state_dict)
        state_dict["output.conv.bias"].fill_(10)  # after one step the mask is empty, which fails the case
        torch.save(state_dict, weights)
    bundle.run(
        "inference+paper", input=tmp_path / "imagesTr/s0.nii.gz", weights=weights, output_dir=tmp_path / "one"
    )
    assert bundle.load_mask(tmp_path / "one", "s0").shape == nib.load(tmp_path / "imagesTr/s0.nii.gz").shape
    bundle.run("inference+evaluate+paper", dataset_dir=tmp_path, weights=weights, output_dir=tmp_path / "out")
    assert read_scores(bundle, tmp_path / "out")["dice"]["count"] == 1


def test_killed_run_resumes_from_its_checkpoint(airway, simulated, tmp_path):
    settings = {"dataset_dir": simulated / "airways", "output_dir": tmp_path, **airway.tiny_settings}
    settings |= {"epochs": 5, "steps_per_epoch": 6, "val_interval": 1}
    command = [sys.executable, "-u", *airway.build_arguments("run", "train", **settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("Epoch 2/"))
        process.kill()
    killed = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert (killed["format_version"], killed["network"]["joint"]) == (1, True)

    epochs = re.findall(r"Epoch (\d)/", airway.run_command("run", "train", resume=True, **settings).stdout)
    assert epochs == [str(epoch) for epoch in range(killed["epoch"] + 1, 6)]
    finished = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert finished["optimizer"]["state"][0]["step"] == 30
    assert finished["optimizer"]["param_groups"][0]["lr"] < killed["optimizer"]["param_groups"][0]["lr"] / 10
    assert finished["best_score"] >= killed["best_score"]

    airway.run("train", resume=True, **settings)
    again = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert (again["epoch"], again["optimizer"]["state"][0]["step"]) == (5, 30)


def test_spine_weights_and_checkpoints_with_the_widths_of_release_0_1_need_no_setting(
    spine, simulated, scan, tmp_path
):
    narrow, run = {"channels": [16, 32, 64, 96]}, tmp_path / "run"
    data = {"dataset_dir": simulated / "vertebrae", "steps_per_epoch": 1, "batch_size": 1}
    spine.run("train", output_dir=run, epochs=1, **narrow, **data)
    spine.run("train", output_dir=run, epochs=2, resume=True, **data)
    assert torch.load(run / "checkpoint.pt")["optimizer"]["state"][0]["step"] == 2
    spine.run("train", output_dir=tmp_path / "tuned", epochs=1, weights=run / "model.pt", **data)
    weights = tmp_path / "tuned" / "model.pt"
    assert len(torch.load(weights)["encoder.0.0.0.weight"]) == 16
    assert segment(spine.name, scan, weights=weights).shape == nib.load(scan).shape
    with pytest.raises(BundleError, match="does not match"):
        segment(spine.name, scan, weights=weights, channels=[32, 32, 64, 96])


def test_two_processes_train_through_both_phases_and_partition_a_cohort(airway, simulated, tmp_path):
    data = {"dataset_dir": simulated / "airways", **airway.tiny_settings}
    length = {"epochs": 2, "steps_per_epoch": 4, "pretraining": 0.5}
    airway.run_command(
        "run",
        "train+multi_gpu_train",
        python=build_torchrun_arguments(),
        output_dir=tmp_path,
        **data,
        **length,
    )
    assert torch.load(tmp_path / "model.pt")["joint"]

    settings = {"section": "all", "weights": tmp_path / "model.pt", "output_dir": tmp_path / "out"}
    result = airway.run_command(
        "run", "inference+evaluate", python=build_torchrun_arguments(), **settings, **data
    )
    assert sorted(re.findall(r"(s\d): [\d.]+ ml", result.stdout)) == ["s0", "s1", "s2"]
    assert read_scores(airway, tmp_path / "out")["dice"]["count"] == 3


def test_mlflow_records_the_run(spine, simulated, tmp_path):
    settings = {
        "dataset_dir": simulated / "vertebrae",
        "epochs": 1,
        "steps_per_epoch": 2,
        **spine.tiny_settings,
    }
    spine.run_command("run", "train", cwd=tmp_path, output_dir="run", tracking="mlflow", **settings)
    keys = sqlite3.connect(tmp_path / "run" / "mlruns.db").execute("select key from metrics").fetchall()
    assert {("train_loss",), ("val_dice",)} <= set(keys)


def test_vertebra_levels_can_be_separate_classes(spine, simulated, scan, tmp_path):
    classes = {"label_values": [9, 10, 11], "separate_classes": True, **spine.tiny_settings}
    length = {"epochs": 1, "steps_per_epoch": 240, "learning_rate": 0.01, "partly_labelled": True}
    spine.run("train", dataset_dir=simulated / "vertebrae", output_dir=tmp_path, **classes, **length)
    found = set(np.unique(segment(spine.name, scan, weights=tmp_path / "model.pt", **classes).dataobj))
    assert len(found) > 2
    assert found <= {0, 1, 2, 3}


@pytest.mark.parametrize("empty", ["training", "validation"])
def test_an_empty_split_is_rejected(bundle, scan, tmp_path, empty):
    item = {"image": str(scan), "label": str(scan.parents[1] / "labelsTr" / scan.name)}
    (tmp_path / "list.json").write_text(json.dumps({"training": [item], "validation": [item], empty: []}))
    with pytest.raises(BundleError, match=f"the {empty} list is empty"):
        bundle.run("train", datalist=tmp_path / "list.json", output_dir=tmp_path / "run")


def test_labels_without_foreground_are_rejected(airway, simulated, tmp_path):
    with pytest.raises(BundleError, match="no training label has any foreground"):
        airway.run("train", dataset_dir=simulated / "airways", output_dir=tmp_path, label_values=[20])


def test_other_label_values_stop_training(airway, simulated, tmp_path):
    shutil.copytree(simulated / "vertebrae", tmp_path / "data")
    result = airway.run_command(
        "run", "train", succeeds=False, dataset_dir=tmp_path / "data", output_dir=tmp_path / "run"
    )
    assert result.stderr.count("the setting label_values") == 3
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_trains_in_mixed_precision_and_segments_like_the_cpu_in_4_gb(bundle, simulated, scan, tmp_path):
    length = {"epochs": 2, "steps_per_epoch": 100, "learning_rate": 0.01}
    bundle.run(
        "train",
        dataset_dir=simulated / bundle.structure,
        output_dir=tmp_path,
        **bundle.tiny_settings,
        **length,
    )
    assert torch.load(tmp_path / "checkpoint.pt")["best_score"] > 0.6
    torch.cuda.reset_peak_memory_stats()
    on_gpu, on_cpu = (segment(bundle.name, scan, device=device).get_fdata() for device in ("cuda", "cpu"))
    assert 0 < torch.cuda.max_memory_allocated() < 4e9
    assert (on_gpu != on_cpu).sum() < 0.02 * on_cpu.sum()

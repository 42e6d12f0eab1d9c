"""Files of release 0.3.0.

`release_0_3_0/<bundle>/` holds what that release wrote after four steps on simulated scans, with the settings
in `expected.pt`, which also holds an input and that release's logits for it.
"""

import shutil
from pathlib import Path

import pytest
import torch

RELEASE_FILES = Path(__file__).with_name("release_0_3_0")


def test_weights_give_the_logits_of_their_release(bundle):
    expected = torch.load(RELEASE_FILES / bundle.name / "expected.pt")
    parser = bundle.parse(
        "inference", weights=RELEASE_FILES / bundle.name / "model.pt", device="cpu", **expected["settings"]
    )
    torch.testing.assert_close(
        parser.get_parsed_content("network").eval()(expected["image"]), expected["logits"]
    )


@pytest.mark.parametrize("norm", ["layer", "volume", "batch"])
def test_paper_weights_keep_the_norm_of_their_training(spine, tmp_path, norm):
    """Release 0.3.0's `paper.json` trained with "layer"."""
    trained = spine.parse("inference+paper", norm=norm).get_parsed_content("network_def")
    trained.set_level_heads(False)
    torch.save(trained.state_dict(), tmp_path / "model.pt")
    parser = spine.parse("inference+paper", weights=tmp_path / "model.pt", device="cpu")
    image = 500 * torch.randn(1, 1, 16, 16, 16)
    torch.testing.assert_close(parser.get_parsed_content("network")(image), trained(image), atol=1e-3, rtol=0)
    assert spine.parse("inference+paper").get_parsed_content("norm") == "volume"


@pytest.mark.integration
def test_checkpoint_resumes(bundle, simulated, tmp_path):
    directory = shutil.copytree(RELEASE_FILES / bundle.name, tmp_path / "run")
    settings, before = (
        torch.load(directory / "expected.pt")["settings"],
        torch.load(directory / "checkpoint.pt"),
    )
    length = {"epochs": 2, "steps_per_epoch": 4, "resume": True}
    bundle.run("train", dataset_dir=simulated / bundle.structure, output_dir=directory, **length, **settings)
    after = torch.load(directory / "checkpoint.pt")
    assert [(c["epoch"], c["optimizer"]["state"][0]["step"]) for c in (before, after)] == [(1, 4), (2, 8)]
    assert after["best_score"] >= before["best_score"]
    # The optimizer's state is matched to the parameters by their order.
    shapes = [
        {i: state["exp_avg"].shape for i, state in c["optimizer"]["state"].items()} for c in (before, after)
    ]
    assert shapes[0] == shapes[1]
    torch.testing.assert_close(
        after["network"]["output.conv.weight"], before["network"]["output.conv.weight"], atol=0.02, rtol=0
    )

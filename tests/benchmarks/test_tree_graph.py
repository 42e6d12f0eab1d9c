from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest

from benchmarks.tree_graph import build_tree_graph, score_logits, train_network


@pytest.fixture
def graph(tmp_path):
    """A vertical branch in lung, whose probability has a gap of 8 mm."""
    label = np.zeros((40, 40, 80), np.uint8)
    label[17:20, 17:20, 4:76] = 1
    probability = label * np.uint8(250)
    probability[..., 48:56] //= 60
    volumes = {"image": np.where(label, -1000, -800).astype(np.int16), "label": label, "ignore": label * 0}
    volumes["image"][:2] = 40
    for key, voxels in volumes.items():
        nib.save(nib.Nifti1Image(voxels, np.eye(4)), tmp_path / f"{key}.nii")
    workspace = SimpleNamespace(predict=lambda *_: {"pred_probability": probability})
    return build_tree_graph(workspace, {key: tmp_path / f"{key}.nii" for key in volumes})


def test_trained_network_restores_the_broken_branch(graph):
    assert score_logits(graph, graph.features[:, 0]) == (1, 0)
    network = train_network([graph], steps=60, seed=0)
    assert score_logits(graph, network(graph.features, graph.edges).detach()) == (1, 1)

import json

import nibabel as nib
import numpy as np
import pytest
import torch

from custom_components.errors import BundleError
from custom_components.simulation.chest import simulate_chest
from custom_components.utils.boxes import compute_bounding_box
from recipes import __main__ as recipes
from recipes import vertebrae
from recipes.files import Workspace


def test_corpus_excludes_validation_scans(tmp_path):
    rows = ["case\tsplit\tcollection", "a\ttraining\tX", "b\tvalidation\tX", "c\ttraining\tY"]
    (tmp_path / "corpus.tsv").write_text("\n".join(rows))
    workspace = Workspace("airway_agn", tmp_path, tmp_path, tmp_path, tmp_path)
    assert workspace.list_corpus_scans() == ["a", "c"]
    assert workspace.list_corpus_scans("X") == ["a"]


@pytest.mark.integration
def test_spine_recipe_labels_a_scan_and_fine_tunes(tmp_path, monkeypatch):
    chest = simulate_chest(0, (2, 2, 2))
    x, y, z = compute_bounding_box(chest.vertebrae, 4)
    for directory, voxels in {"scans": chest.scan.voxels, "vertebrae": chest.vertebrae}.items():
        (tmp_path / directory).mkdir()
        for index, name in enumerate(("labelled", "unlabelled", "held_out")):
            box = x, y, slice(z.start + 30 * index, z.start + 30 * index + 45)
            nib.Nifti1Image(voxels, chest.scan.affine).slicer[box].to_filename(
                tmp_path / directory / f"{name}.nii.gz"
            )
    validation = [{"image": "scans/held_out.nii.gz", "label": "vertebrae/held_out.nii.gz"}]
    (tmp_path / "spine_levels.json").write_text(json.dumps({"training": [], "validation": validation}))
    monkeypatch.setattr(vertebrae, "LABELLED", {"labelled": 1})
    monkeypatch.setattr(vertebrae, "UNLABELLED", ["unlabelled"])
    monkeypatch.setattr(vertebrae, "SETTINGS", {"window": [32, 32, 32]})

    path = recipes.run_recipe("spine_attention_unet", tmp_path, tmp_path / "out", epochs=1, steps_per_epoch=2)

    items = json.loads((tmp_path / "out/datalist.json").read_bytes())["training"]
    assert [np.asarray(nib.load(item["label"]).dataobj).any() for item in items] == [True, True]
    initial = torch.load(f"{recipes.find_bundle_root('spine_attention_unet')}/models/model.pt")
    for key in ("output.conv.weight", "offset_head.1.weight", "level_classifier.0.weight"):
        assert not torch.equal(torch.load(path)[key], initial[key])
    with pytest.raises(BundleError, match="was labelled with weights"):
        recipes.run_recipe("spine_attention_unet", tmp_path, tmp_path / "out", weights=path)

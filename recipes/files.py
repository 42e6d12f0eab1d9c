"""The input scans of a recipe, its cached predictions, and the cases that it writes for training."""

import csv
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nibabel as nib
import numpy as np
from monai.bundle import ConfigParser
from nibabel.affines import from_matvec

from custom_components.bundle import find_bundle_root
from custom_components.handlers.iterations import predict_case
from custom_components.outputs.atomic import write_atomically
from custom_components.utils.boxes import Box
from custom_components.utils.scan import Scan


@dataclass(frozen=True)
class Workspace:
    """The paths of one round of self-training.

    Attributes:
        bundle: the name of the bundle.
        data: the directory of the labelled scans; see docs/training.md.
        corpus: the directory of the scans that `data/corpus.tsv` lists, or None to omit them.
        output_directory: receives the predictions, the cases and the training run.
        weights: label the scans, and initialize the training.
    """

    bundle: str
    data: Path
    corpus: Path | None
    output_directory: Path
    weights: Path

    def list_corpus_scans(self, *collections: str) -> list[str]:
        """Return the names of the corpus's training scans in `collections`, or in all collections."""
        if self.corpus is None:
            return []
        rows = csv.DictReader((self.data / "corpus.tsv").read_text().splitlines(), delimiter="\t")
        training = (row for row in rows if row["split"] == "training")
        return [row["case"] for row in training if not collections or row["collection"] in collections]

    def find_scan(self, name: str, subdirectory: str = "") -> Path:
        """Return the path of the scan `name`, or of its map in `subdirectory` of `data` or `corpus`."""
        directories = [
            self.data / (subdirectory or "scans"),
            *([self.corpus / subdirectory] if self.corpus else []),
        ]
        if not (paths := [path for directory in directories for path in directory.glob(f"{name}.*")]):
            raise FileNotFoundError(f"no file named {name} in {' or '.join(map(str, directories))}")
        return paths[0]

    def predict(self, name: str, scan: Scan) -> dict[str, np.ndarray]:
        """Return the uint8 "pred_probability" of `scan`, and any "levels" and "level_confidence"; cached."""
        path = self.output_directory / "predictions" / f"{name}.npz"
        if not path.exists():
            network, preprocessing, inferer, postprocessing = self._pipeline
            data = postprocessing(
                predict_case(preprocessing({"image": name, "scan": scan}), inferer, network)
            )
            arrays = {key: data[key].numpy()[0] for key in ("pred_probability", "levels") if key in data}
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as partial, partial.open("wb") as file:
                np.savez_compressed(file, level_confidence=data.get("level_confidence") or 0, **arrays)
        return dict(np.load(path))

    def write_case(self, name: str, scan: Scan, label: np.ndarray, ignore: np.ndarray, box: Box) -> dict:
        """Write `box` of a case, and return its datalist item."""
        affine = scan.affine @ from_matvec(np.eye(3), [side.start for side in box])
        (self.output_directory / "cases").mkdir(parents=True, exist_ok=True)
        volumes = {
            "image": scan.voxels[box],
            "label": label[box].astype(np.uint8),
            "ignore": ignore[box].astype(np.uint8),
        }
        item = {key: str(self.output_directory / "cases" / f"{name}_{key}.nii") for key in volumes}
        for key, voxels in volumes.items():
            nib.save(nib.Nifti1Image(voxels, affine), item[key])
        return item

    @cached_property
    def _pipeline(self) -> list:
        parser = ConfigParser()
        parser.read_config(Path(find_bundle_root(self.bundle), "configs", "inference.json"))
        parser["weights"] = str(self.weights)
        return [
            parser.get_parsed_content(key)
            for key in ("network", "preprocessing", "inferer", "postprocessing")
        ]

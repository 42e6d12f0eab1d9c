from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from nibabel.eulerangles import euler2mat

from custom_components.measurements.analysis import Analysis, Segmentation
from custom_components.outputs import writers
from custom_components.outputs.results import ResultWriter
from custom_components.reading.cases import Case
from custom_components.utils.scan import Scan

PROVENANCE = {"bundle": "b", "device": "cpu", "weights": {"version": "0.3", "sha256": "ab" * 32}}


def create_affine(matrix):
    return nib.affines.from_matvec(np.array(matrix) @ np.diag([0.8, 1.1, 2.5]), [-30.0, 12.0, 400.0])


GRIDS = {
    "ras": create_affine(np.eye(3)),
    "lps": create_affine(np.diag([-1, -1, 1])),
    "mirrored": create_affine(np.diag([-1, 1, 1])),
    "sagittal": create_affine([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]),
    "oblique": create_affine(euler2mat(0.3, -0.2, 0.25)),
    "sheared": create_affine([[-1, 0, 0], [0, -0.95, 0], [0, -0.31, 1]]),
}


@pytest.fixture(params=GRIDS.values(), ids=list(GRIDS))
def affine(request):
    """Each type of grid, all with anisotropic spacing."""
    return request.param


@pytest.fixture
def tube():
    """A small scan, and the mask of an air-filled tube that reaches its last slice."""
    x, y, z = np.indices((30, 26, 20))
    mask = (((x - 15) ** 2 + (y - 12) ** 2 <= 9) & (z >= 4)).astype(np.uint8)
    return Scan(np.where(mask, -1000, 40).astype(np.int16), GRIDS["lps"]), mask


@pytest.fixture
def create_case(tmp_path):
    """Return a function that creates an input file with the given content, and returns its `Case`."""

    def create(name="a", directory="input", content=None):
        path = tmp_path / directory / f"{name[:100].replace('/', '_')}.nii"
        path.parent.mkdir(exist_ok=True)
        path.write_text(content or directory + name)
        return Case(name, path)

    return create


@pytest.fixture
def create_writer(tmp_path):
    """Return a function that creates a `ResultWriter` for `tmp_path / "out"`, with the named extras."""

    def create(*extras, structure="airways", findings=(), **options):
        def count_voxels(segmentation):
            volume_ml = round(np.count_nonzero(segmentation.mask) * segmentation.scan.voxel_ml, 3)
            return Analysis({"volume_ml": volume_ml}, list(findings))

        optional = (writers.MeshWriter, writers.DicomSegWriter, writers.RtStructWriter, writers.ReportWriter)
        formats = [writers.MaskWriter(), writers.LevelsWriter(), writers.PreviewWriter()]
        formats += [writer_class(writer_class.key in extras) for writer_class in optional]
        defaults = {"analyze": count_voxels, "writers": formats, "provenance": PROVENANCE}
        return ResultWriter(tmp_path / "out", structure, **defaults | options)

    return create


@pytest.fixture
def segmentation(tube):
    return Segmentation(*tube)


@pytest.fixture
def shifted(segmentation):
    return replace(segmentation, mask=np.roll(segmentation.mask, 2, axis=0))


@pytest.fixture
def case(create_case):
    return create_case()


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "out" / "a"

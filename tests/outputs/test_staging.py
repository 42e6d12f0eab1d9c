"""A full disk or a killed run keeps the stored result."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from custom_components.errors import BundleError
from tests.outputs.cases import read_files

pytestmark = pytest.mark.filterwarnings("error")


def test_full_disk_keeps_the_stored_result(
    create_writer, case, segmentation, shifted, directory, monkeypatch
):
    def save_incompletely(image, path, *args, **options):
        path.write_bytes(b"\x89PNG")
        raise OSError(errno.ENOSPC, "full")

    create_writer().write(case, segmentation)
    expected = read_files(directory)
    monkeypatch.setattr(Image.Image, "save", save_incompletely)
    with pytest.raises(BundleError, match=r"out.a.a_airways\.png: cannot be written: No space left"):
        create_writer().write(case, shifted)
    assert read_files(directory) == expected


KILLED_RUN = """
import os, sys
from pathlib import Path
import numpy as np
from PIL import Image
from custom_components.measurements.analysis import Analysis, Segmentation
from custom_components.outputs import results, writers
from custom_components.reading.cases import Case
from custom_components.utils.scan import Scan

def exit_while_saving(image, path, *args, **options):
    path.write_bytes(b"incomplete")
    print(*{"torch", "monai", "matplotlib", "highdicom"} & set(sys.modules), end="", flush=True)
    os._exit(9)

Image.Image.save = exit_while_saving
mask, formats = np.ones((4, 4, 4), np.uint8), [writers.MaskWriter(), writers.PreviewWriter()]
writer = results.ResultWriter(sys.argv[1], "airways", lambda _: Analysis({}), formats)
writer.write(Case("a", Path(sys.argv[2])), Segmentation(Scan(mask, np.eye(4)), mask))
"""


def test_killed_run_keeps_the_stored_result(create_writer, case, segmentation, directory):
    create_writer().write(case, segmentation)
    expected = read_files(directory)
    command = [sys.executable, "-c", KILLED_RUN, directory.parent, case.path]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (9, ""), run.stderr  # stdout lists the slow imports
    assert {path.name: path.read_bytes() for path in directory.glob("[!.]*")} == expected
    assert list(directory.glob(".*"))
    create_writer().write(case, segmentation)
    assert read_files(directory) == expected

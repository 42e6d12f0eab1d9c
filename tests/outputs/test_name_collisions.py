"""Different scans with one case name."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from custom_components.errors import BundleError
from tests.outputs.cases import read_files

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("structure", ["airways", "vertebrae"])
def test_second_scan_with_the_same_name_fails(create_writer, create_case, segmentation, directory, structure):
    create_writer().write(create_case(directory="first"), segmentation)
    expected = read_files(directory)
    with pytest.raises(BundleError, match="another scan"):
        create_writer(structure=structure, overwrite=True).prepare(create_case(directory="second"))
    assert read_files(directory) == expected


def test_one_of_two_concurrent_scans_with_the_same_name_fails(create_writer, create_case, segmentation):
    runs = [(create_writer(), create_case(directory=name)) for name in ("first", "second")]
    assert all(writer.prepare(case) for writer, case in runs)
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(writer.write, case, segmentation) for writer, case in runs]
    (error,) = filter(None, (future.exception() for future in futures))
    assert "another scan" in str(error)


def test_changed_scan_warns_about_the_other_structure(create_writer, create_case, segmentation):
    create_writer(structure="vertebrae").write(create_case(content="old"), segmentation)
    summary = create_writer().write(create_case(content="new"), segmentation)
    assert "since its vertebrae were segmented" in summary["warnings"][0]

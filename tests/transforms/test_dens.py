import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from custom_components.transforms.dens import find_dens
from custom_components.transforms.levels import INSTANCES_KEY, LabelVertebraed, VertebraInstances
from custom_components.transforms.loading import create_meta_tensor
from custom_components.utils.scan import Scan

X, Y, Z = np.mgrid[-40:41, -30:31, -25:20]
CANAL = np.hypot(X / 15, Y / 16) < 1
ATLAS = (np.hypot(X / 32, Y / 23) < 1) & ~CANAL & (np.abs(Z) < 6)
DENS = (np.hypot(X, Y - 10) < 5.5) & (np.abs(Z - 1) < 10)


@pytest.mark.parametrize(("angles", "scale"), [((0, 0, 0), 1), ((25, 10, -30), 1), ((-15, 0, 10), 0.5)])
def test_dens_is_found_in_any_pose_and_size(angles, scale):
    def convert_to_points(mask):
        return Rotation.from_euler("xyz", angles, degrees=True).apply(np.argwhere(mask) * scale)

    is_dens, expected = find_dens(convert_to_points(ATLAS | DENS)), DENS[ATLAS | DENS]
    assert is_dens[expected].mean() > 0.95
    assert is_dens[~expected].mean() < 0.01
    assert not find_dens(convert_to_points(ATLAS)).any()


@pytest.mark.parametrize("size", [1, 2, 6])
def test_fragment_has_no_dens(size):
    assert not find_dens(np.argwhere(np.ones((size, size, 1))).astype(float)).any()


def test_level_map_assigns_the_dens_to_c2():
    body = (np.hypot(X, Y - 8) < 12) & (np.abs(Z + 16) < 8)
    instances = VertebraInstances([np.argwhere(ATLAS | DENS), np.argwhere(body)], 20 * np.eye(2, 24) - 20)
    mask = (ATLAS | DENS | body).view(np.uint8)
    data = {
        "scan": Scan(mask, np.eye(4)),
        "pred": create_meta_tensor(mask, np.eye(4), filename_or_obj="scan"),
        "pred_source_meta": {"affine": np.eye(4), INSTANCES_KEY: instances},
    }
    levels = LabelVertebraed()(data)["levels"].numpy()[0]
    assert (levels[DENS] == 2).mean() > 0.95
    assert (levels[ATLAS] == 1).mean() > 0.99

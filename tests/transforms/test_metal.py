import numpy as np
import pytest

from custom_components.transforms import metal
from custom_components.transforms.component_filters import FilterSpineComponentsd


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.35, 0.35, 0.6), (0.8, 0.8, 3)])
def test_screw_is_kept_inside_bone_and_removed_outside(spacing, monkeypatch):
    x, y, z = np.meshgrid(*map(np.arange, (-30, 0, -30), (30, 90, 30), spacing), indexing="ij")
    bone = (abs(x) < 15) & (y >= 40) & (y < 75) & (abs(z) < 15)
    hu = np.where((np.hypot(x, z) < 3.2) & (y > 10) & (y < 65), 3071, 300 * bone)
    samplings, transform = [], metal.distance_transform_edt
    monkeypatch.setattr(
        metal, "distance_transform_edt", lambda *args: samplings.append(args[1]) or transform(*args)
    )
    mask = FilterSpineComponentsd().select_foreground((hu > 0) * np.uint8(255), hu, np.array(spacing))
    assert not mask[y < 40].any()
    np.testing.assert_array_equal(mask[y >= 46], bone[y >= 46])
    assert np.min(samplings) > 0.75  # the cost of a long construct does not grow with the resolution

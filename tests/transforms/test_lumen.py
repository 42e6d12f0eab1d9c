import numpy as np
import pytest

from custom_components.transforms.lumen import fill_wide_lumen


@pytest.fixture(params=[(0.7, 0.7, 0.7), (0.8, 0.8, 2.5)], ids=["thin", "thick"])
def spacing(request):
    return np.array(request.param)


@pytest.fixture
def grid(spacing):
    return np.meshgrid(*(np.arange(-45, 45, step) for step in spacing), indexing="ij")


@pytest.fixture
def airway(grid):
    """An oblique tube 16 mm wide, with a thin branch that extends its bounding box."""
    x, y, z = grid
    return (np.hypot(x, y - 0.3 * z) < 8) | (np.hypot(y, z + 35) < 2)


def fill_mask(mask, hu, spacing):
    mask = mask.copy()
    fill_wide_lumen(mask, hu + np.random.default_rng(0).normal(0, 30, hu.shape), spacing)
    return mask


@pytest.mark.parametrize("defect", ["gap", "notch", "hole"])
def test_missed_air_is_filled(grid, airway, spacing, defect):
    x, y, z = grid
    missed = {"gap": abs(z) < 12, "notch": (abs(z) < 12) & (x > 0), "hole": x**2 + y**2 + z**2 < 25}[defect]
    filled = fill_mask(airway & ~missed, np.where(airway, -1000, 30), spacing)
    assert filled[airway & missed].mean() > 0.99
    assert not filled[~airway].any()


def test_obstruction_and_adjacent_oesophagus_are_not_filled(grid, airway, spacing):
    x, y, z = grid
    mask, oesophagus = airway & (abs(z) > 8), np.hypot(x - 16, y - 0.3 * z) < 6
    np.testing.assert_array_equal(fill_mask(mask, np.where(mask | oesophagus, -1000, 30), spacing), mask)


@pytest.mark.parametrize("lung_hu", [-750, -950], ids=["normal lung", "emphysema"])
def test_bulla_without_a_wall_is_not_filled(grid, airway, spacing, lung_hu):
    x, y, z = grid
    bulla = (x - 15) ** 2 + y**2 + z**2 < 100
    hu = np.select([airway | bulla, x > 9], [-1000, lung_hu], 30)
    np.testing.assert_array_equal(fill_mask(airway, hu, spacing), airway)

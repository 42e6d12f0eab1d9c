from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from torch import nn

from custom_components.inferers import SparseSlidingWindowInferer
from custom_components.inferers.window_grid import SlidingWindowGrid
from custom_components.networks import ClassSoftmax


class ScaledIdentity(nn.Module):
    """Logits are the image over 100. The class counts the windows of all copies."""

    window_count = 0

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.01))

    def forward(self, image):
        ScaledIdentity.window_count += len(image)
        return image * self.scale


@given(
    st.tuples(*[st.integers(1, 40)] * 3),
    st.sampled_from([(16, 12, 8), (-1, -1), (-1, -1, 16)]),
    st.integers(0, 6),
)
def test_blended_windows_equal_full_image_result(shape, window, overlap):
    image = torch.randn(2, 1, *shape, generator=torch.Generator().manual_seed(0)) * 200
    result = SparseSlidingWindowInferer(window, overlap, exhaustive=True, amp=False)(image, ScaledIdentity())
    torch.testing.assert_close(result.float().sigmoid(), (image / 100).sigmoid(), atol=3e-3, rtol=0)


@pytest.mark.parametrize("long", [True, False])
def test_expansion_matches_exhaustive_result(long):
    image = torch.full((1, 1, 100, 100, 100), -1000.0)
    if long:  # a bent tube through a seed window
        image[..., 20, 20, :] = image[..., 20:, 20, 90] = 1000
    else:  # a small component outside the first seed windows
        image[..., 2:4, 2:4, 2:4] = 1000
    ScaledIdentity.window_count = 0
    result = SparseSlidingWindowInferer((16, 16, 16), 4, seed_stride=2, amp=False)(image, ScaledIdentity())
    assert torch.equal(result > 0, image > 0)
    assert (ScaledIdentity.window_count < 8**3 / 4) == long


@pytest.mark.parametrize(("channel_count", "class_count"), [(1, 1), (2, 1), (3, 2)])
def test_output_matches_sliding_window_inferer(channel_count, class_count):
    torch.manual_seed(0)
    network, activation = nn.Conv3d(1, channel_count, 1), ClassSoftmax(class_count)
    image = MetaTensor(torch.rand(1, 1, 20, 9, 14), torch.diag(torch.tensor([2.0, 1, 3, 1])))
    inferer = SparseSlidingWindowInferer((8, 8, 8), 2, activation, seed_above_hu=150, amp=False)
    result, expected = inferer(image, network), SlidingWindowInferer((8, 8, 8))(image, network).detach()
    assert result.shape == expected.shape
    assert torch.equal(result.affine, image.affine)
    torch.testing.assert_close(activation(result.float()), activation(expected), atol=3e-3, rtol=0)


def test_result_does_not_depend_on_core_count_or_inference_mode():
    image = torch.randn(1, 1, 40, 40, 40, generator=torch.Generator().manual_seed(0)) * 200
    inferer, core_count = SparseSlidingWindowInferer((16, 16, 16), 6, amp=False), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = inferer(image, ScaledIdentity())
        torch.set_num_threads(3)
        with torch.inference_mode():
            assert torch.equal(inferer(image, ScaledIdentity()), expected)
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(core_count)


def test_network_may_store_features_in_its_attributes(monkeypatch):
    barrier, core_count = Barrier(2, timeout=60), torch.get_num_threads()

    def forward(self, image):
        self.features = image * self.scale
        barrier.wait()
        return self.features

    monkeypatch.setattr(ScaledIdentity, "forward", forward)
    image = torch.tensor([-1000.0, 1000]).repeat_interleave(8).expand(1, 1, 8, 8, 16)
    try:
        torch.set_num_threads(2)
        result = SparseSlidingWindowInferer((8, 8, 8), exhaustive=True)(image, ScaledIdentity())
    finally:
        torch.set_num_threads(core_count)
    assert torch.equal(result > 0, image > 0)


def test_network_error_is_raised_in_the_calling_thread():
    with pytest.raises(RuntimeError, match="channel"):
        SparseSlidingWindowInferer((8, 8, 8))(torch.rand(1, 1, 30, 30, 30), nn.Conv3d(2, 1, 1))


@pytest.mark.parametrize(("length", "expected"), [(1, []), (8, [(1, 0, 0)])])
def test_branch_is_followed_across_the_overlap_but_an_isolated_voxel_is_not(length, expected):
    foreground = np.zeros((32, 32, 32), bool)
    foreground[-length:, 10, 10] = True
    grid = SlidingWindowGrid((80, 80, 80), (32, 32, 32), 8)
    assert list(grid.find_neighbors((0, 0, 0), foreground, min_voxels=3)) == expected


class CrossSectionDetector(ScaledIdentity):
    """Finds air, but nothing in a window whose y border cuts it."""

    def forward(self, image):
        air = image < -500
        return torch.where(air & ~air[..., [0, -1], :].any(), 8.0, -8.0)


@pytest.mark.parametrize("refine_lumen", [False, True])
def test_centered_windows_close_a_gap_along_a_window_border(refine_lumen):
    image = torch.zeros(1, 1, 120, 120, 64)
    image[..., :64, 35:55, 22:42] = image[..., 64:, 48:68, 22:42] = -1000  # the overlap is 56:64
    inferer = SparseSlidingWindowInferer((64, 64, 64), 8, exhaustive=True, refine_lumen=refine_lumen)
    found = inferer(image, CrossSectionDetector())[0, 0] > 0
    assert found[:50, 50, 32].all()
    assert found[64:90, 60, 32].all() == refine_lumen


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_blending_on_a_gpu_equals_blending_on_the_cpu():
    image = torch.full((1, 1, 100, 90, 100), -1000.0)
    image[..., 20, 20, :] = image[..., 20:, 20, 90] = 1000
    inferer = SparseSlidingWindowInferer((16, 16, 16), 4, seed_stride=2, amp=False)
    on_gpu, on_cpu = (inferer(image, ScaledIdentity().to(device)) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu.float().sigmoid(), on_cpu.float().sigmoid(), atol=3e-3, rtol=0)


class DeviceTensor(torch.Tensor):
    """Like a GPU tensor, in which MONAI Label passes the image: NumPy can read it only after `cpu`."""

    def as_subclass(self, _):
        return self

    def detach(self):
        return self

    def cpu(self):
        return torch.Tensor.as_subclass(self, torch.Tensor)

    def numpy(self):
        raise TypeError("cannot convert a device tensor to numpy")


def test_image_may_be_on_a_device():
    image = torch.full((1, 1, 40, 40, 40), -1000.0)
    image[..., 10:20, 10:20, :] = 1000
    inferer = SparseSlidingWindowInferer((16, 16, 16), 4, seed_air_pockets=True, refine_column=True)
    assert torch.equal(inferer(image.as_subclass(DeviceTensor), ScaledIdentity()) > 0, image > 0)

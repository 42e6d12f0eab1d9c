from copy import deepcopy

import pytest
import torch
from torch import nn

from custom_components.networks import AirwayGraphNetwork, airway_graph_network
from custom_components.networks.cpu_convolutions import accelerate_convolutions, convolve_at
from custom_components.networks.layers import ConvBlock

requires_avx = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86 CPU"
)


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@requires_avx
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-300, 900), (-2, -1), (0, 0)])
def test_int8_error_is_small_for_any_input_range(low, high):
    block, x = ConvBlock(3, 16, 8).eval(), low + (high - low) * torch.rand(1, 16, 9, 8, 10)
    block[0].weight[0], block[0].weight[1] = 1, 0  # the largest sums, and a scale of 0
    accelerate_convolutions(quantized := deepcopy(block), int8=True)
    expected = block[0](x)
    error = (quantized[0](x) - expected).abs().amax((0, 2, 3, 4))
    assert (error <= 0.03 * expected.abs().amax((0, 2, 3, 4))).all()
    assert error.any() == (low < high)


def test_small_feature_maps_stay_in_float32():
    block, x = ConvBlock(3, 16, 8).eval(), torch.rand(1, 16, 4, 4, 4)
    accelerate_convolutions(quantized := deepcopy(block), int8=True)
    torch.testing.assert_close(quantized(x), block(x))


def test_int8_propagates_nan():
    accelerate_convolutions(block := ConvBlock(3, 8, 8).eval(), int8=True)
    assert block[0](torch.full((1, 8, 8, 8, 8), torch.nan)).isnan().all()


def test_convolutions_outside_a_conv_block_stay_in_float32():
    network = nn.Sequential(nn.Conv3d(4, 8, 3, 2, 3, 3, groups=2), nn.Conv3d(8, 2, 3, padding="same"))
    accelerate_convolutions(accelerated := deepcopy(network), int8=True)
    x = torch.randn(1, 4, 9, 10, 11)
    torch.testing.assert_close(accelerated(x), network(x))


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_convolve_at_equals_the_dense_convolution(spatial_dims):
    conv, x = ConvBlock(spatial_dims, 3, 4, "layer")[0], torch.randn(2, 3, *(5, 6, 7)[:spatial_dims])
    mask = x[:, 0] > 0
    torch.testing.assert_close(convolve_at(conv, x, mask), conv(x).movedim(1, -1)[mask])


@pytest.mark.parametrize("fraction", [0, 0.2])
def test_sparse_head_gives_the_joint_logits_where_the_cnn_has_a_candidate(monkeypatch, fraction):
    network = AirwayGraphNetwork(3, (4, 4), (1, 1), delta=1, fold=2).eval()
    image = torch.randn(2, 1, 12, 10, 8) * 500
    cnn_logits = network(image)
    network.start_joint_phase()
    joint_logits, block_maxima = network(image), nn.functional.max_pool3d(cnn_logits, 2)
    threshold = float(block_maxima.quantile(1 - fraction))
    monkeypatch.setattr(airway_graph_network, "SPARSE_HEAD_LOGIT", threshold)
    network.sparse_head = True
    is_candidate = nn.functional.interpolate(block_maxima, scale_factor=2) > threshold
    torch.testing.assert_close(network(image), torch.where(is_candidate, joint_logits, cnn_logits))

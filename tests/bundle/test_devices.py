import pytest
import torch

from custom_components.bundle import select_batch_size


@pytest.mark.parametrize(
    ("device", "free_gb", "roi_size", "expected"),
    [
        ("cpu", 80, (64, 64, 64), 2),
        ("cuda", 0.1, (64, 64, 64), 2),
        ("cuda", 6, (64, 64, 64), 8),
        ("cuda", 80, (64, 64, 64), 32),
        ("cuda", 80, (-1, -1, 16), 2),
    ],
)
def test_batch_size_fits_the_free_memory(monkeypatch, device, free_gb, roi_size, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free_gb * 1e9), 0))
    assert select_batch_size(torch.device(device), roi_size) == expected

"""Selection of the device, and of the batch size that fits it."""

import logging
import math
import os
from collections.abc import Sequence

import torch

from custom_components.errors import BundleError

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 2, 32
#: The memory that is reserved for each input voxel of a training batch of the default networks.
BYTES_PER_VOXEL = 2000


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`; by default this rank's GPU if it is usable, and otherwise the CPU.

    Under `torchrun`, "cuda" is the GPU of the local rank.
    """
    if name is None and not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        device = torch.device("cuda" if name is None else name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        # An allocation alone succeeds on a GPU for which this PyTorch build has no kernels.
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        message = f"device {name or 'cuda'!r} cannot be used: {str(error).splitlines()[0]}"
        if name is not None:
            raise BundleError(message) from None
        logging.getLogger(__name__).warning("%s; using the CPU", message)
        return torch.device("cpu")
    return device


def select_batch_size(device: torch.device, roi_size: Sequence[int]) -> int:
    """Return the power of two whose patches fit in the free memory of a GPU; the minimum on other devices."""
    if device.type != "cuda" or min(roi_size) < 0:
        return MIN_BATCH_SIZE
    patch_count = torch.cuda.mem_get_info(device)[0] // (BYTES_PER_VOXEL * math.prod(roi_size))
    return 2 ** int(math.log2(min(max(patch_count, MIN_BATCH_SIZE), MAX_BATCH_SIZE)))

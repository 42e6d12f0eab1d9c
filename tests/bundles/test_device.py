"""Inference with the image and the network on an emulated GPU, in the steps that MONAI Label takes."""

import threading
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA = torch.device("cuda:0")
#: Functions that accept tensors on different devices.
CROSS_DEVICE_FUNCTIONS = {
    "__getitem__",
    "__setitem__",
    "__set__",
    "copy_",
    "_has_compatible_shallow_copy_type",
}


class EmulatedCuda(TorchFunctionMode):
    """Computes on the CPU, but tracks the storages that would be on `CUDA` and applies its restrictions."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def is_on_device(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        on_device = any(map(self.is_on_device, tensors))
        if on_device and name == "__get__" and function.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[function.__self__.__name__]
        if on_device and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in CROSS_DEVICE_FUNCTIONS:
            on_device = self.is_on_device(args[0])
        elif on_device and any(tensor.ndim and not self.is_on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")

        targets = [str(leaf) for leaf in leaves if is_device(leaf)] + ["cpu"] * (name == "cpu")
        args, kwargs = tree_map(lambda leaf: "cpu" if is_device(leaf) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if targets and on_device != (targets[0] != "cpu"):
            result, on_device = result.clone(), not on_device
        if on_device:
            outputs = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            self.storages.update(output.untyped_storage() for output in outputs)
        return result


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda")))


def test_emulated_device_has_the_restrictions_of_a_gpu():
    with EmulatedCuda():
        tensor = torch.ones(3).to(CUDA)[1:] * torch.arange(2, device=CUDA)
        assert tensor.device == CUDA
        assert tensor.cpu().numpy().tolist() == [0, 1]
        for convert in (torch.Tensor.numpy, np.asarray):
            with pytest.raises(TypeError, match="to numpy"):
                convert(tensor)
        with pytest.raises(RuntimeError, match="same device"):
            tensor + torch.ones(2)


@pytest.mark.integration
def test_image_and_network_may_be_on_a_gpu(bundle, scan, monkeypatch):
    parser = bundle.parse("inference", device="cpu", amp=False)
    network, preprocessing, inferer, postprocessing = map(
        parser.get_parsed_content, ("network", "preprocessing", "inferer", "postprocessing")
    )

    def predict_labels(device):
        data = preprocessing({"image": str(scan)})
        with torch.no_grad():
            logits = inferer(data["image"][None].to(device), network.to(device).eval())
        data = postprocessing(data | {"pred": logits[0]})
        return data.get("levels", data["pred"]).numpy()[0]

    expected = predict_labels("cpu")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**32, 2**32))
    mode, run_thread = EmulatedCuda(), threading.Thread.run

    def run_thread_in_mode(thread):  # a mode is local to its thread
        with mode:
            run_thread(thread)

    monkeypatch.setattr(threading.Thread, "run", run_thread_in_mode)
    with mode:
        labels = predict_labels(CUDA)
        assert next(network.parameters()).device == CUDA
    assert np.count_nonzero(labels != expected) < 0.01 * np.count_nonzero(expected)

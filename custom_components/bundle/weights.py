"""Loading of weights into the configured network."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from custom_components.errors import BundleError
from custom_components.handlers.serialization import load_state_dict, read_tensors
from custom_components.networks.layers import move_to_device
from custom_components.networks.vertebra_network import has_level_heads

#: The state-dict prefixes of the layers whose size depends on the number of classes.
HEAD_PREFIXES = ("output.conv.", "cnn_output.conv.")


def load_network(
    network: nn.Module, weights: str | None, device: torch.device, training: bool = False
) -> nn.Module:
    """Return `network` on `device`, with `weights`.

    For `training`, `weights` may be None, and a head with another number of classes keeps its
    initialization.
    """
    if weights is None and not training:
        raise BundleError("no weights ship for this recipe; train it, and set weights to the run's model.pt")
    if weights is not None:
        if Path(weights).is_dir() or "optimizer" in (state_dict := read_tensors(weights)):
            raise BundleError(f"{weights}: weights must be a run's model.pt, not its directory or checkpoint")
        head = {
            key: tensor
            for key, tensor in network.state_dict().items()
            if training and key.startswith(HEAD_PREFIXES) and len(state_dict.get(key, tensor)) != len(tensor)
        }
        load_state_dict(network, state_dict | head, weights)
        if head:
            logging.getLogger(__name__).info(
                "The number of classes differs from %s; the head is new", weights
            )
    return move_to_device(network, device)


def _read_first_state_dict(paths: Sequence[str | Path | None]) -> dict:
    content = next((read_tensors(path) for path in paths if path and Path(path).is_file()), {})
    return content.get("network", {}) if "optimizer" in content else content


def read_norm(paths: Sequence[str | Path | None]) -> str:
    """Return the `norm` of the first existing weights or checkpoint; "volume" if there are none."""
    state_dict = _read_first_state_dict(paths)
    if "encoder.0.0.1.running_mean" in state_dict:
        return "batch"
    return "layer" if state_dict and not any(".volume.weight" in key for key in state_dict) else "volume"


def read_encoder_channels(paths: Sequence[str | Path | None], default: list[int]) -> list[int]:
    """Return the `channels` of the `AtrousAttentionUNet` in the first existing weights or checkpoint."""
    state_dict = _read_first_state_dict(paths)
    keys = (f"encoder.{level}.0.0.weight" for level in range(len(state_dict)))
    return [len(state_dict[key]) for key in keys if key in state_dict] or default


def has_bundled_level_heads(bundle_root: str) -> bool:
    """Return whether the bundle's `models/model.pt` exists and contains level heads."""
    path = Path(bundle_root, "models", "model.pt")
    return path.is_file() and has_level_heads(read_tensors(path))


def describe_provenance(bundle_root: str, weights: str | None, device: torch.device) -> dict:
    """Return the `provenance` field of a summary."""
    metadata = json.loads(Path(bundle_root, "configs", "metadata.json").read_bytes())
    sha256 = hashlib.sha256(Path(weights).read_bytes()).hexdigest() if weights else None
    version = {metadata["weights_sha256"]: metadata["version"], None: "none"}.get(sha256, "user-trained")
    return {
        "bundle": metadata["name"],
        "version": metadata["version"],
        "device": str(device),
        "weights": {"version": version, "sha256": sha256},
    }

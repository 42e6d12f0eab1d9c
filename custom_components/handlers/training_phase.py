"""Handlers that change how a network is trained as the run progresses."""

from typing import Any

from ignite.engine import Engine, Events
from torch import nn


def get_progress(trainer: Any) -> float:
    """Return the fraction of the run's iterations that precede the current one."""
    return (trainer.state.iteration - 1) / (trainer.state.max_epochs * trainer.state.epoch_length)


class JointPhaseHandler:
    """Calls `network.start_joint_phase`, if it has one, after the `pretraining` fraction of the run."""

    def __init__(self, network: nn.Module, pretraining: float) -> None:
        self.network, self.pretraining = network, pretraining

    def attach(self, trainer: Engine) -> None:
        if hasattr(self.network, "start_joint_phase"):
            trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, trainer: Any) -> None:
        if get_progress(trainer) >= self.pretraining:
            self.network.start_joint_phase()  # type: ignore[operator]


class FreezeBatchNormHandler:
    """Keeps the batch norms of `network` in eval mode, because a few scans give poor batch statistics."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.STARTED, self)

    def __call__(self) -> None:
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
                # The trainer calls `train` in each iteration, and fires no event before the forward pass.
                layer.eval().train = lambda mode=True, layer=layer: layer  # type: ignore[method-assign, misc]


class BatchNormMomentumHandler:
    """Lowers the momentum of the batch norms linearly during the run, to at least `min_momentum`.

    The final statistics then average many batches; ten batches of two augmented patches are too noisy.
    """

    def __init__(self, network: nn.Module, min_momentum: float = 0.01) -> None:
        layers = (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d))
        self.initial_momenta = {layer: layer.momentum for layer in layers if layer.momentum}
        self.min_momentum = min_momentum

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, trainer: Any) -> None:
        for layer, momentum in self.initial_momenta.items():
            layer.momentum = max(momentum * (1 - get_progress(trainer)), min(momentum, self.min_momentum))

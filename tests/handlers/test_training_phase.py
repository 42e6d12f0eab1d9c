import pytest
from ignite.engine import Engine
from torch import nn

from custom_components.handlers import BatchNormMomentumHandler


def test_momentum_falls_linearly_to_its_minimum():
    network, momenta = nn.Sequential(nn.BatchNorm3d(1), nn.BatchNorm3d(1, momentum=None)), []
    trainer = Engine(lambda *_: momenta.append(network[0].momentum))
    BatchNormMomentumHandler(network).attach(trainer)
    trainer.run(range(10), max_epochs=2)
    assert [momenta[index] for index in (0, 10, 19)] == pytest.approx([0.1, 0.05, 0.01])
    assert network[1].momentum is None

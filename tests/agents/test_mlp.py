"""The tuned networks and optimiser against plain torch."""

import pytest
import torch
from torch.nn import functional

from rbtool.agents import kernels, mlp
from rbtool.agents.mlp import MLP
from rbtool.agents.optimizer import Adam
from rbtool.agents.randomness import Randomness

SHAPES = [(5, 7, 3), (23, 128, 96, 1), (80, 64, 64, 64, 12)]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.1}


@pytest.fixture(params=["onednn", "portable"], autouse=True)
def route(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(kernels, "ONEDNN_DTYPES", frozenset())
    elif torch.backends.mkldnn.is_available():
        monkeypatch.setattr(kernels, "ONEDNN_DTYPES", kernels.ONEDNN_DTYPES | {torch.float32})


@pytest.fixture
def random():
    return Randomness(0, torch.device("cpu"))


def plain(network, inputs):
    outputs = []
    for member, (*hidden, head) in enumerate(network.split(network.flat)):
        values = inputs[member] if inputs.dim() == 3 else inputs
        for layer in hidden:
            values = functional.linear(values, *layer).relu()
        outputs.append(functional.linear(values, *head))
    return torch.stack(outputs)


def relative_error(actual, expected):
    assert actual.dtype == torch.float32
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("sizes", SHAPES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rows", [(600,), (2, 600)], ids=["shared", "separate"])
def test_outputs_and_gradients(random, sizes, dtype, rows):
    network = MLP(sizes, 2, dtype, random)
    inputs = random.normal(*rows, sizes[0]).requires_grad_()
    upstream = random.normal(2, 600, sizes[-1])

    def results(outputs):
        return outputs, *torch.autograd.grad(outputs, (network.flat, inputs), upstream)

    pairs = zip(results(network(inputs)), results(plain(network, inputs)), strict=True)
    for actual, expected in pairs:
        assert relative_error(actual, expected) < TOLERANCES[dtype] * (len(sizes) - 2)


@pytest.mark.parametrize("sizes", SHAPES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@torch.no_grad()
def test_chunked_inference_with_a_ragged_end(random, sizes, dtype):
    network = MLP(sizes, 2, dtype, random)
    network.weights.mul_(1.5)
    inputs = random.normal(mlp.BLOCK_ROWS + 3, sizes[0])
    assert relative_error(network(inputs), plain(network, inputs)) < TOLERANCES[dtype] / 5


def test_bfloat16_keeps_small_differences_between_large_values(random):
    network = MLP((3, 32, 1), 1, torch.bfloat16, random)
    network.layers[0][-1][1].fill_(1000)
    inputs = random.normal(3000, 3)
    with torch.no_grad():
        torch.testing.assert_close(network(inputs), plain(network, inputs), atol=0.02, rtol=0)


def test_frozen_pass_reaches_only_the_inputs(random):
    network = MLP((4, 8, 1), 2, torch.float32, random)
    inputs = random.normal(5, 4).requires_grad_()
    network(inputs, frozen=True).sum().backward()
    assert network.flat.grad is None
    (expected,) = torch.autograd.grad(plain(network, inputs).sum(), inputs)
    torch.testing.assert_close(inputs.grad, expected)


def test_two_passes_in_one_loss(random):
    network = MLP((4, 8, 8, 1), 2, torch.float32, random)
    first, second = random.normal(2, 5, 4)
    losses = network(first) * network(second), plain(network, first) * plain(network, second)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), network.flat) for loss in losses))


def test_adam_matches_torch(random):
    ours = random.normal(20).requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    optimizer, reference = Adam(ours, 0.1), torch.optim.Adam([theirs], 0.1)
    for _ in range(5):
        optimizer.minimise(ours.pow(4).sum())
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)

"""The ensemble MLP and Adam, against plain torch."""

import pytest
import torch
from torch.nn import functional

from rbtool.models.networks import MLP, relu
from rbtool.models.optimizers import Adam

SIZES = [(5, 7, 3), (23, 64, 48, 32, 1)]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.1}


def make_mlp(sizes, members=2, **options):
    network = MLP(sizes, members, **options)
    network.initialise(torch.Generator().manual_seed(0))
    return network


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def plain(network, inputs):
    """Run each member in float32, reading the weights as docs/formats.md lays them out."""
    outputs, start = [], 0
    for member in range(network.members):
        values = inputs[member] if inputs.dim() == 3 else inputs
        for depth, width in enumerate(network.sizes[1:]):
            values = network.activation(values) if depth else values
            middle = start + width * values.shape[1]
            weight, bias = network.flat[start:middle], network.flat[middle : middle + width]
            values, start = functional.linear(values, weight.view(width, -1), bias), middle + width
        outputs.append(values)
    return torch.stack(outputs)


def relative_error(actual, expected):
    assert actual.dtype == torch.float32
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("activation", [relu, functional.silu])
@pytest.mark.parametrize("rows", [(300,), (2, 300)], ids=["shared inputs", "own inputs"])
def test_outputs_and_gradients(dtype, activation, rows):
    network = make_mlp((5, 32, 32, 3), dtype=dtype, activation=activation)
    inputs, upstream = normal(*rows, 5).requires_grad_(), normal(2, 300, 3)

    def results(outputs):
        return outputs, *torch.autograd.grad(outputs, (network.flat, inputs), upstream)

    pairs = zip(results(network(inputs)), results(plain(network, inputs)), strict=True)
    assert all(relative_error(actual, expected) < TOLERANCES[dtype] for actual, expected in pairs)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_written_out_backward_pass_matches_autograd(sizes, dtype):
    network = make_mlp(sizes, members=3, dtype=dtype)
    inputs, upstream = normal(3, 100, sizes[0]), normal(3, 100, sizes[-1])
    _, trace = network.forward_pass(inputs)
    # Where the inputs need a gradient too, autograd goes through each layer itself.
    (expected,) = torch.autograd.grad(network(inputs.requires_grad_()), network.flat, upstream)
    assert relative_error(network.backward_pass(trace, upstream), expected) < TOLERANCES[dtype] / 5


def test_two_passes_in_one_loss():
    network, (first, second) = make_mlp((4, 8, 8, 1)), normal(2, 5, 4)
    losses = network(first) * network(second), plain(network, first) * plain(network, second)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), network.flat) for loss in losses))


@pytest.mark.parametrize("dtype", TOLERANCES)
@torch.no_grad()
def test_many_rows_with_a_ragged_end(dtype):
    network, inputs = make_mlp(SIZES[1], dtype=dtype), normal(5003, 23)
    assert relative_error(network(inputs), plain(network, inputs)) < TOLERANCES[dtype] / 5


@torch.no_grad()
def test_bfloat16_keeps_small_differences_between_large_values():
    network, inputs = make_mlp((3, 32, 1), dtype=torch.bfloat16), normal(3000, 3)
    network.layers[-1][1].fill_(1000)
    torch.testing.assert_close(network(inputs), plain(network, inputs), atol=0.02, rtol=0)


def test_a_frozen_pass_reaches_only_the_inputs():
    network, inputs = make_mlp((4, 8, 1)), normal(5, 4).requires_grad_()
    network(inputs, frozen=True).sum().backward()
    assert network.flat.grad is None
    (expected,) = torch.autograd.grad(plain(network, inputs).sum(), inputs)
    torch.testing.assert_close(inputs.grad, expected)


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_adam_matches_torch(decay):
    ours, theirs = (normal(20).requires_grad_() for _ in range(2))
    optimizer, reference = (
        Adam(ours, 0.1, decay),
        torch.optim.AdamW([theirs], 0.1, weight_decay=decay),
    )
    for _ in range(5):
        optimizer.minimise(ours.pow(4).sum())
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)

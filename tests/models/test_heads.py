"""Encoding, choosing and sampling each kind of action."""

from math import atanh, log, pi, tanh

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from pytest import approx

from rbtool.data.spaces import leaf_spaces, leaf_value, nest_value
from rbtool.errors import InputError
from rbtool.models.heads import action_head

SPACES = [
    Discrete(3, start=-1),
    Box(-0.1, 0.3, (2, 2), np.float64),
    MultiDiscrete([[2, 3], [4, 1]], np.int32, start=[[0, -1], [5, 2]]),
    MultiDiscrete([3]),
    MultiBinary(3),
    Tuple([Box(0, 1, (2,)), Dict(on=MultiBinary([1, 2]), gear=Discrete(3)), Box(2, 3, ())]),
]
SETPOINT_AND_PUMP = Tuple([Box(60, 90, (2,)), Discrete(2, start=5)])


@pytest.mark.parametrize("space", SPACES)
def test_samples_fit_the_space_and_have_the_log_probability_that_they_came_with(space):
    head, generator = action_head(space), torch.Generator().manual_seed(0)
    outputs = 0.3 * torch.randn(8, head.distribution_size, generator=generator) - 0.5
    encoded, log_prob = head.sample(outputs, torch.randn(8, head.size, generator=generator))
    actions = head.decode(encoded)
    leaves = {key: leaf_value(actions, key).numpy() for key in leaf_spaces(space)}
    for key, leaf in leaf_spaces(space).items():
        assert (leaves[key].shape, leaves[key].dtype) == ((8, *leaf.shape), leaf.dtype)
    for row in range(8):
        assert nest_value(space, {key: one[row, ...] for key, one in leaves.items()}) in space
    torch.testing.assert_close(head.encode(actions), encoded)
    torch.testing.assert_close(head.log_prob(outputs, encoded), log_prob, atol=1e-3, rtol=0)


def test_box_actions_map_to_and_from_the_unit_range():
    head = action_head(Box(np.float32([0, 3]), np.float32([100, 3])))
    assert head.encode(torch.tensor([[75.0, 3.0], [120.0, 3.0]])).tolist() == [[0.5, 0], [1, 0]]
    assert head(torch.tensor([[atanh(0.4), 1.0]]))[0].tolist() == approx([70, 3])


def test_box_log_density_sums_dimensions_and_stays_finite_at_the_bounds():
    head, outputs = action_head(Box(-1, 1, (2,))), torch.tensor([[0.5, 1.0, 0.0, log(2)]])
    _, log_density = head.sample(outputs, torch.tensor([[1.0, 0.0]]))
    squashing = log(1 - tanh(1.5) ** 2) + log(1 - tanh(1) ** 2)
    assert log_density.item() == approx(-0.5 - log(2 * pi) - log(2) - squashing, abs=1e-5)
    assert head.log_prob(outputs, torch.tensor([[1.0, -1.0]])).isfinite().all()
    assert head.sample(outputs, torch.tensor([[100.0, -100.0]]))[1].isfinite().all()


def test_discrete_samples_follow_the_softmax_of_the_allowed_actions():
    logits, mask = torch.tensor([[log(1), 9.0, log(3)]]), torch.tensor([[True, False, True]])
    noise = torch.randn(4000, 1, 3, generator=torch.Generator().manual_seed(0))
    encoded, _ = action_head(Discrete(3)).sample(logits, noise, mask)
    assert (encoded.flatten().bincount() / 4000).tolist() == approx([0.25, 0, 0.75], abs=0.02)


def test_a_mixed_action_has_its_choices_one_hot_and_then_its_amounts():
    head = action_head(SETPOINT_AND_PUMP)
    encoded = head.encode((torch.tensor([[60.0, 82.5]]), torch.tensor([6])))
    assert encoded.tolist() == [[0, 1, -1, 0.5]]
    assert (head.choices, head.amounts, head.distribution_size) == ([slice(0, 2)], slice(2, 4), 6)
    assert head.log_volume == approx(log(2 * 2 * 2))
    setpoint, pump = head(torch.tensor([[3.0, 1.0, 0.0, atanh(0.2)]]))
    assert (setpoint[0].tolist(), pump.tolist()) == (approx([75, 78]), [5])
    assert head.nearest(torch.tensor([[-0.5, -0.25, 0.5, -1]])).tolist() == [[0, 1, 0.5, -1]]


def test_a_mixed_head_adds_its_parts_log_probabilities_and_averages_their_losses():
    head, encoded = action_head(SETPOINT_AND_PUMP), torch.tensor([[0, 1, 0, 0.5]])
    outputs = torch.tensor([[0, log(3), 0, 0, log(2), 0]])
    gaussians = -log(2 * pi) - log(2) - atanh(0.5) ** 2 / 2 - log(1 - 0.5**2)
    assert head.log_prob(outputs, encoded).item() == approx(log(0.75) + gaussians)
    centres = outputs[:, :4]
    assert head.log_prob_of_choices(centres, encoded).item() == approx(log(0.75))
    assert head.cloning_loss(centres, encoded).item() == approx((-log(0.75) + 0.25) / 3)
    absolute = head.cloning_loss(centres, encoded, absolute=True)
    assert absolute.item() == approx((-log(0.75) + 0.5 - 0.05) / 3)
    divergence = 0.25 * log(0.5) + 0.75 * log(1.5)
    others = torch.tensor([[0, 0, atanh(0.5), 0]])
    assert head.departure(centres, others).item() == approx((divergence + 0.25) / 3)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict(word=Text(3)), "cannot act in a Text space"),
        (Dict(), "empty"),
        (Tuple([Discrete(2), Box(0, np.inf)]), "finite bounds"),
    ],
)
def test_a_part_that_no_agent_can_give_is_refused(space, message):
    with pytest.raises(InputError, match=message):
        action_head(space)

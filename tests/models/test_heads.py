"""Encoding, choosing and sampling each kind of action."""

from math import atanh, log, pi, tanh

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pytest import approx

from rbtool.models.heads import action_head


@pytest.mark.parametrize("space", [Discrete(3, start=-1), Box(-0.1, 0.3, (2, 2), np.float64)])
def test_samples_fit_the_space_and_have_the_log_probability_that_they_came_with(space):
    head, generator = action_head(space), torch.Generator().manual_seed(0)
    outputs = 0.3 * torch.randn(8, head.distribution_size, generator=generator) - 0.5
    encoded, log_prob = head.sample(outputs, torch.randn(8, head.size, generator=generator))
    actions = head.decode(encoded)
    assert all(space.contains(action) for action in actions.numpy())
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

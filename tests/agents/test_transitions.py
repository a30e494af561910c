"""Priority weights, TD errors and n-step rows, on every path that an update can take."""

from math import exp, log, tanh

import pytest
import torch
from pytest import approx

from rbtool.agents.cql import CQL
from tests.agents.support import continuous_agent, critic_loss, discrete_agent, make_batch


class ThroughAutograd(CQL):
    def critic_loss(self, batch):
        return super().critic_loss(batch)


# Each path: its agent, an action, the critics' mean Q(1, action), and the value of s' = 2.
PATHS = {
    "closed form": (discrete_agent, {}, 1, 2, 12),
    "autograd": (discrete_agent, {"agent_class": ThroughAutograd}, 1, 2, 12),
    "sampled": (continuous_agent, {}, 0.25, 1.625, 12 + tanh(1)),
    "exact": (continuous_agent, {"penalty_gradient": "exact"}, 0.25, 1.625, 12 + tanh(1)),
}


@pytest.fixture(params=PATHS)
def path(request):
    make_agent, fixed, action, q, next_value = PATHS[request.param]

    def agent(**options):
        return make_agent(**fixed, **options)

    def batch(rewards, priority=None, **flags):
        rows = len(rewards)
        steps = make_batch([1] * rows, [action] * rows, rewards, [2] * rows, **flags)
        return steps if priority is None else steps.set("priority_weight", torch.tensor(priority))

    return agent, batch, q, next_value


def applied_gradient(agent, batch):
    agent.update(batch)
    return agent.core.critic.optimizer.first_moment / 0.1


def test_td_error_ignores_priorities_and_is_zero_for_a_missing_row(path):
    agent, batch, q, next_value = path
    flags = {"terminated": [False, True, False], "missing": [False, True, True]}
    errors = agent().update(batch([3, -4, 3], [0.5, 0.0, 1.0], **flags))["td_error"]
    assert errors.tolist() == approx([3 + 0.9 * next_value - q, q + 4, 0], abs=1e-4)
    assert not errors.is_inference()


@pytest.mark.parametrize("options", [{}, {"lagrange_threshold": 0.5}])
def test_priority_weights_multiply_each_rows_gradient(path, options):
    agent, batch, *_ = path
    first, second = (applied_gradient(agent(**options), batch([r])) for r in (3, -40))
    both = applied_gradient(agent(**options), batch([3, -40], [1.0, 0.25]))
    torch.testing.assert_close(both, (first + 0.25 * second) / 2, rtol=1e-4, atol=1e-4)


def test_priority_weights_multiply_the_td_term_and_the_penalty():
    batch = make_batch([0, 0], [1, 3], [2, 2.5], [1, 1], terminated=[False, True])
    batch["priority_weight"] = torch.tensor([0.5, 0.25])
    logsumexp = log(1 + exp(1) + exp(2) + exp(3))
    rows = 10.4 + 2 * (logsumexp - 1), 0.125 + 2 * (logsumexp - 3)
    total = critic_loss(discrete_agent(huber_delta=1), batch).total
    assert total.item() == approx((0.5 * rows[0] + 0.25 * rows[1]) / 2)


def test_logged_values_do_not_shrink_with_the_priority_weights(path):
    agent, batch, q, _ = path
    assert agent().update(batch([3, 5], [0.1, 0.01]))["q"].item() == approx(q, abs=1e-4)


@pytest.mark.parametrize(
    ("gamma", "shifts"), [(0.9, 2.71), (1, 3), (0, 1), (0.999999, 2.999997)], ids=str
)
def test_n_step_rows_use_their_discount_and_are_shifted_once_a_step(path, gamma, shifts):
    agent, batch, q, next_value = path
    steps = batch([3, 3, 3], discount=[gamma**3, gamma, 0.0], steps=[3, 1, 3])
    errors = agent(gamma=gamma, reward_scale=2, reward_shift=5).update(steps)["td_error"]
    targets = [6 + 5 * shifts + gamma**3 * next_value, 11 + gamma * next_value, 6 + 5 * shifts]
    assert errors.tolist() == approx([target - q for target in targets], abs=1e-4)

"""What the judge learns of a log whose action has a switch beside a setpoint."""

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from rbtool.evaluation.judge.logged_controller import LoggedController
from rbtool.evaluation.judge.support import Support
from rbtool.models.bootstrap import Folds
from rbtool.models.heads import action_head
from rbtool.models.system import SystemSteps

HEAD = action_head(Dict(pump=Discrete(2), setpoint=Box(-1, 1)))


def paired_actions(generator, rows=2000):
    """The pump runs a quarter of the time. The setpoint is then near 0.5, and else near -0.5."""
    runs = (torch.rand(rows, generator=generator) < 0.25).float()
    setpoint = runs - 0.5 + 0.1 * torch.randn(rows, generator=generator)
    return torch.randn(rows, 1, generator=generator), torch.stack([1 - runs, runs, setpoint], 1)


def test_a_combination_that_the_log_lacks_is_untried():
    generator = torch.Generator().manual_seed(0)
    states, actions = paired_actions(generator)
    support = Support(states, actions, generator, amounts=HEAD.amounts)
    tried, untried = torch.tensor([[0, 1, 0.5], [0, 1, -0.5]])
    assert support.untried_share(states[:200], tried.expand(200, -1)) < 0.02
    assert support.untried_share(states[:200], untried.expand(200, -1)) > 0.9


@pytest.mark.slow
def test_the_logged_controller_draws_the_parts_that_went_together():
    generator = torch.Generator().manual_seed(0)
    states, actions = paired_actions(generator)
    zeros, rows = torch.zeros(len(states)), torch.arange(len(states))
    steps = SystemSteps(
        state=states.double(),
        action=actions,
        reward=zeros,
        successor=states.roll(-1, 0).double(),
        terminated=zeros > 0,
        is_first=rows == 0,
        weight=zeros + 1,
        time=zeros,
    )
    controller = LoggedController(steps, HEAD, Folds.draw(rows // 50, 2, generator), generator)
    controller.learn(300, lambda done, total: None)
    with torch.no_grad():
        drawn = controller.driver(rows.view(2, -1), generator)(steps.state.view(2, -1, 1))
    _, runs, setpoint = drawn.flatten(0, 1).T
    assert runs.mean().item() == pytest.approx(0.25, abs=0.05)
    assert ((setpoint > 0) == (runs > 0)).float().mean() > 0.95

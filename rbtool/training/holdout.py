"""How an agent does on steps that it is never trained on."""

import copy

import torch
from gymnasium import spaces
from tensordict import TensorDict

from rbtool.agents.base import Agent
from rbtool.data.steps import ACTION, MISSING, TERMINATED
from rbtool.training.batches import TD_ERROR

ROWS = 2048
AGREEING_GAP = 0.1
"""Continuous actions agree where each is within this share of its range."""


def holdout_scores(agent: Agent, batch: TensorDict) -> dict[str, float]:
    policy = agent.policy
    with torch.no_grad():
        leaves = policy.signature.leaves_in(batch)
        chosen = policy.actions.encode(policy.act(leaves, policy.signature.mask_in(batch)))
    logged = policy.actions.encode(batch.get(ACTION))
    if isinstance(policy.action_space, spaces.Discrete):
        scores = {"holdout_action_agreement": (chosen == logged).float().mean()}
    else:
        gaps = (chosen - logged).abs() / 2
        agree = gaps.amax(dim=1) <= AGREEING_GAP
        scores = {
            "holdout_action_agreement": agree.float().mean(),
            "holdout_action_gap": gaps.mean(),
        }
    if "reward" in getattr(agent, "needs", ("reward",)):
        # An update reports its errors before it learns. A copy takes that step, for any agent.
        errors = copy.deepcopy(agent).update(batch).get(TD_ERROR)
        lost = batch.get(MISSING, None)
        usable = len(batch) - (0 if lost is None else int((lost & ~batch.get(TERMINATED)).sum()))
        if errors is not None and usable:
            scores["holdout_td_error"] = errors.sum() / usable
    return {name: float(score) for name, score in scores.items()}

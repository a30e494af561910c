"""Runs with chosen scores, as `evaluate` hands them to a comparison."""

from rbtool.data.metadata import EnvRecipe
from rbtool.evaluation.comparison import Comparison, ScoredRun


def seeds(agent, scores, env="A-v0", *, config=None, metrics=None, success=None, **report):
    """Return a run for each score. With no `env`, the scores are estimates from data."""
    runs = []
    for seed, score in enumerate(scores):
        found = {"run": f"{agent}/{env}/{seed}", "checkpoint": "final", **report}
        if env is None:
            found |= {"data": "logs/plant.csv", "estimate": {"value": score, "verdict": "better"}}
        else:
            found |= {"env": EnvRecipe(env).to_json(), "episodes": 5, "return": {"mean": score}}
        if success:
            found["success_rate"] = success[seed]
        settings = {"env.id": env, "agent._target_": agent, **(config or {})}
        runs.append(ScoredRun(found, settings, seed, agent, (), metrics[seed] if metrics else ()))
    return runs


def compared(*groups):
    """Return the comparison of some lists of runs, and what `evaluate` would return for it."""
    runs = [run for group in groups for run in group]
    comparison = Comparison(runs)
    return comparison, {"runs": [run.report for run in runs], **comparison.to_json()}

"""One trial: a system's log, policies from bad to good, and their verdicts beside the truth."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from gymnasium import spaces

import rbtool
from rbtool.models.networks import Layer
from rbtool.models.policy_file import save_policy
from scripts.proving_ground.system import GAMMA, Lookup, Recording, Rule, System

TRAINED_UPDATES = 1500


def run_trial(recording: Recording, folder: Path) -> dict[str, Any]:
    """Judge the system's rules, and a policy that is trained on its log, all on defaults."""
    system = recording.system
    log, schema = write_log(recording, folder)
    files = {name: folder / f"{name}.safetensors" for name in system.rules()}
    for name, rule in system.rules().items():
        policy = as_policy(system, rule)
        save_policy(policy, files[name], policy.metadata)
    files["trained"] = _train(system, log, schema, folder / "trained")

    start = time.perf_counter()
    reports = rbtool.evaluate(*files.values(), data=log, schema=schema, gamma=GAMMA)["runs"]
    seconds = time.perf_counter() - start
    starts = reports[0]["estimate"]["starts"]
    policies = {
        name: {
            "truth": recording.true_value(rbtool.load_policy(file), starts),
            "estimate": report["estimate"],
        }
        for (name, file), report in zip(files.items(), reports, strict=True)
    }
    return {
        "rows": system.rows,
        "is_fair": bool(system.is_fair),
        "seconds": seconds,
        "logged_truth": recording.true_value(None, starts),
        "policies": policies,
    }


def write_log(recording: Recording, folder: Path) -> tuple[Path, Path]:
    """Write the log and its schema, which are all that rbtool may see of the system."""
    folder.mkdir(parents=True, exist_ok=True)
    log, schema = folder / "log.csv", folder / "schema.yaml"
    recording.table.to_csv(log, index=False)
    schema.write_text(yaml.safe_dump(recording.system.schema()))
    return log, schema


def as_policy(system: System, rule: Rule | Lookup) -> rbtool.Policy:
    """Return a rule as an rbtool policy with one hidden layer."""
    layers = _lookup_layers(system, rule) if isinstance(rule, Lookup) else _affine_layers(rule)
    observations = spaces.Box(-np.inf, np.inf, (len(system.columns),), np.float32)
    policy = rbtool.Policy(observations, system.action_space, [len(layers[0][1])])
    policy.load_layers(layers)
    policy.metadata = {"observation_names": list(system.columns), "action_names": [system.action]}
    return policy


def _affine_layers(rule: Rule) -> list[Layer]:
    """Return layers that give x as relu(x) - relu(-x)."""
    weight, bias = (torch.tensor(values, dtype=torch.float32) for values in rule)
    identity = torch.eye(len(bias))
    both_signs = torch.cat([weight, -weight]), torch.cat([bias, -bias])
    return [both_signs, (torch.cat([identity, -identity], 1), torch.zeros(len(bias)))]


def _lookup_layers(system: System, rule: Lookup) -> list[Layer]:
    """Return layers that join the states' one-hot actions by straight lines."""
    scores = np.eye(system.action_space.n)[rule.actions]
    bends = np.diff(scores, n=2, axis=0, prepend=np.zeros_like(scores[:2]))
    ramps = torch.ones(len(scores), 1), 1.0 - torch.arange(len(scores))
    return [ramps, (torch.tensor(bends.T), torch.zeros(scores.shape[1]))]


def _train(system: System, log: Path, schema: Path, out: Path) -> Path:
    """Train a policy. Unlike a rule, it seeks out whatever misleads in the log."""
    agent = "cql" if isinstance(system.action_space, spaces.Discrete) else "td3_bc"
    keys = {"agent.hidden_sizes": [64, 64], "train.steps": TRAINED_UPDATES, "overwrite": True}
    return rbtool.train(f"agent={agent}", keys, data=log, schema=schema, out=out).out

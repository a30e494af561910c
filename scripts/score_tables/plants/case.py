"""What every system of the suite offers: its files, and the true score of any controller."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import yaml

import rbtool

Actor: TypeAlias = Callable[[np.ndarray], Any]
"""Controls several runs side by side, from their start, and remembers what it needs.

It takes [runs, columns] in the log's units. It gives [runs, actions], a choice as its number, or
a mixed action as a dict of such parts.
"""

# These seed the disturbances, which differ between the log, the tuning and the scoring.
LOGGING, TUNING, SCORING = range(3)


class Outcome(NamedTuple):
    """How a controller did in each of the runs."""

    scores: np.ndarray
    breaks: np.ndarray | None = None
    """The share of steps that broke the limit, if there is one."""


class Case(ABC):
    """A true system with the controller that logged it. All that is drawn follows from the seed."""

    columns: tuple[str, ...]
    """The names of the observation's values."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    @abstractmethod
    def write_log(self, folder: Path) -> Path:
        """Write what the plant would export, and return the file or folder to train on."""

    @abstractmethod
    def schema(self) -> dict[str, Any]:
        """Return what the system's engineer would write about the log."""

    @abstractmethod
    def run(self, actor: Actor | None) -> Outcome:
        """Score an actor, or with None the logged controller, always on the same disturbances."""

    @abstractmethod
    def reference_actor(self) -> Actor:
        """Return a good controller that was designed with knowledge of the true system."""

    def baselines(self) -> dict[str, Outcome]:
        """Return the outcomes of any other controllers that help to read a score, by name."""
        return {}

    @cached_property
    def logged(self) -> Outcome:
        return self.run(None)

    @cached_property
    def reference(self) -> Outcome:
        return self.run(self.reference_actor())

    def write(self, folder: Path | str) -> tuple[Path, Path]:
        """Write the log and its schema, which are all that rbtool may see of the system."""
        schema = Path(folder) / "schema.yaml"
        schema.parent.mkdir(parents=True, exist_ok=True)
        schema.write_text(yaml.safe_dump(self.schema(), sort_keys=False))
        return self.write_log(schema.parent), schema

    def score(self, policy: rbtool.Policy | Path | str) -> dict[str, Any]:
        """Return the `figures` of a policy, a run's folder or an ONNX file."""
        if not isinstance(policy, rbtool.Policy):
            is_export = Path(policy).suffix == ".onnx"
            policy = Export(policy) if is_export else rbtool.load_policy(policy)
        names = tuple(policy.metadata["observation_names"])
        if names != self.columns:
            raise ValueError(f"The policy reads {names}, but the system gives {self.columns}.")
        history = policy.metadata.get("history") if isinstance(policy, Export) else policy.history
        return self.figures(self.run(policy.start())) | {"history": history}

    def figures(self, outcome: Outcome) -> dict[str, Any]:
        """Compare an outcome with the logged controller's.

        `noise` is two standard errors of the `gain`, and `share` is the part of the way from the
        logged controller to the reference.
        """
        gains = outcome.scores - self.logged.scores
        return {
            "score": float(outcome.scores.mean()),
            "gain": float(gains.mean()),
            "noise": float(2 * gains.std(ddof=1) / np.sqrt(len(gains))),
            "share": float(gains.mean() / (self.reference.scores - self.logged.scores).mean()),
            "breaks": None if outcome.breaks is None else float(outcome.breaks.mean()),
        }

    def rng(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose])


class Export:
    """An ONNX file in onnxruntime, run by its own metadata as a plant's program would run it."""

    def __init__(self, file: Path | str) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file, options)
        properties = self._session.get_modelmeta().custom_metadata_map
        self.metadata = {name: json.loads(text) for name, text in properties.items()}

    def start(self) -> Actor:
        """Begin with an empty memory. Every action is applied, whether it is `familiar` or not."""
        inputs, names, fed = self.metadata["inputs"], list(self.metadata["outputs"]), {}

        def act(observations: np.ndarray) -> Any:
            if "memory" in inputs and not fed:
                memory = inputs["memory"]
                fed["memory"] = np.zeros([len(observations), *memory["shape"]], memory["dtype"])
            fed["observation"] = observations.astype(inputs["observation"]["dtype"])
            outputs = dict(zip(names, self._session.run(names, fed), strict=True))
            if "memory" in inputs:
                fed["memory"] = outputs["next_memory"]
            parts = [name for name in names if name.startswith("action.")]
            return {n.removeprefix("action."): outputs[n] for n in parts} or outputs["action"]

        return act


def tuned(score: Callable[..., float], start: Mapping[str, float]) -> dict[str, float]:
    """Return the positive settings that score best, by scaling one at a time in finer steps."""
    settings, best = dict(start), score(**start)
    for factor in (2, 1.4, 1.15):
        has_moved = True
        while has_moved:
            has_moved = False
            for name in settings:
                for change in (factor, 1 / factor):
                    tried = settings | {name: settings[name] * change}
                    # A setting whose best value is 0 or infinite must not keep the search going.
                    if (found := score(**tried)) > best + 1e-4 * abs(best):
                        settings, best, has_moved = tried, found, True
                        break
    return settings

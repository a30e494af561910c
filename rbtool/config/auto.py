"""The options of `agent=auto`, and the config of each of its candidates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from rbtool.config.groups import AUTO, built_in_options, option_of
from rbtool.config.overrides import key_of
from rbtool.config.schemas import TrainConfig
from rbtool.config.targets import Blueprint, Node
from rbtool.data.metadata import key_at
from rbtool.errors import InputError, nearest
from rbtool.models.history_encoder import HistoryLength
from rbtool.options import Count, OptionError, Options, PositiveOrZero, Range, check
from rbtool.training.buffers import needs_of
from rbtool.training.selection import CLONE

DEFAULT_MINUTES = 10
DEFAULT_HOLDOUT = 0.2
_MOST_EFFORT = 6


@dataclass(frozen=True, kw_only=True)
class Auto(Options):
    """What `agent=auto` names. It is no agent, but a plan by which `train` tries several."""

    gamma: Annotated[float, Range(0, 0.9999)]
    effort: Annotated[float, Range(0, 1000, excludes_low=True)]
    first_share: Annotated[float, Range(0, 1, excludes_low=True)]
    finalists: Count
    overreach_fine: PositiveOrZero
    candidates: dict[Any, Any]
    history: HistoryLength | Literal["auto"] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.candidates.get(CLONE):
            raise OptionError(f"candidates.{CLONE}", "is kept if no other is favoured. Keep it.")
        for name in self.candidates:
            if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
                raise OptionError(f"candidates.{name}", "needs a name of letters, digits and _.")

    @property
    def awaiting_history(self) -> list[str]:
        """The candidates whose history is still to be found from the log."""
        return [
            name
            for name, own in self.candidates.items()
            if isinstance(own, dict) and own.get("history") == self.history == "auto"
        ]


def with_auto_defaults(config: TrainConfig) -> tuple[TrainConfig, Auto]:
    """Refuse the keys that mean nothing to `agent=auto`, and fill in its own defaults."""
    loop = config.train
    refusals = {
        "learns from data alone. Use mode=offline": config.mode != "offline",
        "trains its candidates from the start. Remove init_from": config.init_from,
        "takes no train.steps. Set train.budget, or agent.candidates.NAME.updates": loop.steps,
        "scores only its final policy in an environment. Remove train.eval_every": loop.eval_every,
        "needs held-out steps for its verdict. Raise train.holdout": loop.holdout == 0,
        "resumes with the same candidates. Remove the keys under agent": config.resuming
        and any(key_of(one).startswith("agent") for one in config.resolved.overrides),
    }
    for refusal, applies in refusals.items():
        if applies:
            raise InputError(f"agent=auto {refusal}.")
    defaults = {"train.budget": f"{DEFAULT_MINUTES}min", "train.holdout": DEFAULT_HOLDOUT}
    values = config.resolved.values["train"]
    unset = {key: one for key, one in defaults.items() if values.get(key.split(".")[1]) is None}
    config = config.with_keys(unset)
    if config.agent.get("effort") is None:  # It is recorded, so resuming with more time keeps it.
        assert config.train.budget is not None
        effort = min(max(config.train.budget / (60 * DEFAULT_MINUTES), 1), _MOST_EFFORT)
        config = config.with_keys({"agent.effort": effort})
    try:
        auto = Auto.from_keys({key: one for key, one in config.agent.items() if key != "_target_"})
    except OptionError as error:
        raise error.under("agent") from None
    return config, auto


def with_histories(
    config: TrainConfig, auto: Auto, histories: Mapping[str, int | None]
) -> tuple[TrainConfig, Auto]:
    """Give these candidates their histories. The run records them, and resumes with them."""
    found = {name: auto.candidates[name] | {"history": one} for name, one in histories.items()}
    auto = replace(auto, candidates=auto.candidates | found)
    return config.with_keys({"agent.candidates": auto.candidates}), auto


def candidate_configs(config: TrainConfig, auto: Auto) -> dict[str, TrainConfig]:
    """Return the config of an ordinary run for each candidate, with the clone first."""
    names = dict.fromkeys([CLONE, *auto.candidates])
    return {
        name: _candidate_config(config, auto, name)
        for name in names
        if auto.candidates[name] is not None
    }


def _candidate_config(config: TrainConfig, auto: Auto, name: str) -> TrainConfig:
    key = f"agent.candidates.{name}"
    own: Node = check(key, auto.candidates[name], dict[Any, Any])
    updates = check(f"{key}.updates", own.pop("updates", None), Count)
    if "gamma" in own:
        raise InputError(f"Candidates share one discount. Remove {key}.gamma, and set agent.gamma.")
    if own.get("history") == "auto":
        del own["history"]
    shared = {"history": auto.history} if isinstance(auto.history, int) else {}
    node = _agent_node(key, shared | own)
    try:
        agent = Blueprint("agent", node)
    except InputError as error:
        raise InputError(str(error).replace("agent.", f"{key}.")) from None
    changes = {
        "agent": node | {"gamma": auto.gamma},
        "logger": built_in_options("logger")["csv"],
        "train.steps": max(1, round(auto.effort * updates)),
        "train.budget": None,
        "train.eval_every": 0,
        "train.eval_episodes": None,
    }
    overrides = config.resolved.overrides
    if not agent.takes("gamma"):  # It learns no values, and so has neither targets nor TD errors.
        changes |= {"agent": node, "buffer.n_step": None}
        if "sequences" not in needs_of(agent.target):
            changes["sampler"] = built_in_options("sampler")["random"]
            overrides = [*overrides, "sampler=random"]  # This replaces a given buffer's too.
    # An option that came from an environment variable is saved as a reference here too.
    variables = {}
    for place, variable in config.resolved.variables.items():
        if place == ("agent", "candidates", name)[: len(place)]:
            raise InputError(f"All of {key} comes from an environment variable. Give its keys.")
        if place[:3] == ("agent", "candidates", name):
            variables["agent", *place[3:]] = variable
        elif not {place[0], key_at(place)} & {"out", *changes}:
            variables[place] = variable
    resolved = replace(config.resolved.with_keys(changes), variables=variables, overrides=overrides)
    return TrainConfig.of(resolved, trust=config.trust)


def _agent_node(key: str, own: Node) -> Node:
    """Lay a candidate's options over those of its built-in agent, or of a class that it names."""
    agents = {name: one for name, one in built_in_options("agent").items() if name != AUTO}
    agent = own.pop("agent", None)
    if "_target_" in own and option_of("agent", own["_target_"]) != AUTO:
        if agent is not None:
            raise InputError(f"{key} has both an agent and a _target_. Set one to null.")
        return own
    if agent is None:
        raise InputError(f"{key} names no agent. Add +{key}.agent=NAME.")
    if str(agent) not in agents:
        raise InputError(f"{key}.agent cannot be '{agent}'. {nearest(str(agent), agents)}")
    return agents[agent] | own

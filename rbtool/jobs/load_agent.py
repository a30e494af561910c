"""`load_agent`: rebuilding a run's agent from its folder alone, to look inside it."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces

from rbtool.agents.loaded import LoadedAgent
from rbtool.config.earlier_runs import NEVER_IMPORTED, NEVER_READ, saved_config
from rbtool.config.groups import AUTO, built_in_keys, option_of
from rbtool.config.resolved import read_reference
from rbtool.config.targets import Blueprint, Node, locate, parameters_of
from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.given import Given, is_missing, short_name
from rbtool.data.metadata import key_at, leaves, replaced
from rbtool.data.spaces import leaf_spaces
from rbtool.data.values import Reference
from rbtool.errors import InputError
from rbtool.models.networks import CPU
from rbtool.models.own_encoder import EncoderOption
from rbtool.models.policy import Policy
from rbtool.models.signature import Task
from rbtool.options import Flag, PathArgument, entry_point
from rbtool.training.module_agent import ModuleAgent
from rbtool.training.run import Run
from rbtool.training.scaling import reward_scaling_of

logger = logging.getLogger(__name__)


@entry_point
def load_agent(
    run: PathArgument,
    agent: type | None = None,
    *,
    encoder: EncoderOption | None = None,
    trust: Flag = False,
) -> LoadedAgent:
    """Load a run's agent onto the CPU, to ask it for values and for samples of its actions.

    It needs neither the run's data nor its environment. For `agent=auto`, it is the winner.

    Args:
        run: A run's folder.
        agent: The class that the run was trained with, if that is your own.
        encoder: The encoder that it was given, if any. The run's weights replace those it has.
        trust: Import the code, and read the environment variables, that the run's agent names,
            and load a network that could be saved only as a pickle.
    """
    if agent is not None and not callable(agent):
        raise InputError(f"agent must be the class that the run was trained with, not {agent!r}.")
    named = Run(Path(run).expanduser())
    if named.path.is_file():
        raise InputError(
            f"{named} is a file, and an agent needs its whole run. Name the run's folder, or read "
            "a policy file with rbtool.load_policy."
        )
    policy = named.policy(trust=trust)
    source = _winner(named) if option_of("agent", _agent_node(named)["_target_"]) == AUTO else named
    node = _trusted(_agent_node(source), agent, encoder, source, trust)
    agent_class = agent or locate(node["_target_"], "agent")
    name = str(policy.metadata.get("agent", node["_target_"]))
    if isinstance(agent_class, type) and not {"values_of", "draw_actions"} & set(dir(agent_class)):
        return LoadedAgent(policy, None, name)
    with torch.random.fork_rng(()):
        return LoadedAgent(policy, _restored(source, agent_class, node, policy), name)


def _agent_node(run: Run) -> Node:
    match saved_config(run.path):
        case {"agent": {"_target_": str()} as node}:
            return dict(node)
    raise InputError(f"{run} is not a training run, since its config names no agent.")


def _winner(run: Run) -> Run:
    """Return the run of the candidate that `agent=auto` kept."""
    with suppress(OSError, *DECODING_ERRORS):
        winner = json.loads(run.selection_file.read_bytes())["winner"]
        return {one.path.name: one for one in run.candidates}[winner]
    raise InputError(
        f"{run} chose among several agents, and the winner's own run is not in its folder. "
        "rbtool.load_policy still reads its policy."
    )


def _trusted(node: Node, given: type | None, encoder: Any, run: Run, trust: bool) -> Node:
    """Return a saved agent's keys with their variables read, or refuse what needs trust."""
    if encoder is not None:
        if not node.get("encoder"):
            raise InputError(f"{run} was trained without an encoder. Leave it out.")
        return _trusted(node | {"encoder": None}, given, None, run, trust) | {"encoder": encoder}
    variables = {}
    for place, value in leaves(node):
        key, is_own_class = key_at(("agent", *place)), place == ("_target_",)
        if is_own_class and (given or option_of("agent", value)):
            continue
        if isinstance(value, Reference) and trust:
            variables[place] = read_reference(value, key)
        elif isinstance(value, Reference):
            raise InputError(
                f"{run} takes {key} from {value}, and {NEVER_READ}. If you trust it, pass "
                "trust=True."
            )
        elif place == ("encoder", "_target_") and (is_missing(value) or not trust):
            other_way = "" if is_missing(value) else ", or trust=True to import it"
            raise InputError(
                f"{run} has the encoder {short_name(value)}. Pass it as `encoder`{other_way}."
            )
        elif is_own_class and is_missing(value):
            raise InputError(f"{run} was trained with {short_name(value)}. Pass it as `agent`.")
        elif place[-1] == "_target_" and not trust:
            other_way = ", or pass the class as `agent`" if is_own_class else ""
            raise InputError(
                f"{run} was trained with {value}, and {NEVER_IMPORTED}. If you trust it, pass "
                f"trust=True{other_way}."
            )
    return dict(replaced(node, variables))


def _restored(run: Run, agent_class: Any, node: Node, policy: Policy) -> Any:
    """Build the agent, and give it the checkpoint's state and the policy that was shipped."""
    checkpoint = run.checkpoint()
    parameters, takes_others = parameters_of(agent_class)
    if checkpoint.version == 1 and not takes_others:
        # Release 0.1.0 saved the built-in option's keys even where a class took none of them.
        unused = built_in_keys("agent") - {"_target_", *parameters}
        node = {key: value for key, value in node.items() if key not in unused}
    seed, target = saved_config(run.path).get("seed"), Given.of(node["_target_"], agent_class)
    task = _task_of(policy, seed if isinstance(seed, int) else 0)
    agent = Blueprint("agent", node | {"_target_": target}).build(task)
    trained: Any = agent if isinstance(agent.policy, Policy) else ModuleAgent(agent, task)
    checkpoint.restore(trained, as_new_run=False)
    if trained is agent and not agent.policy.own_encoder:  # A saved encoder is only a trace.
        # A candidate of agent=auto may have trained on after the judge last saw it.
        agent.policy.load_state_dict(policy.state_dict())
    trained.policy.metadata = policy.metadata
    for part in (agent, *vars(agent).values()):
        if isinstance(part, torch.nn.Module):
            part.eval()
    if units := reward_scaling_of(agent):
        units.keep_scale_of(checkpoint.state["agent"].get("reward_scaling", {}))
        if not units.can_undo_shift:
            logger.warning(
                f"The values of {run} are those of its rewards plus agent.reward_shift. That adds "
                "more to a longer episode, so it cannot be undone where episodes may terminate."
            )
    return agent


def _task_of(policy: Policy, seed: int) -> Task:
    """Return the task that a policy was trained on, without the data."""
    leaves_of, facts = leaf_spaces(policy.observation_space), policy.metadata
    returns = facts.get("data_return") or {}
    best, worst = returns.get("max"), returns.get("min")
    return Task(
        observation_space=policy.observation_space,
        action_space=policy.action_space,
        observation_stats={
            key: (mean.reshape(leaves_of[key].shape), scale.reshape(leaves_of[key].shape))
            for key, (mean, scale) in policy.encoder.leaf_scalings().items()
            if isinstance(leaves_of[key], spaces.Box)
        },
        device=CPU,
        precision="float32",
        seed=seed,
        takes_mask=policy.takes_mask,
        return_range=None if best is None or worst is None else best - worst,
        from_scratch=facts.get("mode") == "online",
        max_change=policy.max_change,
        categories=policy.categories,
    )

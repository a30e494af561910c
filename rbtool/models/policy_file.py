"""A policy as one safetensors file, which docs/formats.md specifies.

Saving and loading come first. Then come the checks on a file's content, some of which checkpoints
share, and the check that a saved policy will act as the live one does. Last comes the other kind
of policy, whose network is a user's module.
"""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor
from typing_extensions import TypedDict

from rbtool.data.damage import MalformedError, SavedCount, before_saving, expect
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import RUN_FILE
from rbtool.data.spaces import (
    Space,
    expect_space,
    leaf_spaces,
    nest_value,
    space_from_json,
    space_to_json,
)
from rbtool.data.steps import OBSERVATION, dotted
from rbtool.errors import InputError, nearest
from rbtool.models.change_limit import MaxChange
from rbtool.models.heads import BoxHead, DiscreteHead, MixedHead
from rbtool.models.history_encoder import HistoryLength
from rbtool.models.module_policy import ModulePolicy
from rbtool.models.one_hot import CategoryCodes
from rbtool.models.own_encoder import OwnEncoder, trial_features
from rbtool.models.policy import Policy
from rbtool.models.run_facts import expect_policy_metadata
from rbtool.models.saved_module import SavedModule, load_module, results_of, save_module
from rbtool.models.signature import Recall, Signature
from rbtool.models.tensor_file import OtherKindError, TensorFormat
from rbtool.options import Flag, PathArgument, Range, entry_point
from rbtool.wording import argument, resuming

logger = logging.getLogger(__name__)

Which: TypeAlias = Literal["final", "best"]
POLICY_FILES = {"final": "policy-final.safetensors", "best": "policy-best.safetensors"}
POLICY = TensorFormat("policy", version=2)
_EXTRAS = ("history", "max_change", "categories")
_OUTPUTS = {DiscreteHead: "argmax", BoxHead: "tanh", MixedHead: "mixed"}
_NETWORK = "network."
"""The prefix of a user's network's tensors."""
_OWN_ENCODER = "own_encoder."


class _SavedArchitecture(TypedDict):
    hidden_sizes: list[SavedCount]
    takes_mask: bool
    history: NotRequired[HistoryLength]
    max_change: NotRequired[MaxChange]
    categories: NotRequired[CategoryCodes]
    network: NotRequired[dict[str, Any]]


class _SavedModuleArchitecture(TypedDict):
    takes_mask: bool
    max_change: NotRequired[MaxChange]
    categories: NotRequired[CategoryCodes]
    memory_size: Annotated[int, Range(0, 25_000_000)]
    last_action: bool
    last_reward: bool
    is_random: bool
    network: dict[str, Any]


def save_policy(policy: Policy, path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
    """Replace `path` atomically, unless the file would act otherwise than `policy` does.

    `metadata` must be strict JSON.
    """
    header: dict[str, Any] = {
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
    }
    with before_saving("The policy"):
        expect_space(header["observation_space"])
        expect_policy_metadata(metadata)
        _expect_usable(dict(policy.named_parameters()) | policy.encoder.state_dict())
    architecture, tensors = _content(policy)
    POLICY.write(Path(path), header | {"architecture": architecture, "metadata": metadata}, tensors)


@entry_point
def load_policy(
    path: PathArgument, checkpoint: Which | None = None, *, trust: Flag = False
) -> Policy:
    """Read a policy file, or a run's policy, onto the CPU. No code is run from it unasked.

    Args:
        checkpoint: Which of a run's policies to read. The default is the final one.
        trust: Load a network that could be saved only as a pickle, which runs code.
    """
    file = _locate(Path(path).expanduser(), checkpoint)
    with POLICY.reading(file) as (header, tensors):
        if header["architecture"]["type"] == "module":
            policy = _module_policy(header, tensors, file, trust)
        else:
            policy = _mlp_policy(header, tensors, file, trust)
        expect_policy_metadata(header["metadata"])
        policy.metadata = header["metadata"]
        _expect_stacked(policy)
        _expect_ranges(policy)
        _expect_labels(policy)
    if checkpoint not in (None, held := policy.metadata.get("checkpoint", "final")):
        raise InputError(f"{file} holds a {held} policy. For the {checkpoint} one, name its run.")
    return policy


def policy_metadata(file: Path) -> dict[str, Any]:
    """Read the facts in a policy file, without its network."""
    with POLICY.reading(file) as (header, _):
        expect_policy_metadata(header["metadata"])
        return header["metadata"]


def load_weights(policy: Policy, tensors: Mapping[str, Tensor]) -> None:
    _expect_usable(tensors)
    policy.load_state_dict(tensors)
    _expect_usable(policy.state_dict())  # A wider value may have overflowed.


def _content(policy: Policy) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a file's architecture and tensors, or raise if those would act otherwise."""
    if isinstance(policy, ModulePolicy):
        return _module_content(policy)
    architecture, tensors = _architecture(policy), _as_loaded(policy).state_dict()
    if policy.own_encoder is None:
        return architecture, tensors
    saved = save_module(policy.own_encoder.network, trial_features(policy.signature))
    tensors = _without(_OWN_ENCODER, tensors) | _tensors_of(saved)
    return architecture | {"network": saved.description}, tensors


def _mlp_policy(
    header: Mapping[str, Any], tensors: Mapping[str, Tensor], file: Path, trust: bool
) -> Policy:
    architecture = header["architecture"]
    policy = _declared_policy(header, tensors) if architecture["type"] == "mlp" else None
    if policy is None or _without("network", architecture) != _architecture(policy):
        raise OtherKindError(
            f"{file} holds a kind of network that this rbtool lacks. Upgrade rbtool."
        )
    if "network" in architecture:
        _expect_usable(tensors)
        network = load_module(_saved_network(architecture, tensors), file, trust)
        policy.use_encoder(encoder := OwnEncoder(network, policy.signature))
        tensors = _without(_NETWORK, tensors) | encoder.state_dict(prefix=_OWN_ENCODER)
    load_weights(policy, tensors)
    return policy


def _architecture(policy: Policy) -> dict[str, Any]:
    return {
        "type": "mlp",
        "images": [image.to_json() for image in policy.encoder.vision.images],
        "hidden_sizes": list(policy.hidden_sizes),
        "activation": "relu",
        "output": _OUTPUTS[type(policy.actions)],
        "takes_mask": bool(policy.takes_mask),
        **_extras_of(policy),
    }


def _extras_of(policy: Policy) -> dict[str, Any]:
    """Return those of the constructor's arguments that give the policy a memory or categories."""
    return {name: value for name in _EXTRAS if (value := getattr(policy, name))}


def _declared_policy(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Policy:
    """Return the policy that a header describes, still without its weights."""
    observations = space_from_json(header["observation_space"])
    actions, architecture = space_from_json(header["action_space"]), header["architecture"]
    expect(architecture, _SavedArchitecture, "architecture")
    sizes = architecture["hidden_sizes"]
    extras = {name: architecture.get(name) for name in _EXTRAS}
    flags = sum(len(codes) - 1 for codes in extras["categories"] or () if codes)
    expect_backed(observations, actions, sizes, tensors, extras["history"] or 1, flags)
    return Policy(observations, actions, sizes, takes_mask=architecture["takes_mask"], **extras)


def _locate(path: Path, checkpoint: Which | None) -> Path:
    """Return the file that a path to a policy or to a run stands for."""
    file = path / POLICY_FILES[checkpoint or "final"] if path.is_dir() else path
    if file.is_file():
        return file
    if (path / POLICY_FILES["final"]).is_file():
        raise InputError(
            f"{path} has no best policy, since it was never evaluated in an environment. "
            "Use the final one."
        )
    if job := min(path.glob(f"*/{POLICY_FILES['final']}"), default=None):
        raise InputError(f"{path} holds runs, and is none itself. Name one, such as {job.parent}.")
    raise InputError(f"There is no policy at {file}. {_advice(path)}")


def _advice(path: Path) -> str:
    usual = "Give a policy file or a finished run."
    if (path / MANIFEST_FILE).is_file():
        return "That folder is a buffer. Train on it first, and name that run."
    if (path / RUN_FILE).is_file():
        return f"That run stopped before its first checkpoint. Go on with {resuming(path)}."
    if not path.exists() and path.parent.is_dir():
        return nearest(str(path), map(str, path.parent.iterdir()), usual)
    return usual


def expect_backed(
    observations: Space,
    actions: Space,
    hidden_sizes: Sequence[int],
    tensors: Mapping[str, Tensor],
    history: int = 1,
    flags: int = 0,
) -> None:
    """Refuse sizes that the file's tensors do not bear out, before memory is spent on them.

    Args:
        flags: How many features the observation's categories add.
    """
    ends = flags + sum(
        _width(leaf) for one in (observations, actions) for leaf in leaf_spaces(one).values()
    )
    hidden = sum(hidden_sizes) + sum(a * b for a, b in pairwise(hidden_sizes))
    if history * ends + hidden > sum(tensor.numel() for tensor in tensors.values()):
        raise MalformedError("its spaces or layers are larger than its weights")


def _width(leaf: Space) -> int:
    """Return the number of features or outputs that a leaf takes in a network."""
    if isinstance(leaf, spaces.MultiDiscrete):
        return sum(leaf.nvec.ravel().tolist())
    return int(leaf.n) if isinstance(leaf, spaces.Discrete) else math.prod(leaf.shape or ())


def _expect_usable(tensors: Mapping[str, Tensor]) -> None:
    """Refuse tensors that are not finite floats, which torch would load without complaint."""
    for name, tensor in tensors.items():
        if name.startswith(
            (_NETWORK, _OWN_ENCODER)
        ):  # A user's may hold counts, or a mask of infinities.
            if tensor.isnan().any():
                raise MalformedError(f"{name} holds NaN")
        elif not (tensor.is_floating_point() and tensor.isfinite().all()):
            raise MalformedError(f"{name} is not all finite floats")
        if name.startswith("encoder.") and name.endswith("scale") and not (tensor > 0).all():
            raise MalformedError(f"{name} is not all above 0")


def _expect_stacked(policy: Policy) -> None:
    stack, shapes = policy.frame_stack, policy.encoder.shapes.values()
    if stack is not None and (policy.history or any(shape[:1] != (stack,) for shape in shapes)):
        raise MalformedError(f"its observations are no stacks of {stack}")


def _expect_ranges(policy: Policy) -> None:
    shapes = policy.signature.frame_shapes
    sizes = {dotted(OBSERVATION + key): math.prod(shape) for key, shape in shapes.items()}
    for name, logged in (policy.metadata.get("logged_ranges") or {}).items():
        if not len(logged["low"]) == len(logged["high"]) == sizes.get(name):
            raise MalformedError(f"its logged range of '{name}' does not fit its observations")


def _expect_labels(policy: Policy) -> None:
    signature, codes = policy.signature, policy.categories or []
    if categories := signature.vocabulary.categories:
        is_flat = signature.frame_shapes.get(()) == (len(signature.observation_names or ()),)
        if not (is_flat and codes and all(codes[c.place] == c.codes.tolist() for c in categories)):
            raise MalformedError("its observation_labels do not fit its categories")


def require_savable(policy: Policy) -> None:
    """Refuse, before any training, a policy whose file would act otherwise than it does."""
    if cause := _content(policy)[0].get("network", {}).get("untraced"):
        logger.warning(
            f"The policy's network cannot be traced, because {cause}. So it is saved as a pickle, "
            f"which loads only with {argument('trust', True)}, and cannot be exported."
        )


def _as_loaded(policy: Policy) -> Policy:
    """Return the plain policy that loading would give, or raise if it would act otherwise."""

    def refusal(cause: str) -> InputError:
        return InputError(
            f"{type(policy).__name__} cannot be saved, because {cause}. Its file would hold only "
            "the layers of a plain rbtool.Policy. Use one as it is, or make the policy a "
            "torch.nn.Module of your own, which may hold any rules."
        )

    # No trial can rule out code that steps in only for rare observations.
    for name in ("__call__", "forward", "act", "decide"):
        if getattr(getattr(policy, name), "__func__", None) is not getattr(Policy, name):
            raise refusal(f"it overrides {name}")
    given = policy.observation_space, policy.action_space, policy.hidden_sizes
    plain = Policy(*given, takes_mask=policy.takes_mask, **_extras_of(policy))
    plain.use_encoder(policy.own_encoder)
    state = policy.state_dict()
    shapes = {name: tensor.shape for name, tensor in plain.state_dict().items()}
    if any(name not in state or state[name].shape != shape for name, shape in shapes.items()):
        raise refusal("it has other layers than its hidden_sizes describe")
    plain.to(policy.encoder.mean.device).load_state_dict({name: state[name] for name in shapes})
    leaves, mask = plain.signature.trial_inputs()
    observation = nest_value(plain.observation_space, leaves)
    first = plain.signature.leaves_at_start(list(leaves.values()))

    def results(one: Policy) -> tuple[Tensor, Tensor]:
        # The outputs show a change that an untrained policy's actions would hide.
        actions = one.act(first, mask) if one.has_memory else one(observation, mask)
        return plain.signature.action_columns.join(actions, torch.float64), one.run_network(first)

    with torch.no_grad(), torch.random.fork_rng(()):
        live, loaded = results(policy), results(plain)
        trained = live[1] if policy.history else policy.outputs(observation)
    if not all(map(_is_same, live, loaded)):
        raise refusal("its actions differ from those of its layers")
    if not (isinstance(trained, Tensor) and _is_same(trained, loaded[1])):
        raise refusal("it overrides outputs, to give other values than its layers do")
    return plain


def _is_same(first: Tensor, second: Tensor) -> bool:
    first, second = first.double(), second.double()
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-6, equal_nan=True)


# A policy whose network is a user's module


def _module_content(policy: ModulePolicy) -> tuple[dict[str, Any], dict[str, Tensor]]:
    trials = policy.trials()
    policy.require_plain_function(trials)
    saved = save_module(policy.network, trials)
    architecture = {
        "type": "module",
        "takes_mask": bool(policy.takes_mask),
        **_extras_of(policy),
        **asdict(policy.signature.recall),
        "is_random": policy.is_random,
        "network": saved.description,
    }
    return architecture, policy.encoder.state_dict(prefix="encoder.") | _tensors_of(saved)


def _tensors_of(saved: SavedModule) -> dict[str, Tensor]:
    tensors = {_NETWORK + name: tensor for name, tensor in saved.tensors.items()}
    with before_saving("The policy"):
        _expect_usable(tensors)
    return tensors


def _saved_network(architecture: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> SavedModule:
    own = {n.removeprefix(_NETWORK): one for n, one in tensors.items() if n.startswith(_NETWORK)}
    return SavedModule(architecture["network"], own)


def _without(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if not name.startswith(prefix)}


def _module_policy(
    header: Mapping[str, Any], tensors: Mapping[str, Tensor], file: Path, trust: bool
) -> Policy:
    architecture = header["architecture"]
    expect(architecture, _SavedModuleArchitecture, "architecture")
    observations = space_from_json(header["observation_space"])
    expect_backed(observations, spaces.Discrete(1), (), tensors)
    recall = Recall(*(architecture[name] for name in asdict(Recall())))
    signature = Signature(
        observations,
        space_from_json(header["action_space"]),
        takes_mask=architecture["takes_mask"],
        max_change=architecture.get("max_change"),
        categories=architecture.get("categories"),
        recall=recall,
    )
    policy = ModulePolicy(signature, torch.nn.Identity(), architecture["is_random"])
    _expect_usable(tensors)
    load_weights(policy, _without(_NETWORK, tensors))
    policy.network = load_module(_saved_network(architecture, tensors), file, trust)
    policy.eval()
    inputs = policy.trials()[0]
    shapes = [(len(inputs[0]), width) for width in (policy.actions.size, recall.memory_size)]
    if [one.shape for one in results_of(policy.network, inputs)] != [s for s in shapes if s[1]]:
        raise MalformedError("its network's outputs do not fit its actions and its memory")
    return policy

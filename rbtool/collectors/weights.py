"""What `update_policy_weights_` hands from the learner's policy to the one that acts."""

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rbtool.buffers.tensors import canonical_device
from rbtool.errors import InputError, one_line

Weights: TypeAlias = dict[str, Any] | Callable[..., Any]
"""A module's state dict, or for a policy with no such state, the policy itself."""


def snapshot(source: Any, policy: Any, device: torch.device | None = None) -> Weights:
    """A copy of the weights in a policy, state dict or TensorDict, once they fit `policy`."""
    own = policy.state_dict() if isinstance(policy, nn.Module) else {}
    if not own:
        if not callable(source):
            raise InputError("The policy has no weights to load these into. Pass a new policy.")
        return source
    if isinstance(source, TensorDictBase):
        unsaved = {name for name, _ in policy.named_buffers()} - own.keys()
        given = source.flatten_keys(".").items()
        state = {**own, **{name: value for name, value in given if name not in unsaved}}
    elif isinstance(source, nn.Module | Mapping):
        state = dict(source.state_dict() if isinstance(source, nn.Module) else source)
    else:
        raise InputError(f"Weights come as a module, state dict or TensorDict, not {source!r}.")
    for name in own.keys() | state.keys():
        ours, theirs = own.get(name), state.get(name)
        if (name in own) != (name in state) or _shape(ours) != _shape(theirs):
            raise InputError(
                f"The weights do not fit the collector's policy: '{name}' differs. Pass those of "
                "a policy of the same build."
            )
    return {
        name: value.detach().to(device, copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for name, value in state.items()
    }


def copied(policy: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(policy)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The policy cannot be copied: {one_line(error)}") from error


def device_of(policy: Any) -> torch.device | None:
    if not isinstance(policy, nn.Module):
        return None
    tensor = next(itertools.chain(policy.parameters(), policy.buffers()), None)
    return None if tensor is None else canonical_device(tensor.device)


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)

"""An encoder of the user's, which comes before the dense layers in each of an agent's networks.

It takes the place of `Vision`, and works as that does: each network keeps its own copy of the
weights in its flat vector, and lends them to the one module for a call. Optimisers, targets and
averages therefore need not know of it.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import describe_space, leaf_spaces, nest_value
from rbtool.errors import InputError, one_line
from rbtool.models.history_encoder import HistoryEncoder
from rbtool.models.saved_module import (
    Trials,
    are_alike,
    frozen_copy,
    refuse_torchscript,
    results_of,
)
from rbtool.models.signature import Signature
from rbtool.models.state import seeded
from rbtool.options import Wanted

logger = logging.getLogger(__name__)

EncoderOption: TypeAlias = Annotated[
    Callable[..., Any], Wanted("a torch.nn.Module, or a function that makes one")
]

_SEE_DOCS = "docs/new-methods.md says what an encoder takes and gives."


class OwnEncoder(nn.Module):
    """A frozen module from standardised features to [B, size] others, in evaluation mode.

    Args:
        network: A `_Reshaping`, or a save of one.
        learned: The names of the weights that training changes.
    """

    def __init__(
        self, network: nn.Module, signature: Signature, learned: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.network, self._learned = network.eval().requires_grad_(False), list(learned)
        self.size: int = results_of(network, trial_features(signature)[0])[0].shape[1]

    @classmethod
    def of(cls, given: Callable[..., Any], signature: Signature, seed: int) -> Self:
        """Return the encoder for a copy of a user's module, or raise if that does not fit."""
        trials, stage = trial_features(signature), "when it is called without arguments"
        try:
            with seeded(seed):
                module = given if isinstance(given, nn.Module) else given()
                stage = f"on a batch of {_described(signature)}"
                if not isinstance(module, nn.Module):
                    raise InputError(
                        f"encoder must make a torch.nn.Module, not {type(module).__name__}."
                    )
                refuse_torchscript(module)
                network = _Reshaping(copy.deepcopy(module), signature).cpu().float().eval()
                with torch.no_grad():  # This also gives any lazy layers their weights.
                    network(*trials[0])
            _require_plain_function(network, trials)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"encoder fails {stage}, with {type(error).__name__}: "
                f"{one_line(error).rstrip('.'):.300}. {_SEE_DOCS}"
            ) from error
        learned = [name for name, one in network.named_parameters() if one.requires_grad]
        return cls(network, signature, learned)

    def train(self, mode: bool = True) -> Self:
        return self

    def layers(self) -> list[tuple[Tensor, ...]]:
        """Return the weights that training changes, which count as one layer."""
        return [tuple(map(self.network.get_parameter, self._learned))] if self._learned else []

    def layer_shapes(self) -> list[list[tuple[int, ...]]]:
        return [[tuple(weight.shape) for weight in layer] for layer in self.layers()]

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features)[0]

    def embed(self, features: Tensor, layers: Sequence[Sequence[Tensor]]) -> Tensor:
        """Return what `forward` would, if the module had the weights in `layers`."""
        weights = dict(zip(self._learned, layers[0] if layers else (), strict=True))
        return torch.func.functional_call(self.network, weights, (features,))[0]


def trial_features(signature: Signature) -> Trials:
    """Return a batch of standardised features, and then one row, on which to try an encoder."""
    leaves = signature.leaves_at_start(list(signature.trial_inputs()[0].values()))
    features = signature.encoder(leaves).cpu()
    return [[features], [features[:1]]]


def _is_flat(signature: Signature) -> bool:
    """Return whether features lose their form, since they include past actions or flags."""
    return isinstance(signature.encoder, HistoryEncoder) or signature.encoder.one_hot is not None


def _described(signature: Signature) -> str:
    if _is_flat(signature):
        return f"flat vectors of {signature.encoder.size}, which hold any history and categories"
    return f"observations from {describe_space(signature.observation_space)}"


class _Reshaping(nn.Module):
    """Gives a user's module the standardised features in the observation's own form."""

    def __init__(self, module: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.module, encoder = module, signature.encoder
        self._space = signature.observation_space
        self._is_flat = _is_flat(signature)
        self._sizes = [len(mean) for mean, _ in encoder.leaf_scalings().values()]
        self._shapes = {
            key: leaf.shape if isinstance(leaf, spaces.Box) and leaf.shape else (size,)
            for (key, leaf), size in zip(leaf_spaces(self._space).items(), self._sizes, strict=True)
        }

    def forward(self, features: Tensor) -> tuple[Tensor]:
        # The module gets a copy, since an agent's other networks read the same features.
        if self._is_flat:
            observation = features.clone()
        else:
            parts = zip(self._shapes.items(), features.split(self._sizes, dim=1), strict=True)
            leaves = {key: part.unflatten(1, shape).clone() for (key, shape), part in parts}
            observation = nest_value(self._space, leaves)
        outputs = self.module(observation)
        is_batch = isinstance(outputs, Tensor) and outputs.shape[:-1] == features.shape[:1]
        if not (is_batch and outputs.is_floating_point()):
            found = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(
                f"encoder must return floats of the shape [batch, features]. For a batch of "
                f"{features.shape[0]} it gave {found}. {_SEE_DOCS}"
            )
        return (outputs.float(),)


def _require_plain_function(network: nn.Module, trials: Trials) -> None:
    """Refuse an encoder whose features for a row depend on more than that row."""
    (features,), _ = trials
    (whole,), (alone,) = (results_of(network, inputs) for inputs in trials)
    with seeded(1), torch.no_grad():
        (backwards,) = network(features.flip(0))
    if not are_alike([whole, whole], [backwards.flip(0), torch.cat([alone, whole[1:]])]):
        raise InputError(
            "encoder gives features that are random, or that depend on the rest of their batch. "
            f"{_SEE_DOCS}"
        )
    if not are_alike([whole], results_of(frozen_copy(network).train(), [features])):
        logger.warning(
            "The encoder always runs in evaluation mode, so its dropout is off, and its batch norm "
            "keeps the statistics that it has now."
        )

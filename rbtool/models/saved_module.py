"""Saving any `torch.nn.Module` of tensors, so that it loads without its class.

A module is traced for a batch of any size, and saved as an operator graph beside its weights. One
that cannot be traced is pickled, and then loads only if the user trusts the file.
"""

import copy
import io
import logging
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from numbers import Number
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import cloudpickle
import torch
from torch import Tensor, nn

from rbtool.data.damage import MalformedError, expect
from rbtool.errors import InputError, one_line
from rbtool.models.operator_graph import Graph, GraphModule, UnsupportedError, graph_of
from rbtool.models.state import seeded
from rbtool.models.tensor_file import OtherKindError
from rbtool.wording import argument

Trials: TypeAlias = Sequence[Sequence[Tensor]]
"""Lists of a module's inputs, each a batch on the CPU. The first has at least two rows."""

_PICKLE = "pickle"
_TOLERANCE = 5e-4
"""How far other arithmetic may move a result, as a share of the largest in its tensor."""


class SavedModule(NamedTuple):
    description: dict[str, Any]
    """Strict JSON, with either a `graph` or the cause of its being `untraced`."""
    tensors: dict[str, Tensor]

    @property
    def why_untraced(self) -> str | None:
        return self.description.get("untraced")


class UntrustedError(OtherKindError):
    """A module was saved as a pickle, and the user has not said that they trust it."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def save_module(module: nn.Module, trials: Trials) -> SavedModule:
    """Return a save that acts on the trials as the module does in evaluation mode.

    The module takes tensors and returns a tuple of them. It is left as it is.
    """
    if isinstance(module, GraphModule):
        return SavedModule({"graph": module.graph}, module.named_weights())
    frozen = frozen_copy(module)
    settings, trace = _settings_of(frozen), _TRACES.get(module)
    # Tracing takes seconds, and a run saves often. Mostly, only the weights have changed.
    if trace is None or trace.settings != settings or trace.is_stale(frozen, trials):
        trace = _TRACES[module] = _Trace.of(frozen, trials, settings)
    if trace.graph is not None:
        return SavedModule({"graph": trace.graph}, trace.weights_in(frozen))
    try:
        content = bytearray(cloudpickle.dumps(frozen))
    except Exception as error:
        raise InputError(
            f"The network cannot be saved. It cannot be traced, since {trace.cause}, and pickling "
            f"it fails with {one_line(error):.200}. Remove one of those causes."
        ) from error
    tensors = {_PICKLE: torch.frombuffer(content, dtype=torch.uint8)}
    return SavedModule({"untraced": trace.cause}, tensors)


def load_module(saved: SavedModule, source: object, trust: bool) -> nn.Module:
    """Return a frozen module on the CPU. Without `trust`, no code from the save is run.

    Args:
        source: What an error calls the file.
    """
    expect(saved.description, dict[str, Any], "its network")
    if (cause := saved.why_untraced) is None:
        return GraphModule(saved.description["graph"], saved.tensors).eval()
    cause = f"{' '.join(str(cause).split()):.300}"
    if not trust:
        raise UntrustedError(
            f"{source} holds its network as a pickle, because {cause}. Loading a pickle runs code. "
            f"If you trust the file, pass {argument('trust', True)}, or policy.trust=true to "
            "collect.",
            cause,
        )
    sys.path.append(str(Path.cwd()))  # A config's classes may lie there too.
    try:
        module = pickle.loads(saved.tensors[_PICKLE].numpy().tobytes())
    except (ImportError, AttributeError) as error:
        raise OtherKindError(
            f"{source} needs the code of its network: {one_line(error)}. Put that in the working "
            "folder or on PYTHONPATH."
        ) from error
    except (pickle.UnpicklingError, EOFError) as error:
        raise MalformedError("its pickle cannot be read") from error
    finally:
        sys.path.pop()
    if not isinstance(module, nn.Module):
        raise MalformedError("its pickle holds no network")
    return module


def refuse_torchscript(module: nn.Module) -> None:
    """Refuse a TorchScript module, or such a part with weights. Neither traces nor pickles."""
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule) and (part is module or part.state_dict()):
            raise InputError(
                f"{part.original_name} is a TorchScript module, which rbtool cannot save. Use the "
                "torch.nn.Module that it was made from, which can load its state_dict."
            )


def frozen_copy(module: nn.Module) -> nn.Module:
    """Return a copy on the CPU, in evaluation mode and without gradients."""
    try:
        frozen = copy.deepcopy(module).cpu()
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The network cannot be copied: {one_line(error):.200}. Keep only detached tensors, "
            "modules and plain values in its attributes."
        ) from error
    frozen.eval()
    return frozen.requires_grad_(False)


@torch.no_grad()
def results_of(module: nn.Module, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Call a module on copies of the inputs, with the same random numbers each time."""
    with seeded(0):
        return module(*(one.clone() for one in inputs))


def are_alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Return whether two lists of results are the same, up to rounding."""
    for own, other in zip(first, second, strict=True):
        gap = _TOLERANCE * own.double().nan_to_num(0, 0, 0).abs().max().item() + 1e-7
        if own.shape != other.shape or not own.double().allclose(other.double(), 0, gap, True):
            return False
    return True


class _Trace(NamedTuple):
    """A module's graph, or else the cause of its having none."""

    settings: list[Any]
    graph: Graph | None
    constants: Mapping[str, Any]
    """The tensors that the module's code made while it was traced."""
    cause: str = ""

    @classmethod
    def of(cls, module: nn.Module, trials: Trials, settings: list[Any]) -> "_Trace":
        try:
            program = _exported(module, trials[0])
            trace = cls(settings, graph_of(program), program.constants)
        except UnsupportedError as error:
            return cls(settings, None, {}, str(error))
        except Exception as error:  # The tracer runs the user's code, and has many errors too.
            return cls(settings, None, {}, _cause_of(error))
        if trace.is_stale(module, trials):
            return cls(settings, None, {}, "its trace acts otherwise than it does")
        return trace

    def weights_in(self, module: nn.Module) -> dict[str, Tensor]:
        def weight(name: str) -> Tensor:
            try:
                return attrgetter(name)(module)
            except AttributeError:
                return self.constants[name]

        return {name: weight(name) for name in self.graph["weights"]} if self.graph else {}

    def is_stale(self, module: nn.Module, trials: Trials) -> bool:
        """Return whether there is a graph that, with the module's weights, acts otherwise."""
        if self.graph is None:
            return False
        wanted = [results_of(module, inputs) for inputs in trials]
        try:
            traced = GraphModule(self.graph, self.weights_in(module))
            return not all(map(are_alike, wanted, (results_of(traced, one) for one in trials)))
        except (RuntimeError, LookupError, TypeError):
            return True


_TRACES: WeakKeyDictionary[nn.Module, _Trace] = WeakKeyDictionary()


def _settings_of(module: nn.Module) -> list[Any]:
    """List a module's parts and their plain attributes, which a trace takes for constants."""
    return [
        (name, type(part), [(k, v) for k, v in vars(part).items() if _is_plain(v)])
        for name, part in module.named_modules()
    ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Number | str | None)


def _exported(module: nn.Module, inputs: Sequence[Tensor]) -> "torch.export.ExportedProgram":
    """Trace a module down to torch's core operators."""
    batches: Any = torch.export.ShapesCollection()
    examples = tuple(one.clone() for one in inputs)
    for example in examples:
        batches[example] = {0: torch.export.Dim.DYNAMIC}
    with quietly(), _unchecked_distributions():
        return torch.export.export(module, examples, dynamic_shapes=batches).run_decompositions()


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Turn off the checks of `torch.distributions`, which branch on values."""
    distribution = torch.distributions.Distribution
    validates = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(validates)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what torch's exporters print and log, which does not concern a user."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _cause_of(error: Exception) -> str:
    text = one_line(error)
    if "data-dependent" in text:
        return "its code branches on the values in a tensor, as `if x > 0` does"
    if "Constraints violated" in text or "specialized" in text:
        return "its code fixes the batch's size, by a loop over rows or by len(x) for x.shape[0]"
    return f"tracing it fails with {type(error).__name__}: {text:.200}".rstrip(".")

"""A network as plain data: a list of torch's tensor operators, which `GraphModule` runs in turn.

Only operators that compute tensors from tensors may be in the list, so a graph from a file can
neither touch other files nor call Python. docs/formats.md specifies the JSON.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import TypedDict

from rbtool.data.damage import MalformedError, SavedCountOrZero, expect
from rbtool.wording import shown

_ON_SIZES: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "neg")
} | {"sym_float": torch.sym_float, "sym_max": torch.sym_max, "sym_min": torch.sym_min}
"""These do arithmetic on sizes, and pick one of an operator's several results."""
_SAFE_TAGS = {torch.Tag.core, torch.Tag.pointwise}
_ALSO_SAFE = {
    *("reshape", "cumprod", "cummax", "cummin", "logcumsumexp", "median", "kthvalue"),
    *("bucketize", "searchsorted", "linalg_vector_norm", "linalg_cross", "adaptive_max_pool2d"),
    *("normal", "normal_functional", "uniform", "bernoulli", "multinomial", "exponential"),
    *("randint", "rand_like", "randn_like", "randint_like"),
}
_WITHOUT_STALE_MEMORY: dict[str, Callable[..., Any]] = {
    "aten.empty.memory_format": lambda size, memory_format=None, **k: torch.zeros(size, **k),
    "aten.empty_strided.default": lambda size, stride, **k: torch.zeros(size, **k),
}
"""Torch's own would give whatever the process last kept there, which could end up in an action."""
_ENUMS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.memory_format)
} | {"strided": torch.strided}


class UnsupportedError(MalformedError):
    """A trace or a file has an operator or an argument that a graph may not hold."""


class _Node(TypedDict):
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]


class Graph(TypedDict):
    """Its values are numbered from 0: the inputs, the weights, and then each node's result."""

    inputs: SavedCountOrZero
    weights: list[str]
    nodes: list[_Node]
    outputs: list[SavedCountOrZero]


def graph_of(program: "torch.export.ExportedProgram") -> Graph:
    """Describe a program that has been decomposed, and whose inputs and outputs are tensors."""
    signature, nodes = program.graph_signature, {node.name: node for node in program.graph.nodes}
    outputs = [nodes[str(name)] for name in signature.user_outputs]
    # This leaves out the program's assertions, and any weights that the outputs do not need.
    needed = set(outputs)
    for node in reversed(nodes.values()):
        if node in needed:
            needed.update(node.all_input_nodes)
    inputs = [nodes[str(name)] for name in signature.user_inputs]
    weights = {
        nodes[spec.arg.name]: spec.target
        for spec in signature.input_specs
        if spec.target and nodes[spec.arg.name] in needed
    }
    steps = [node for node in nodes.values() if node in needed and node.op == "call_function"]
    numbers = {node: number for number, node in enumerate([*inputs, *weights, *steps])}
    return Graph(
        inputs=len(inputs),
        weights=list(weights.values()),
        nodes=[
            _Node(
                operator=_name_of(node.target),
                args=_encoded(node.args, numbers),
                kwargs={name: _encoded(value, numbers) for name, value in node.kwargs.items()},
            )
            for node in steps
        ],
        outputs=[numbers[node] for node in outputs],
    )


def _name_of(target: Any) -> str:
    # A view needs the layout that the trace had, which another batch or device may not give.
    if target is torch.ops.aten.view.default:
        return "aten.reshape.default"
    name = next((name for name, one in _ON_SIZES.items() if one is target), str(target))
    _operator(name)
    return name


def _encoded(value: Any, numbers: Mapping[Any, int]) -> Any:
    if isinstance(value, list | tuple):
        return [_encoded(member, numbers) for member in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, torch.fx.Node) and value in numbers:
        return {"value": numbers[value]}
    if (name := str(value).removeprefix("torch.")) in _ENUMS:
        return {"torch": name}
    raise UnsupportedError(f"it has the argument {shown(str(value))}, which a graph cannot hold")


@cache
def _operator(name: str) -> Callable[..., Any]:
    """Return an operator by its name, provided that it only computes."""
    if name in _ON_SIZES:
        return _ON_SIZES[name]
    if parts := re.fullmatch(r"aten\.(\w+)\.(\w+)", name):
        found: Any = getattr(getattr(torch.ops.aten, parts[1], None), parts[2], None)
        tags = getattr(found, "tags", None)
        is_safe = tags is not None and (_SAFE_TAGS & set(tags) or parts[1] in _ALSO_SAFE)
        if is_safe and not found._schema.is_mutable and "backward" not in name:
            return _WITHOUT_STALE_MEMORY.get(name, found)
    raise UnsupportedError(f"it uses {shown(name)}, which is not among the allowed operators")


class _Value(NamedTuple):
    """Stands for one of the graph's values in a node's arguments."""

    number: int


_DEVICE = _Value(-1)


class _Call(NamedTuple):
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]
    last_uses: list[int]
    """The values that no later step reads, and whose memory can go."""


class GraphModule(nn.Module):
    """Runs a graph on its inputs' device, and returns a tuple of tensors. Its weights are frozen.

    Args:
        tensors: Has each of the graph's weights, by name.
    """

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        expect(graph, Graph, "its graph")
        self.graph = graph
        self.values = nn.ParameterList(
            nn.Parameter(tensors[name].detach(), requires_grad=False) for name in graph["weights"]
        )
        self._steps: list[_Call] = []
        count, last_reader = graph["inputs"] + len(self.values), dict[int, _Call]()
        for node in graph["nodes"]:
            _operator(node["operator"])
            read: list[int] = []
            args = _decoded(node["args"], read)
            kwargs = {name: _decoded(value, read) for name, value in node["kwargs"].items()}
            if not all(type(number) is int and 0 <= number < count for number in read):
                raise MalformedError("a node of its graph reads a value that does not exist yet")
            self._steps.append(_Call(node["operator"], args, kwargs, []))
            last_reader |= dict.fromkeys(read, self._steps[-1])
            count += 1
        for number in last_reader.keys() - graph["outputs"]:
            last_reader[number].last_uses.append(number)

    def named_weights(self) -> dict[str, Tensor]:
        return dict(zip(self.graph["weights"], self.values, strict=True))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if len(inputs) != self.graph["inputs"]:
            raise MalformedError(f"its graph takes {self.graph['inputs']} inputs")
        values: list[Any] = [*inputs, *self.values.parameters()]
        device = inputs[0].device

        def filled(one: Any) -> Any:
            if type(one) is _Value:
                return device if one.number < 0 else values[one.number]
            return list(map(filled, one)) if type(one) is list else one

        for name, args, kwargs, last_uses in self._steps:
            options = {key: filled(one) for key, one in kwargs.items()}
            values.append(_operator(name)(*map(filled, args), **options))
            for number in last_uses:
                values[number] = None
        return tuple(values[number] for number in self.graph["outputs"])


def _decoded(value: Any, read: list[int]) -> Any:
    """Undo `_encoded`, and add the numbers of the values that it names to `read`."""
    match value:
        case list():
            return [_decoded(member, read) for member in value]
        case {"value": number}:
            read.append(number)
            return _Value(number)
        case {"float": str(text)}:
            return float(text)
        case {"torch": str(name)} if name in _ENUMS:
            return _ENUMS[name]
        case {"device": None}:
            return _DEVICE
        case dict():
            raise UnsupportedError(f"its graph has the argument {shown(str(value))}")
    return value

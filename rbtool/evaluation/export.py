"""A policy as a program that runs without rbtool. docs/judging.md describes its interface."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.agents.policy import Policy
from rbtool.data.metadata import NAMES
from rbtool.data.space_json import space_to_json
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, dotted
from rbtool.errors import missing_extra

METADATA_FILE = "rbtool.json"
OPSET = 18


class _Program(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, space = policy, policy.action_space
        self.is_wide = isinstance(space, spaces.Box) and space.dtype.kind == "f"
        self.is_wide &= space.dtype != np.float32
        if isinstance(space, spaces.Box) and self.is_wide:
            self.register_buffer("low", _inside(space.low, np.inf))
            self.register_buffer("high", _inside(space.high, -np.inf))

    def forward(self, observation: Any, action_mask: Tensor | None = None) -> Tensor:
        leaves = [leaf_value(observation, key) for key in self.policy.encoder.shapes]
        actions = self.policy.act(leaves, action_mask)
        if self.is_wide:
            actions = actions.float().clamp(self.get_buffer("low"), self.get_buffer("high"))
        return actions


def interface(policy: Policy) -> dict[str, Any]:
    """The tensors, without their batch dimension, and what else a caller must know."""
    leaves = leaf_spaces(policy.observation_space, OBSERVATION)
    inputs = {dotted(key): _describe(leaf) for key, leaf in leaves.items()}
    if policy.takes_mask:
        inputs[dotted(ACTION_MASK)] = {"shape": [policy.actions.size], "dtype": "bool"}
    actions, is_box = policy.action_space, isinstance(policy.action_space, spaces.Box)
    return {
        "inputs": inputs,
        "outputs": {dotted(ACTION): _describe(actions)},
        **{name: policy.metadata.get(name) for name in NAMES},
        "action_low": actions.low.tolist() if is_box else None,  # type: ignore[attr-defined]
        "action_high": actions.high.tolist() if is_box else None,  # type: ignore[attr-defined]
        "frame_stack": policy.frame_stack,
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(actions),
    }


def is_blurred_by_float32(policy: Policy) -> bool:
    """Whether rounding a wider input moves it by over a hundredth of its deviation."""
    mean, scale = policy.encoder.mean, policy.encoder.scale
    rounding = mean.abs() * torch.finfo(torch.float32).eps
    return mean.dtype != torch.float32 and bool((rounding > 0.01 * scale).any())


def to_torch_export(policy: Policy) -> bytes:
    content = io.BytesIO()
    metadata = {METADATA_FILE: json.dumps(interface(policy))}
    with _quietly():
        torch.export.save(_trace(policy), content, extra_files=metadata)
    return content.getvalue()


def to_onnx(policy: Policy) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise missing_extra("Exporting to ONNX", "onnx")
    described = interface(policy)
    with _quietly():
        program = torch.onnx.export(
            _trace(policy),
            input_names=list(described["inputs"]),
            output_names=list(described["outputs"]),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    _strip_notes([model, model.graph, *model.graph.node, *model.graph.input, *model.graph.output])
    for name, value in described.items():
        if value is not None:
            model.metadata_props.add(key=name, value=json.dumps(value))
    return model.SerializeToString()


def _trace(policy: Policy) -> torch.export.ExportedProgram:
    space, examples = policy.observation_space, {}
    for key, leaf in leaf_spaces(space).items():
        layout = _describe(leaf)
        examples[key] = torch.from_numpy(np.zeros([2, *layout["shape"]], layout["dtype"]))
    batch = {0: torch.export.Dim("batch")}
    arguments, shapes = (
        [nest_value(space, examples)],
        [nest_value(space, dict.fromkeys(examples, batch))],
    )
    if policy.takes_mask:
        arguments.append(torch.ones(2, policy.actions.size, dtype=torch.bool))
        shapes.append(batch)
    program = torch.export.export(_Program(policy).eval(), tuple(arguments), dynamic_shapes=shapes)
    for node in program.graph.nodes:  # They name this installation's files.
        node.meta.pop("stack_trace", None)
    return program


def _describe(leaf: Space) -> dict[str, Any]:
    dtype = np.dtype(leaf.dtype)
    return {
        "shape": list(leaf.shape or ()),
        "dtype": "float32" if dtype.kind == "f" else dtype.name,
    }


def _inside(bound: Any, inward: float) -> Tensor:
    """The nearest float32 that does not lie outside the bound."""
    rounded = bound.astype(np.float32)
    is_outside = rounded < bound if inward > 0 else rounded > bound
    return torch.tensor(np.where(is_outside, np.nextafter(rounded, np.float32(inward)), rounded))


def _strip_notes(parts: Sequence[Any]) -> None:
    for part in parts:
        del part.metadata_props[:]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of packages and deprecations that have no bearing on these networks."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)

"""A policy as a program that runs without rbtool. docs/judging.md describes its interface."""

import copy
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

from rbtool.data.metadata import NAMES
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value, space_to_json
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, Array, Key, dotted
from rbtool.errors import JobError, missing_extra
from rbtool.models.heads import BoxHead
from rbtool.models.policy import Policy

METADATA_FILE = "rbtool.json"
OPSET = 18
# The most that rounding to float32 may move a value, as a share of its spread.
_MOST_BLUR = 0.005
# How far another runtime's arithmetic may move an action, as a share of half its range, and
# how close two discrete actions' scores must be for it to swap them.
_ACTION_TOLERANCE = 1e-3
_SCORE_TOLERANCE = 1e-4


class _Program(nn.Module):
    """A float32 copy of a policy. Many runtimes have no float64 operations.

    Where the policy standardises in float64, each input first loses its offset, in its own dtype,
    so that float32 can hold the rest.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy)
        encoder, dtypes, means = self.policy.encoder, _input_dtypes(policy), []
        leaves = leaf_spaces(policy.observation_space)
        for number, (key, (mean, _)) in enumerate(policy.encoder.leaf_scalings().items()):
            if encoder.mean.dtype == torch.float64 and isinstance(leaves[key], spaces.Box):
                offset = mean.astype(dtypes[key] if dtypes[key].kind == "f" else np.int64)
                shaped = torch.tensor(offset.reshape(encoder.shapes[key]))
                self.register_buffer(f"offset{number}", shaped)
                mean = mean - offset
            means.append(mean)
        encoder.mean = torch.from_numpy(np.concatenate(means))
        encoder.float()
        actions = self.policy.actions
        if isinstance(actions, BoxHead) and not _blurs_actions(actions.space):
            actions.float()
            actions.low = _inside(actions.space.low.ravel(), np.inf)
            actions.high = _inside(actions.space.high.ravel(), -np.inf)
            actions.dtype = torch.float32 if actions.dtype.is_floating_point else actions.dtype

    def forward(self, observation: Any, action_mask: Tensor | None = None) -> Tensor:
        leaves = []
        for number, key in enumerate(self.policy.encoder.shapes):
            leaf, offset = leaf_value(observation, key), getattr(self, f"offset{number}", None)
            leaves.append(leaf if offset is None else leaf.to(offset.dtype) - offset)
        return self.policy.act(leaves, action_mask)


def interface(policy: Policy) -> dict[str, Any]:
    """The tensors, without their batch dimension, and what else a caller must know."""
    inputs = {
        dotted(OBSERVATION + key): {"shape": list(policy.encoder.shapes[key]), "dtype": dtype.name}
        for key, dtype in _input_dtypes(policy).items()
    }
    if policy.takes_mask:
        inputs[dotted(ACTION_MASK)] = {"shape": [policy.actions.size], "dtype": "bool"}
    actions, is_box = policy.action_space, isinstance(policy.action_space, spaces.Box)
    dtype = _exported_dtype(actions, _blurs_actions(actions))
    return {
        "inputs": inputs,
        "outputs": {dotted(ACTION): {"shape": list(actions.shape or ()), "dtype": dtype.name}},
        **{name: policy.metadata.get(name) for name in NAMES},
        "action_low": actions.low.tolist() if is_box else None,  # type: ignore[attr-defined]
        "action_high": actions.high.tolist() if is_box else None,  # type: ignore[attr-defined]
        "frame_stack": policy.frame_stack,
        "preprocessing": policy.metadata.get("preprocessing"),
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(actions),
    }


def to_torch_export(policy: Policy) -> bytes:
    content = io.BytesIO()
    metadata = {METADATA_FILE: json.dumps(interface(policy))}
    with _quietly():
        torch.export.save(_trace(policy), content, extra_files=metadata)
        program = torch.export.load(io.BytesIO(content.getvalue())).module()
    leaves, masks = _trial_inputs(policy)
    _require_same_actions(policy, program(nest_value(policy.observation_space, leaves), *masks))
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
    content: bytes = model.SerializeToString()
    _require_same_actions(policy, _run_onnx(content, policy))
    return content


def _run_onnx(content: bytes, policy: Policy) -> Tensor:
    """The file's actions for the trial inputs, by ONNX's own reference runtime."""
    from onnx.reference import ReferenceEvaluator

    runtime, (leaves, masks) = ReferenceEvaluator(content), _trial_inputs(policy)
    inputs = (tensor.numpy() for tensor in (*leaves.values(), *masks))
    (actions,) = runtime.run(None, dict(zip(runtime.input_names, inputs, strict=True)))
    return torch.tensor(actions)


def _trial_inputs(policy: Policy) -> tuple[dict[Key, Tensor], list[Tensor]]:
    """The policy's trial inputs in the program's dtypes, and a list of its mask if it takes one."""
    (leaves, mask), dtypes = policy.signature.trial_inputs(), _input_dtypes(policy)
    rounded = {key: torch.tensor(leaf.numpy().astype(dtypes[key])) for key, leaf in leaves.items()}
    return rounded, [] if mask is None else [mask]


def _require_same_actions(policy: Policy, exported: Tensor) -> None:
    leaves, masks = _trial_inputs(policy)
    observation, codec = nest_value(policy.observation_space, leaves), policy.actions
    own = policy(observation, *masks)
    if isinstance(codec, BoxHead):
        gaps = (exported.double() - own.double()).reshape(len(own), -1).abs()
        rounding: Any = 1  # A whole number may round either way.
        if own.is_floating_point():
            eps = max(torch.finfo(one.dtype).eps for one in (own, exported))
            rounding = eps * codec.low.abs().maximum(codec.high.abs())
        is_close = (gaps <= _ACTION_TOLERANCE * codec.radius + rounding).all(dim=1)
    else:
        scores = policy.outputs(observation)
        ours, theirs = (scores.gather(1, codec.encode(one)[:, None]) for one in (own, exported))
        is_close = (ours - theirs).abs().ravel() <= _SCORE_TOLERANCE * scores.abs().amax(dim=1)
    if not is_close.all():
        raise JobError(
            f"The exported program chose other actions than the policy for {(~is_close).sum()} of "
            f"{len(own)} trial observations, so nothing was written. Try the other format, or use "
            "the policy through rbtool.load_policy."
        )


def _trace(policy: Policy) -> torch.export.ExportedProgram:
    space, examples = policy.observation_space, {}
    for key, dtype in _input_dtypes(policy).items():
        examples[key] = torch.from_numpy(np.zeros([2, *policy.encoder.shapes[key]], dtype))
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


def _input_dtypes(policy: Policy) -> dict[Key, np.dtype[Any]]:
    leaves = leaf_spaces(policy.observation_space)
    return {
        key: _exported_dtype(leaves[key], _blurs(mean, scale))
        for key, (mean, scale) in policy.encoder.leaf_scalings().items()
    }


def _exported_dtype(space: Space, is_blurred: bool) -> np.dtype[Any]:
    """Floats are float32, but for wider ones that it would blur."""
    dtype = np.dtype(space.dtype)
    is_kept = dtype.kind != "f" or (is_blurred and dtype == np.float64)
    return dtype if is_kept else np.dtype(np.float32)


def _blurs(centre: Array, spread: Array) -> bool:
    """Whether float32 is too coarse for values that vary this little for their size."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = np.spacing(np.abs(centre).astype(np.float32)) / 2
    return not (rounding <= _MOST_BLUR * spread).all()


def _blurs_actions(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or np.can_cast(space.dtype, np.float32):
        return False
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    # Whole numbers must stay apart, and an action with no range has nothing to blur.
    spread = np.where(high > low, high / 2 - low / 2, np.inf) if space.dtype.kind == "f" else 1.0
    return _blurs(np.maximum(np.abs(low), np.abs(high)), np.asarray(spread))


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

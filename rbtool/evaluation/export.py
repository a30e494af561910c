"""A policy as a program that runs without rbtool. docs/exporting.md describes its interface.

Both formats come from one trace of the policy, in float32 wherever that is exact enough. Before a
program is returned, it is run on trial observations and must act as the policy does.
"""

import copy
import io
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.action_parts import action_parts
from rbtool.data.metadata import NAMES
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value, space_to_json, subspaces
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, Array, Key, dotted
from rbtool.errors import JobError, missing_extra
from rbtool.logs.clock_columns import clock_formulas
from rbtool.models.change_limit import MaxChange
from rbtool.models.controller import ControlStep, MemoryLayout
from rbtool.models.encoder import float32_blurs
from rbtool.models.heads import BoxHead
from rbtool.models.policy import Policy
from rbtool.models.saved_module import quietly
from rbtool.models.signature import Signature

METADATA_FILE = "rbtool.json"
OPSET = 18
FAMILIAR, MEMORY, NEXT_MEMORY = "familiar", "memory", "next_memory"
LAST_REWARD = "last_reward"
# How far another runtime's arithmetic may move an action, as a share of half its range, and
# how close two discrete actions' scores must be for it to swap them.
_ACTION_TOLERANCE = 1e-3
_SCORE_TOLERANCE = 1e-4
_TRIAL_STEPS = 3

Runner: TypeAlias = Callable[[dict[Key, Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""Gives a program's outputs, each leaf of the action first, from its leaves and other inputs."""


def interface(policy: Policy, gives_familiar: bool = True) -> dict[str, Any]:
    """Describe the program's tensors, without their batch dimension, and its other metadata."""
    signature, head, space = policy.signature, policy.actions, policy.action_space
    inputs = {
        dotted(OBSERVATION + key): {"shape": list(policy.encoder.shapes[key]), "dtype": dtype.name}
        for key, dtype in _input_dtypes(signature).items()
    }
    if signature.takes_mask:
        inputs[dotted(ACTION_MASK)] = {"shape": [head.size], "dtype": "bool"}
    outputs = {
        dotted(key): {
            "shape": list(leaf.shape or ()),
            "dtype": _exported_dtype(leaf, _blurs_actions(signature)).name,
        }
        for key, leaf in leaf_spaces(space, ACTION).items()
    }
    names, clock = (
        {name: signature.metadata.get(name) for name in NAMES},
        signature.vocabulary.clock,
    )
    if subspaces(space) is not None:
        names["action_names"] = [part.name for part in action_parts(space, None, None)]
    if gives_familiar:
        outputs[FAMILIAR] = {"shape": [], "dtype": "bool"}
    if (memory := _first_memory(signature, 1)) is not None:
        described = {"shape": [memory.shape[1]], "dtype": memory.numpy().dtype.name}
        inputs[MEMORY] = outputs[NEXT_MEMORY] = described
    if signature.recall.last_reward:
        inputs[LAST_REWARD] = {"shape": [], "dtype": "float32"}
    return {
        "inputs": inputs,
        "outputs": outputs,
        **names,
        "action_low": _bounds(signature, "low"),
        "action_high": _bounds(signature, "high"),
        "frame_stack": policy.frame_stack,
        "history": policy.history,
        "max_change": policy.max_change,
        "memory_layout": _memory_layout(signature).to_json() or None,
        **{
            name: signature.metadata.get(name)
            for name in ("unseen_labels", "logged_ranges", "sample_period", "preprocessing")
        },
        "clock": clock and {"zone": clock["zone"], "formulas": clock_formulas(clock)},
        "observation_space": space_to_json(signature.observation_space),
        "action_space": space_to_json(signature.action_space),
    }


def _bounds(signature: Signature, side: str) -> Any:
    """Return one side of a Box's bounds, or those of each Box in a Dict or Tuple by its key."""
    found = {
        dotted(key): getattr(box.space, side).tolist() for key, box in _boxes(signature).items()
    }
    return found.get("", found or None)


def _boxes(signature: Signature) -> dict[Key, BoxHead]:
    pairs = zip(signature.actions.keys, signature.actions.parts, strict=True)
    return {key: part for key, part in pairs if isinstance(part, BoxHead)}


def to_torch_export(policy: Policy, gives_familiar: bool) -> bytes:
    """Return the content of a .pt2 file."""
    content = io.BytesIO()
    metadata = {METADATA_FILE: json.dumps(interface(policy, gives_familiar))}
    with quietly():
        torch.export.save(_trace(policy, gives_familiar), content, extra_files=metadata)
        program = torch.export.load(io.BytesIO(content.getvalue())).module()

    def run(leaves: dict[Key, Tensor], others: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = program(nest_value(policy.observation_space, leaves), *others)
        action, *rest = outputs if gives_familiar or policy.has_memory else [outputs]
        return [*(leaf_value(action, key) for key in leaf_spaces(policy.action_space)), *rest]

    _require_same_actions(policy, run)
    return content.getvalue()


def to_onnx(policy: Policy, gives_familiar: bool) -> bytes:
    """Return the content of an .onnx file."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise missing_extra("Exporting to ONNX", "onnx")
    described = interface(policy, gives_familiar)
    with quietly():
        program = torch.onnx.export(
            _trace(policy, gives_familiar),
            input_names=list(described["inputs"]),
            output_names=list(described["outputs"]),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for tensor in (*graph.input, *graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    # The exporter's own notes are of no use to a runtime.
    del graph.value_info[:]
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output]
    for part in parts:
        del part.metadata_props[:]
    for name, value in described.items():
        if value is not None:
            model.metadata_props.add(key=name, value=json.dumps(value))
    content: bytes = model.SerializeToString()
    _require_same_actions(policy, _onnx_runner(content))
    return content


# Tracing


def _trace(policy: Policy, gives_familiar: bool) -> torch.export.ExportedProgram:
    """Trace the policy for a batch of any size."""
    examples = {
        key: torch.from_numpy(np.zeros([2, *policy.encoder.shapes[key]], dtype))
        for key, dtype in _input_dtypes(policy.signature).items()
    }
    batch = {0: torch.export.Dim("batch")}
    observation = nest_value(policy.observation_space, examples)
    shapes = [nest_value(policy.observation_space, dict.fromkeys(examples, batch))]
    mask = torch.ones(2, policy.actions.size, dtype=torch.bool) if policy.takes_mask else None
    others = [one for one in (mask, _first_memory(policy.signature, 2)) if one is not None]
    others += _trial_rewards(policy.signature, 2)
    shapes += [batch] * len(others)
    kind = _Program if policy.takes_mask else _ProgramWithoutMask
    module = kind(policy, gives_familiar).eval()
    program = torch.export.export(module, (observation, *others), dynamic_shapes=shapes)
    for node in program.graph.nodes:  # Stack traces name this installation's files.
        node.meta.pop("stack_trace", None)
    return program


class _Program(nn.Module):
    """A float32 copy of a policy, since many runtimes have no float64 operations.

    Where the policy standardises in float64, each input first loses its offset, in its own dtype,
    so that float32 can hold the rest.
    """

    def __init__(self, policy: Policy, gives_familiar: bool) -> None:
        super().__init__()
        self.policy, self._gives_familiar = copy.deepcopy(policy), gives_familiar
        signature = self.policy.signature
        offsets = self._narrow_observations()
        narrowed = [] if _blurs_actions(signature) else list(_boxes(signature).values())
        if narrowed:
            for part in filter(None, (signature.actions, signature.change_limit)):
                part.float()
        for head in narrowed:
            head.low = _rounded_inward(head.space.low.ravel(), np.inf)
            head.high = _rounded_inward(head.space.high.ravel(), -np.inf)
            head.dtype = torch.float32 if head.dtype.is_floating_point else head.dtype
        self.step = ControlStep(
            signature,
            self.policy.decide,
            keeps_frames=not signature.takes_stacks,
            dtype=torch.float32,
            offsets=offsets,
        )

    def forward(
        self,
        observation: Any,
        action_mask: Tensor | None,
        memory: Tensor | None = None,
        last_reward: Tensor | None = None,
    ) -> Any:
        leaves = []
        for number, key in enumerate(self.policy.encoder.shapes):
            leaf, offset = leaf_value(observation, key), getattr(self, f"offset{number}", None)
            leaves.append(leaf if offset is None else leaf.to(offset.dtype) - offset)
        action, familiar, next_memory = self.step(leaves, action_mask, memory, last_reward)
        wanted = action, familiar if self._gives_familiar else None, next_memory
        outputs = tuple(one for one in wanted if one is not None)
        return outputs if len(outputs) > 1 else outputs[0]

    def _narrow_observations(self) -> dict[Key, Array]:
        """Make the encoder float32, and return the offsets that its inputs then lose."""
        encoder, dtypes = self.policy.encoder, _input_dtypes(self.policy.signature)
        leaves, means, offsets = leaf_spaces(self.policy.observation_space), [], {}
        is_wide = encoder.mean.dtype == torch.float64 and not self.policy.signature.is_raw
        for number, (key, (mean, _)) in enumerate(encoder.leaf_scalings().items()):
            if is_wide and isinstance(leaves[key], spaces.Box):
                offsets[key] = mean.astype(dtypes[key] if dtypes[key].kind == "f" else np.int64)
                shaped = torch.tensor(offsets[key].reshape(encoder.shapes[key]))
                self.register_buffer(f"offset{number}", shaped)
                mean = mean - offsets[key]
            means.append(mean)
        encoder.mean = torch.from_numpy(np.concatenate(means))
        encoder.float()
        return offsets


class _ProgramWithoutMask(_Program):
    """The same, with the names and the order of arguments that a caller without masks uses."""

    def forward(  # type: ignore[override]
        self, observation: Any, memory: Tensor | None = None, last_reward: Tensor | None = None
    ) -> Any:
        return super().forward(observation, None, memory, last_reward)


# Where float32 is exact enough


def _input_dtypes(signature: Signature) -> dict[Key, np.dtype[Any]]:
    leaves = leaf_spaces(signature.observation_space)
    return {
        key: _exported_dtype(leaves[key], float32_blurs(mean, scale))
        for key, (mean, scale) in signature.encoder.leaf_scalings().items()
    }


def _memory_layout(signature: Signature) -> MemoryLayout:
    return MemoryLayout(signature, keeps_frames=not signature.takes_stacks)


def _first_memory(signature: Signature, rows: int) -> Tensor | None:
    """Return the memory that begins so many episodes, or None if the program has no memory."""
    dtype = torch.float64 if _blurs_actions(signature) else torch.float32
    size = _memory_layout(signature).size
    return torch.zeros(rows, size, dtype=dtype) if size else None


def _exported_dtype(space: Space, is_blurred: bool) -> np.dtype[Any]:
    """Return float32 for a space of floats, unless they are wider and it would blur them."""
    dtype = np.dtype(space.dtype)
    is_kept = dtype.kind != "f" or (is_blurred and dtype == np.float64)
    return dtype if is_kept else np.dtype(np.float32)


def _blurs_actions(signature: Signature) -> bool:
    limit, places = signature.change_limit, signature.action_columns.places
    return any(
        _blurs_box(head, None if limit is None else limit.max_change[places[key]])
        for key, head in _boxes(signature).items()
    )


def _blurs_box(head: BoxHead, max_change: MaxChange | None) -> bool:
    if np.can_cast(head.space.dtype, np.float32):
        return False
    low, high = head.space.low.astype(np.float64), head.space.high.astype(np.float64)
    # An action with no range has nothing to blur, and whole numbers must stay apart.
    radius = np.where(high > low, high / 2 - low / 2, np.inf)
    if max_change:
        changes = np.reshape([change or np.inf for change in max_change], radius.shape)
        radius = np.minimum(radius, changes)
    spread = radius if head.dtype.is_floating_point else np.ones_like(radius)
    return float32_blurs(np.maximum(np.abs(low), np.abs(high)), spread)


def _rounded_inward(bound: Array, inward: float) -> Tensor:
    """Return the nearest float32 that does not lie outside the bound."""
    rounded = bound.astype(np.float32)
    is_outside = rounded < bound if inward > 0 else rounded > bound
    return torch.tensor(np.where(is_outside, np.nextafter(rounded, np.float32(inward)), rounded))


# Checking a program against its policy


def _trial_inputs(signature: Signature) -> tuple[dict[Key, Tensor], list[Tensor]]:
    """Return trial observations in the program's dtypes, and a list of the mask if there is one."""
    (leaves, mask), dtypes = signature.trial_inputs(), _input_dtypes(signature)
    rounded = {key: torch.tensor(leaf.numpy().astype(dtypes[key])) for key, leaf in leaves.items()}
    return rounded, [] if mask is None else [mask]


def _trial_rewards(signature: Signature, rows: int) -> list[Tensor]:
    """Return a list of the last rewards, if the program takes those."""
    return [torch.linspace(-1, 1, rows)] if signature.recall.last_reward else []


def _onnx_runner(content: bytes) -> Runner:
    """Return a function that runs a file in ONNX's own reference runtime."""
    from onnx.reference import ReferenceEvaluator

    runtime = ReferenceEvaluator(content)

    def run(leaves: dict[Key, Tensor], others: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = (tensor.numpy() for tensor in (*leaves.values(), *others))
        outputs = runtime.run(None, dict(zip(runtime.input_names, inputs, strict=True)))
        return [torch.tensor(output) for output in outputs]

    return run


@torch.no_grad()
def _require_same_actions(policy: Policy, run: Runner) -> None:
    """Raise unless a program's actions for the trial inputs are the policy's, up to rounding."""
    signature, (leaves, masks) = policy.signature, _trial_inputs(policy.signature)
    rows, outputs = len(next(iter(leaves.values()))), []

    def decide(seen: Sequence[Tensor], mask: Tensor | None) -> tuple[Any, Tensor | None]:
        outputs.append(policy.run_network(seen))
        return policy.decide(seen, mask)

    step = ControlStep(signature, decide, keeps_frames=not signature.takes_stacks)
    memory, columns = _first_memory(signature, rows), signature.action_columns
    own_memory = None if memory is None else memory.double()
    mask, rewards = masks[0] if masks else None, _trial_rewards(signature, rows)
    for _ in range(1 if memory is None else _TRIAL_STEPS):
        leaves = {key: leaf.roll(1, 0) for key, leaf in leaves.items()}
        results = run(leaves, masks if memory is None else [*masks, memory, *rewards])
        exported = nest_value(columns.space, dict(zip(columns.leaves, results, strict=False)))
        own, _, own_memory = step(list(leaves.values()), mask, own_memory, *rewards)
        if wrong := int((~_are_close(policy, own, exported, outputs[-1])).sum()):
            raise JobError(
                f"The exported program chose other actions than the policy for {wrong} of {rows} "
                "trial observations, so nothing was written. Try the other format, or use the "
                "policy through rbtool.load_policy."
            )
        if own_memory is not None:  # Both go on from one action, in case a tie fell differently.
            memory = results[-1]
            own_memory[:, step.layout.places["action"]] = columns.join(exported, torch.float64)


def _are_close(policy: Policy, own: Any, exported: Any, outputs: Tensor) -> Tensor:
    """Return which of a program's actions are the policy's, given the outputs of its network."""
    signature, flags = policy.signature, []
    for key, head in _boxes(signature).items():
        ours, theirs = leaf_value(own, key), leaf_value(exported, key)
        gaps = (theirs.double() - ours.double()).reshape(len(ours), -1).abs()
        rounding: Any = 1  # A whole number may round either way.
        if ours.is_floating_point():
            eps = max(torch.finfo(one.dtype).eps for one in (ours, theirs))
            # A max_change keeps a margin of a few roundings.
            rounding = (
                (5 if policy.max_change else 1) * eps * head.low.abs().maximum(head.high.abs())
            )
        flags.append((gaps <= _ACTION_TOLERANCE * head.radius + rounding).all(dim=1))
    swapped = outputs * (signature.action_vectors(own) - signature.action_vectors(exported))
    for place in policy.actions.choices:
        largest = outputs[:, place].abs().amax(dim=1)
        flags.append(swapped[:, place].sum(dim=1).abs() <= _SCORE_TOLERANCE * largest)
    return torch.stack(flags).all(dim=0)

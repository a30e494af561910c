"""What rbtool offers to programs. `python -m tests.promises.surface` writes the pin anew.

An entry is a name and a set of facts about it. A fact may go only where users gain by that, and
CHANGELOG.md must then give the upgrade step.
"""

import contextlib
import dataclasses
import inspect
import io
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from omegaconf import OmegaConf

import rbtool
import rbtool.compat
import rbtool.transforms
from rbtool.agents.cql import ActionValues
from rbtool.agents.loaded import LoadedAgent
from rbtool.agents.transitions import Transitions
from rbtool.buffers.rows import Rows
from rbtool.cli import output
from rbtool.cli.main import run
from rbtool.config.compose import ConfigRequest, resolve
from rbtool.config.groups import CONF, group_options
from rbtool.config.schemas import CollectConfig, TrainConfig
from rbtool.jobs.collect import CollectResult
from rbtool.jobs.train import TrainResult
from rbtool.logs.schema import ActionSchema, Schema, TimeSchema
from tests.analysis.support import documented_kinds
from tests.helpers import hasty_judging_settings
from tests.promises.samples import SAMPLES

PIN = Path(__file__).with_name("surface.txt")
MODULES = (rbtool, rbtool.transforms, rbtool.compat)
# Users meet these as results and arguments, and never import them.
UNEXPORTED = (ActionValues, CollectResult, LoadedAgent, Rows, TrainResult, Transitions)

_OPTION = re.compile(r"^  (?:(-\w), )?(--[\w-]+)(?: [<[](\w+(?:\|\w+)+))?", re.M)
_STATE = "state_dict load_state_dict"
_PART = f"{_STATE} dumps loads"
_BUFFER = (
    "sample next update_priority update_tensordict_priority is_prioritized empty"
    f" {_PART} load save dump set_seed append_transform insert_transform __len__ __iter__"
    " __getitem__ storage writer sampler"
)
_COLLECTOR = (
    f"next start wait update_policy_weights_ reset set_seed shutdown async_shutdown {_STATE}"
    " __iter__ __enter__"
)
_AGENT = f"update policy needs settings precision cuda_graphs {_STATE}"
_SLICES = "slice_len num_slices traj_key end_key strict_length flatten"
# The members that the docs offer. A subclass has those of its public bases too.
MEMBERS = {
    "ReplayBuffer": f"{_BUFFER} add extend __setitem__ share_memory write_count",
    "ReplayBufferEnsemble": _BUFFER,
    "RemoteReplayBuffer": f"{_BUFFER} add extend write_count shard_lengths close __enter__",
    "Storage": f"allocate set get append replace {_PART} __len__ __getitem__ __setitem__",
    "Writer": f"write add extend register_storage {_PART}",
    "Sampler": f"sample rng ran_out {_PART}",
    "PrioritizedSampler": "alpha beta eps priorities update_priority",
    **dict.fromkeys(
        ("SliceSampler", "SliceSamplerWithoutReplacement", "PrioritizedSliceSampler"), _SLICES
    ),
    "Collector": _COLLECTOR,
    **dict.fromkeys(
        ("MultiSyncCollector", "MultiAsyncCollector", "RayCollector"), f"{_COLLECTOR} restarts"
    ),
    "BraxEnv": "set_seed reset step rollout observation_space action_space",
    "Agent": "update policy",
    **dict.fromkeys(("AWAC", "BC", "DQN", "EDAC", "IQL", "SAC", "TD3BC", "ReBRAC"), _AGENT),
    "CQL": f"{_AGENT} critic_loss actor_loss penalty action_values",
    "Transitions": "observation next_observation action reward discount steps average metric",
    "Policy": "for_task forward outputs load_layers actions metadata observation_space "
    "action_space",
    "LoadedAgent": "predict_value sample_action policy",
    "Rows": "count take",
    "Logger": "log",
    "CsvLogger": "log",
    "TensorBoardLogger": "log close",
    "Transform": f"__call__ _apply_transform inv on_reset on_step forget {_STATE}",
    "Compose": "append insert",
    "ObservationNorm": "init_stats",
    "VecNorm": "freeze unfreeze",
}


# True today, but no promise.
_ACCIDENTS = {
    ("SqueezeTransform", "is a UnsqueezeTransform"),
    ("TensorStorage", "is a LazyTensorStorage"),
    ("PrioritizedReplayBuffer()", "sampler=None"),
    ("TensorDictPrioritizedReplayBuffer()", "sampler=None"),
}


def current():
    surface = defaultdict(set)
    for name, fact in {*python_facts(), *_commands(), *_configs(), *_results()} - _ACCIDENTS:
        surface[name].add(fact)
    return surface


def pinned():
    lines = (line.partition(": ") for line in PIN.read_text().splitlines())
    return {name: set(facts.split(" | ")) for name, _, facts in lines}


def lacking(surface, wanted):
    return {
        name: sorted(missing)
        for name, facts in wanted.items()
        if (missing := facts - surface.get(name, set()))
    }


def python_facts():
    exported = {}
    for module in MODULES:
        yield from ((module.__name__, name) for name in module.__all__)
        exported |= {name: getattr(module, name) for name in module.__all__}
    for name, value in exported.items():
        if not isinstance(value, type):
            yield from _signature(name, inspect.signature(value).parameters.values())
            continue
        for base in (*exported.values(), ValueError, RuntimeError):
            if base in value.__mro__ and base.__name__ != name:
                yield name, f"is a {base.__name__}"
        if not (issubclass(value, Exception) or getattr(value, "_is_protocol", False)):
            yield from _signature(name, _constructor(value))
        yield from _members(name, value)
    for cls in UNEXPORTED:
        yield from _members(cls.__name__, cls)


def _members(name, cls):
    if dataclasses.is_dataclass(cls) and name not in MEMBERS:
        yield from ((name, f".{field.name}") for field in dataclasses.fields(cls))
    for member in MEMBERS.get(name, "").split():
        if hasattr(cls, member) or member in _attributes(cls):
            yield name, f".{member}"
        value = getattr(cls, member, None)
        if callable(value) and not member.startswith("__"):
            parameters = inspect.signature(value).parameters.values()
            yield from _signature(f"{name}.{member}", [p for p in parameters if p.name != "self"])


def _attributes(cls):
    """Those that its source declares or assigns. Not every class can be built here."""
    own = (base for base in cls.__mro__ if base.__module__.startswith("rbtool."))
    source = "".join(map(inspect.getsource, own))
    return {*re.findall(r"self\.(\w+)(?=[^(\n]* = )", source), *re.findall(r"\n    (\w+):", source)}


def _constructor(cls):
    """Return its parameters, following `**options` into its bases and its `options_class`."""
    found = {}
    bases = [base for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    for base in [*bases, cls.options_class] if hasattr(cls, "options_class") else bases:
        _, *own = inspect.signature(base.__init__).parameters.values()
        taken = [p for p in own if not found or p.kind is p.KEYWORD_ONLY]
        found |= {p.name: p for p in taken if p.name not in found}
        if "options" not in (p.name for p in own):
            break
    return [p for p in found.values() if p.name != "options"]


def _signature(name, parameters):
    name, required = f"{name}()", []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield name, "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield name, f"{position + 1}. {parameter.name}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield name, f"{parameter.name}={parameter.default!r}"
    yield name, f"requires {', '.join(sorted(required)) or 'nothing'}"


def _commands():
    """From the help, whose form changes less between Typer's releases than its objects do."""
    for command in ("", *re.findall(r"^  ([a-z][a-z-]+)  +[A-Z]", _help(""), re.M)):
        name, text = f"$ rbtool {command}".strip(), _help(command)
        yield name, text.partition("[OPTIONS]")[2].partition("\n")[0].strip() or "no arguments"
        for short, flag, choices in _OPTION.findall(text):
            yield from ((name, one) for one in filter(None, (short, flag)))
            yield from ((name, f"{flag} {one}") for one in filter(None, choices.split("|")))


def _help(command):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        run([*command.split(), "--help"])
    return text.getvalue()


def _configs():
    for kind in (CollectConfig, TrainConfig):
        command = kind.command
        defaults = set(_keys(resolve(ConfigRequest(kind)).resolved.values))
        groups = group_options(command)
        for group, options in groups.items():
            yield f"config {command} {group}", f"default {options[0]}"
            yield from ((f"config {command} {group}", option) for option in options)
        yield from ((f"config {command}", key) for key in defaults)
    for file in CONF.glob("*/*.yaml"):
        if file.parent.name not in ("shared", "preset", "mode"):
            content = OmegaConf.to_container(OmegaConf.load(file))
            content.pop("defaults", None)
            yield from ((f"config {file.parent.name}={file.stem}", key) for key in _keys(content))
    sections = {"": Schema, "time.": TimeSchema, "action.": ActionSchema}
    for prefix, section in sections.items():
        yield from (("schema file", prefix + name) for name in section.__dataclass_fields__)


def _results():
    yield from (("problem kinds", kind) for kind in documented_kinds())
    for name in ("FAILED", "BAD_INPUT", "INTERRUPTED"):
        yield "exit codes", f"{name}={getattr(output, name)}"
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(contextlib.chdir(shutil.copytree(SAMPLES / "0.1.0", scratch / "copy")))
        for name, value in hasty_judging_settings().items():
            stack.enter_context(mock.patch(name, value))
        reports = {
            "inspect-buffer": rbtool.inspect_buffer("buffers/plain"),
            "convert": rbtool.convert("data/pendulum", "converted"),
            "evaluate RUN": rbtool.evaluate("runs/bc", episodes=1, data="data/pendulum"),
            "evaluate RUNS": rbtool.evaluate("runs/bc", "runs/iql", episodes=1),
            "export": rbtool.export("runs/bc", "policy.pt2"),
        }
    for command, report in reports.items():
        yield from ((f"$ rbtool {command} --json", key) for key in _json_keys(report))


def _json_keys(value, prefix=""):
    """A list's members count as one, and so do those of a dict whose keys come from the data."""
    if isinstance(value, dict) and prefix.endswith(("fields.", "settings.", "kwargs.")):
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from _json_keys(member, f"{prefix}*.")
    elif isinstance(value, dict):
        for key, member in value.items():
            yield prefix + key
            yield from _json_keys(member, f"{prefix}{key}.")


def _keys(node, prefix=""):
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from _keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value!r}"


if __name__ == "__main__":
    surface = current()
    for name, facts in lacking(surface, pinned()).items():
        print(f"Gone from {name}, so give its upgrade step in CHANGELOG.md: {' | '.join(facts)}")
    lines = (f"{name}: {' | '.join(sorted(surface[name]))}\n" for name in sorted(surface))
    PIN.write_text("".join(lines))

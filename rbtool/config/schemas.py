"""The types of the config's keys. Defaults and comments are in conf/.

A group that names a `_target_` is typed by that class, and is a plain dict here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from rbtool.config.checking import checked_arguments
from rbtool.config.variables import REFERENCES, sources_of
from rbtool.data.metadata import Place
from rbtool.errors import InputError, require_count, require_number, require_positive

Node: TypeAlias = dict[str, Any]
Schema = TypeVar("Schema")


def typed(schema: type[Schema], config: Mapping[str, Any], trust: bool = False) -> Schema:
    keys = {name: value for name, value in config.items() if name != REFERENCES}
    arguments = checked_arguments(schema, keys, "")
    sources = sources_of(config).items()
    references = {place[1:]: source.reference for place, source in sources if place[0] == "env"}
    arguments["env"] = replace(arguments["env"], references=references, trust=trust)
    return schema(**arguments)


@dataclass(frozen=True)
class EnvConfig:
    id: str | None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Node] = field(default_factory=list)
    transforms: list[Node] = field(default_factory=list)
    num_envs: int = 1
    vector: Literal["native", "envpool", "brax"] | None = None
    ref_min_score: float | None = None
    ref_max_score: float | None = None
    references: dict[Place, str] = field(default_factory=dict)
    """What to save in place of each value that an environment variable gave."""
    trust: bool = False
    """Whether a recorded environment may import code and read variables."""

    NOT_KEYS: ClassVar = ("references", "trust")

    def __post_init__(self) -> None:
        require_count("env.num_envs", self.num_envs)
        if (self.ref_min_score, self.ref_max_score) != (None, None):
            require_number("env.ref_min_score", self.ref_min_score)
            require_number("env.ref_max_score", self.ref_max_score)
            if self.ref_min_score >= self.ref_max_score:  # type: ignore[operator]
                raise InputError("env.ref_max_score must be above env.ref_min_score.")


@dataclass(frozen=True)
class DeviceConfig:
    policy: str = "auto"
    env: str = "cpu"
    storage: str = "cpu"


@dataclass(frozen=True)
class JobConfig:
    seed: int
    out: Path | None
    overwrite: bool
    env: EnvConfig
    storage: Node
    writer: Node
    sampler: Node
    device: DeviceConfig

    def __post_init__(self) -> None:
        require_count("seed", self.seed, minimum=0)
        require_number("seed", self.seed, 0, 2**63 - 1)
        may_be_brax = self.env.vector == "brax" or self.env.id == "auto"
        if self.device.env != "cpu" and not (self.env.transforms or may_be_brax):
            raise InputError(
                f"device.env is '{self.device.env}', but Gymnasium environments run on the CPU, "
                "and there are no env.transforms to run there. Use device.env=cpu."
            )


@dataclass(frozen=True)
class ShardsConfig:
    """The keys under `buffer` that put a collector's steps in Ray actors."""

    num_shards: int | None = None
    address: str | None = None
    remote_configs: Node | list[Node] | None = None

    def __post_init__(self) -> None:
        if self.num_shards is not None:
            require_count("buffer.num_shards", self.num_shards)
        for key in ("address", "remote_configs"):
            if self.num_shards is None and getattr(self, key) is not None:
                raise InputError(
                    f"buffer.{key} is for a remote buffer. Set buffer.num_shards, or remove it."
                )


@dataclass(frozen=True)
class CollectBufferConfig(ShardsConfig):
    write_transforms: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class CollectConfig(JobConfig):
    buffer: CollectBufferConfig
    policy: Node
    collector: Node
    append: bool
    commit_seconds: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("commit_seconds", self.commit_seconds, low=0)
        if self.append and self.overwrite:
            raise InputError("append=true and overwrite=true contradict each other. Keep one.")
        if self.append and self.out is None:
            raise InputError("append=true needs a buffer to add to. Name it with out=FOLDER.")


@dataclass(frozen=True)
class LoopConfig:
    steps: int | None
    batch_size: int
    precision: Literal["auto", "float32", "bfloat16"]
    log_every: int
    eval_every: int | None
    eval_episodes: int | None
    checkpoint_every: int | None = None
    data_weights: list[float] | None = None
    updates_per_frame: float | None = None
    push_every: int | None = None
    offline_ratio: float | None = None
    holdout: float = 0.0
    holdout_by: Literal["episode", "time"] | None = None

    def __post_init__(self) -> None:
        least = dict.fromkeys(
            ("steps", "batch_size", "log_every", "eval_episodes", "push_every"), 1
        )
        for name, minimum in (least | {"eval_every": 0, "checkpoint_every": 0}).items():
            if (count := getattr(self, name)) is not None:
                require_count(f"train.{name}", count, minimum)
        for weight in self.data_weights or ():
            require_positive("Each of train.data_weights", weight)
        if self.updates_per_frame is not None:
            require_positive("train.updates_per_frame", self.updates_per_frame)
        if not 0 <= self.holdout < 1:
            raise InputError(f"train.holdout is a share from 0 up to 1, not {self.holdout}.")
        if self.holdout_by and not self.holdout:
            raise InputError("train.holdout_by needs a share to hold out. Set train.holdout=0.2.")
        if self.offline_ratio is not None and not 0 < self.offline_ratio < 1:
            raise InputError(
                f"train.offline_ratio must be between 0 and 1, not {self.offline_ratio}. For fresh "
                "steps alone, pass mode=online with init_from."
            )


@dataclass(frozen=True)
class TrainBufferConfig(ShardsConfig):
    transforms: list[Node] = field(default_factory=list)
    prefetch: int | None = None
    n_step: int | None = None
    frame_stack: int | None = None


@dataclass(frozen=True)
class TrainConfig(JobConfig):
    buffer: TrainBufferConfig
    mode: Literal["offline", "online", "finetune"]
    data: Path | list[Path] | None
    schema: Path | dict[str, Any] | None
    allow_pickle: bool
    init_from: Path | None
    inherit: bool
    agent: Node
    collector: Node
    logger: Node
    train: LoopConfig

    @property
    def data_paths(self) -> list[Path]:
        return self.data if isinstance(self.data, list) else [self.data] if self.data else []

    @property
    def from_scratch(self) -> bool:
        return self.mode == "online" and self.init_from is None

    def __post_init__(self) -> None:
        super().__post_init__()
        loop, collecting = self.train, ("online", "finetune")
        for key, (is_set, modes) in {
            "env.num_envs": (self.env.num_envs != 1, collecting),
            "device.env": (self.device.env != "cpu", collecting),
            "buffer.num_shards": (self.buffer.num_shards, collecting),
            "train.updates_per_frame": (loop.updates_per_frame, collecting),
            "train.push_every": (loop.push_every, collecting),
            "train.offline_ratio": (loop.offline_ratio, ("finetune",)),
            "train.holdout": (loop.holdout, ("offline", "finetune")),
            "train.data_weights": (loop.data_weights, ("offline", "finetune")),
        }.items():
            if is_set and self.mode not in modes:
                raise InputError(
                    f"{key} is for mode={' or '.join(modes)}, not {self.mode}. Remove it."
                )
        if self.mode == "finetune" and self.init_from is None:
            raise InputError("mode=finetune needs the run to go on from. Pass init_from=RUN.")
        if self.env.transforms:
            raise InputError(
                "env.transforms is for collect, since a saved policy would run without them. Use "
                "env.wrappers, or for samples buffer.transforms."
            )
        if self.env.id is None and (self.env.kwargs or self.env.wrappers or self.env.vector):
            raise InputError("The keys under env need an environment. Set env.id, or remove them.")

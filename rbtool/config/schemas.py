"""The typed configs of `collect` and `train`, with the rules among their keys.

The defaults, and a comment on each key, are in conf/. A default here serves a saved config from a
release that lacked the key. A node that has a `_target_` is a plain dict, since its class types it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import SkipValidation

from rbtool.config.groups import AUTO, default_training_collector, option_of
from rbtool.config.resolved import ResolvedConfig
from rbtool.config.targets import ConfigPath, ConfigText, Node
from rbtool.errors import InputError
from rbtool.logs.schema import Duration
from rbtool.options import (
    Count,
    CountOrZero,
    Finite,
    Fraction,
    OptionError,
    Options,
    Positive,
    PositiveOrZero,
    Range,
    require_known,
)


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Options):
    """The keys under `env`."""

    id: ConfigText | None
    kwargs: dict[Any, Any] = field(default_factory=dict)
    wrappers: list[Node] = field(default_factory=list)
    transforms: list[Node] = field(default_factory=list)
    num_envs: Count = 1
    vector: Literal["native", "envpool", "brax"] | None = None
    ref_min_score: Finite | None = None
    ref_max_score: Finite | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.ref_min_score, self.ref_max_score
        if (low is None) != (high is None):
            raise OptionError("ref_min_score", "and env.ref_max_score go together. Set both.")
        if low is not None and high is not None and low >= high:
            raise OptionError("ref_max_score", "must be above env.ref_min_score.")


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(Options):
    """The keys under `device`."""

    policy: ConfigText = "auto"
    env: ConfigText = "cpu"
    storage: ConfigText = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, name in vars(self).items():
            if name.partition(":")[0] == "meta":
                raise OptionError(key, "cannot be meta, which holds no values. Use cpu or cuda.")


@dataclass(frozen=True, kw_only=True)
class BufferConfig(Options):
    """The keys under `buffer` that both commands have. They put collected steps in Ray actors."""

    num_shards: Count | None = None
    address: ConfigText | None = None
    remote_configs: Node | list[Node] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("address", "remote_configs"):
            if self.num_shards is None and getattr(self, key) is not None:
                raise OptionError(
                    key, "is for a remote buffer. Set buffer.num_shards, or remove it."
                )


@dataclass(frozen=True, kw_only=True)
class CollectBufferConfig(BufferConfig):
    write_transforms: list[Node] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TrainBufferConfig(BufferConfig):
    transforms: list[Node] = field(default_factory=list)
    prefetch: int | None = None
    n_step: int | None = None
    frame_stack: int | None = None
    hindsight: bool = False
    hindsight_share: Fraction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hindsight_share is not None and not self.hindsight:
            raise OptionError("hindsight_share", "needs buffer.hindsight=true. Set that too.")


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Options):
    """The keys under `train`."""

    steps: Count | None
    batch_size: Count
    precision: Literal["auto", "float32", "bfloat16"]
    log_every: Count
    eval_every: CountOrZero | None
    eval_episodes: Count | None
    budget: Duration | None = None
    checkpoint_every: CountOrZero | None = None
    data_weights: list[Positive] | None = None
    updates_per_frame: Positive | None = None
    push_every: Count | None = None
    offline_ratio: Fraction | None = None
    holdout: Fraction | None = None
    holdout_by: Literal["episode", "time"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.holdout == 1:
            raise OptionError("holdout", "must be a share below 1, to leave steps to train on.")
        if self.offline_ratio in (0, 1):
            raise OptionError(
                "offline_ratio",
                f"must be between 0 and 1, not {self.offline_ratio}. To learn from fresh steps "
                "alone, pass mode=online with init_from.",
            )


@dataclass(frozen=True, kw_only=True)
class JobConfig(Options):
    """The keys that both commands have, and how the job was asked for."""

    command: ClassVar[str]

    seed: Annotated[int, Range(0, 2**63 - 1)]
    out: ConfigPath | None
    overwrite: bool
    env: EnvConfig
    storage: Node
    writer: Node
    sampler: Node
    collector: Node
    buffer: BufferConfig
    device: DeviceConfig

    # The remaining fields are not config keys.
    resolved: SkipValidation[ResolvedConfig] = field(repr=False)
    """The same keys as plain values, with which of them the user gave and what may be saved."""
    resuming: bool = False
    """Whether the job goes on with the run in `out`."""
    trust: bool = False
    """Whether files may name code to import and environment variables to read."""

    @classmethod
    def of(cls, resolved: ResolvedConfig, *, resuming: bool = False, trust: bool = False) -> Self:
        """Check a resolved config's keys and their types."""
        others = {"resolved": resolved, "resuming": resuming, "trust": bool(trust)}
        require_known(resolved.values, [one.name for one in fields(cls) if one.name not in others])
        return cls.from_keys(resolved.values | others)

    def with_keys(self, changes: Mapping[str, Any]) -> Self:
        """Return a checked copy in which some dotted keys have other values."""
        return self.of(self.resolved.with_keys(changes), resuming=self.resuming, trust=self.trust)

    def __post_init__(self) -> None:
        super().__post_init__()
        may_be_brax = self.env.vector == "brax" or self.env.id == "auto"
        if self.device.env != "cpu" and not (self.env.transforms or may_be_brax):
            raise InputError(
                f"device.env is '{self.device.env}', but Gymnasium environments run on the CPU, "
                "and there are no env.transforms to run there. Use device.env=cpu."
            )


@dataclass(frozen=True, kw_only=True)
class CollectConfig(JobConfig):
    command: ClassVar[str] = "collect"

    buffer: CollectBufferConfig
    policy: Node
    append: bool
    commit_seconds: PositiveOrZero

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.append and self.overwrite:
            raise InputError("append=true and overwrite=true contradict each other. Keep one.")
        if self.append and self.out is None:
            raise InputError("append=true needs a buffer to add to. Name it with out=FOLDER.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(JobConfig):
    command: ClassVar[str] = "train"

    buffer: TrainBufferConfig
    mode: Literal["offline", "online", "finetune"]
    data: ConfigPath | list[ConfigPath] | None
    schema: ConfigPath | dict[Any, Any] | None
    allow_pickle: bool
    init_from: ConfigPath | None
    inherit: bool
    agent: Node
    logger: Node
    train: LoopConfig

    @property
    def data_paths(self) -> list[Path]:
        if self.data is None:
            return []
        return self.data if isinstance(self.data, list) else [self.data]

    @property
    def is_auto(self) -> bool:
        return option_of("agent", self.agent.get("_target_")) == AUTO

    @property
    def from_scratch(self) -> bool:
        """Whether the agent starts untrained, and learns only from what it collects."""
        return self.mode == "online" and self.init_from is None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train.holdout_by and not (self.train.holdout or self.is_auto):
            raise InputError("train.holdout_by needs a share to hold out. Set train.holdout=0.2.")
        if self.buffer.hindsight and self.is_auto:
            raise InputError(
                "agent=auto judges policies by the logged goals, and takes no buffer.hindsight. "
                "Name an agent, such as agent=iql."
            )
        self._require_keys_of_this_mode()
        if self.mode == "finetune" and self.init_from is None:
            raise InputError("mode=finetune needs the run to go on from. Pass init_from=RUN.")
        if self.env.transforms:
            raise InputError(
                "env.transforms is for collect, since a saved policy would run without them. Use "
                "env.wrappers, or buffer.transforms to change the samples."
            )
        if self.env.id is None and (self.env.kwargs or self.env.wrappers or self.env.vector):
            raise InputError("The keys under env need an environment. Set env.id, or remove them.")
        if self.mode == "offline":
            self._require_default_collector()

    def _require_keys_of_this_mode(self) -> None:
        collecting, with_data = ("online", "finetune"), ("offline", "finetune")
        rules = [
            ("env.num_envs", self.env.num_envs != 1, collecting),
            ("device.env", self.device.env != "cpu", collecting),
            ("buffer.num_shards", self.buffer.num_shards, collecting),
            ("train.updates_per_frame", self.train.updates_per_frame, collecting),
            ("train.push_every", self.train.push_every, collecting),
            ("train.offline_ratio", self.train.offline_ratio, ("finetune",)),
            ("train.holdout", self.train.holdout, with_data),
            ("train.data_weights", self.train.data_weights, with_data),
        ]
        for key, is_set, modes in rules:
            if is_set and self.mode not in modes:
                raise InputError(
                    f"{key} is for mode={' or '.join(modes)}, not {self.mode}. Remove it."
                )

    def _require_default_collector(self) -> None:
        defaults = default_training_collector()
        for key, value in self.collector.items():
            if key not in defaults or defaults[key] != value:
                name = "collector" if key == "_target_" else f"collector.{key}"
                raise InputError(
                    f"Offline training collects nothing. Remove {name}, or pass mode=online."
                )

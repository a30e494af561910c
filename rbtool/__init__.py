"""Experience replay and offline reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rbtool.version import __version__ as __version__

if TYPE_CHECKING:
    from rbtool.agents.awac import AWAC
    from rbtool.agents.base import Agent, Loss
    from rbtool.agents.bc import BC
    from rbtool.agents.calql import CalQL
    from rbtool.agents.cql import CQL
    from rbtool.agents.dqn import DQN
    from rbtool.agents.edac import EDAC
    from rbtool.agents.iql import IQL
    from rbtool.agents.model_based import ModelBased
    from rbtool.agents.rebrac import ReBRAC
    from rbtool.agents.sac import SAC
    from rbtool.agents.td3_bc import TD3BC
    from rbtool.buffers.ensemble import ReplayBufferEnsemble
    from rbtool.buffers.ensemble_parts import SamplerEnsemble, StorageEnsemble, WriterEnsemble
    from rbtool.buffers.replay_buffer import ReplayBuffer
    from rbtool.buffers.samplers.base import RandomSampler, Sampler
    from rbtool.buffers.samplers.passes import SamplerWithoutReplacement
    from rbtool.buffers.samplers.prioritized import PrioritizedSampler
    from rbtool.buffers.samplers.slices import (
        PrioritizedSliceSampler,
        SliceSampler,
        SliceSamplerWithoutReplacement,
    )
    from rbtool.buffers.storages.base import Storage
    from rbtool.buffers.storages.list import ListStorage
    from rbtool.buffers.storages.memmap import LazyMemmapStorage
    from rbtool.buffers.storages.tensor import CompressedStorage, LazyTensorStorage, TensorStorage
    from rbtool.buffers.writers.base import RoundRobinWriter, Writer
    from rbtool.buffers.writers.max_value import MaxValueWriter
    from rbtool.collectors.collector import Collector
    from rbtool.collectors.exploration import EpsilonGreedy, GaussianNoise
    from rbtool.collectors.multi import MultiAsyncCollector, MultiSyncCollector
    from rbtool.collectors.policies import RandomPolicy
    from rbtool.config.auto import Auto
    from rbtool.distributed.buffer import RemoteReplayBuffer
    from rbtool.distributed.collector import RayCollector
    from rbtool.envs.brax_env import BraxEnv
    from rbtool.errors import InputError, JobError, WorkerError
    from rbtool.jobs.convert import convert
    from rbtool.jobs.evaluate import evaluate
    from rbtool.jobs.export import export
    from rbtool.jobs.functions import collect, train
    from rbtool.jobs.inspect_buffer import inspect_buffer
    from rbtool.jobs.load_agent import load_agent
    from rbtool.jobs.save_policy import save_policy
    from rbtool.models.policy import Policy
    from rbtool.models.policy_file import load_policy
    from rbtool.models.signature import Task
    from rbtool.sources import load_dataset
    from rbtool.training.loggers import CsvLogger, Logger, TensorBoardLogger, WandbLogger

# Exports load at first use, because most of them import torch, which takes seconds.
_MODULES = {
    "AWAC": "agents.awac",
    "Agent": "agents.base",
    "Auto": "config.auto",
    "BC": "agents.bc",
    "BraxEnv": "envs.brax_env",
    "CQL": "agents.cql",
    "CalQL": "agents.calql",
    "Collector": "collectors.collector",
    "CompressedStorage": "buffers.storages.tensor",
    "CsvLogger": "training.loggers",
    "DQN": "agents.dqn",
    "EDAC": "agents.edac",
    "EpsilonGreedy": "collectors.exploration",
    "GaussianNoise": "collectors.exploration",
    "IQL": "agents.iql",
    "ModelBased": "agents.model_based",
    "InputError": "errors",
    "JobError": "errors",
    "LazyMemmapStorage": "buffers.storages.memmap",
    "LazyTensorStorage": "buffers.storages.tensor",
    "ListStorage": "buffers.storages.list",
    "Logger": "training.loggers",
    "Loss": "agents.base",
    "MaxValueWriter": "buffers.writers.max_value",
    "MultiAsyncCollector": "collectors.multi",
    "MultiSyncCollector": "collectors.multi",
    "Policy": "models.policy",
    "PrioritizedSampler": "buffers.samplers.prioritized",
    "PrioritizedSliceSampler": "buffers.samplers.slices",
    "RandomPolicy": "collectors.policies",
    "RandomSampler": "buffers.samplers.base",
    "RayCollector": "distributed.collector",
    "ReBRAC": "agents.rebrac",
    "RemoteReplayBuffer": "distributed.buffer",
    "ReplayBuffer": "buffers.replay_buffer",
    "ReplayBufferEnsemble": "buffers.ensemble",
    "RoundRobinWriter": "buffers.writers.base",
    "SAC": "agents.sac",
    "Sampler": "buffers.samplers.base",
    "SamplerEnsemble": "buffers.ensemble_parts",
    "SamplerWithoutReplacement": "buffers.samplers.passes",
    "SliceSampler": "buffers.samplers.slices",
    "SliceSamplerWithoutReplacement": "buffers.samplers.slices",
    "Storage": "buffers.storages.base",
    "StorageEnsemble": "buffers.ensemble_parts",
    "TD3BC": "agents.td3_bc",
    "Task": "models.signature",
    "TensorBoardLogger": "training.loggers",
    "TensorStorage": "buffers.storages.tensor",
    "WandbLogger": "training.loggers",
    "WorkerError": "errors",
    "Writer": "buffers.writers.base",
    "WriterEnsemble": "buffers.ensemble_parts",
    "collect": "jobs.functions",
    "convert": "jobs.convert",
    "evaluate": "jobs.evaluate",
    "export": "jobs.export",
    "inspect_buffer": "jobs.inspect_buffer",
    "load_agent": "jobs.load_agent",
    "load_dataset": "sources",
    "load_policy": "models.policy_file",
    "save_policy": "jobs.save_policy",
    "train": "jobs.functions",
}

__all__ = [
    "AWAC",
    "BC",
    "CQL",
    "DQN",
    "EDAC",
    "IQL",
    "SAC",
    "TD3BC",
    "Agent",
    "Auto",
    "BraxEnv",
    "CalQL",
    "Collector",
    "CompressedStorage",
    "CsvLogger",
    "EpsilonGreedy",
    "GaussianNoise",
    "InputError",
    "JobError",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "Logger",
    "Loss",
    "MaxValueWriter",
    "ModelBased",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "Policy",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomPolicy",
    "RandomSampler",
    "RayCollector",
    "ReBRAC",
    "RemoteReplayBuffer",
    "ReplayBuffer",
    "ReplayBufferEnsemble",
    "RoundRobinWriter",
    "Sampler",
    "SamplerEnsemble",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "Storage",
    "StorageEnsemble",
    "Task",
    "TensorBoardLogger",
    "TensorStorage",
    "WandbLogger",
    "WorkerError",
    "Writer",
    "WriterEnsemble",
    "collect",
    "convert",
    "evaluate",
    "export",
    "inspect_buffer",
    "load_agent",
    "load_dataset",
    "load_policy",
    "save_policy",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rbtool' has no attribute {name!r}")
    return getattr(import_module(f"rbtool.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)

"""What collecting and training both make of their configs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rbtool.buffers.tensors import resolve_device
from rbtool.config.building import Blueprint, build_nested
from rbtool.config.schemas import CollectConfig, JobConfig, Node, TrainConfig
from rbtool.errors import InputError


def build_parts(config: JobConfig) -> dict[str, Any]:
    storage = Blueprint("storage", config.storage)
    device = resolve_device(config.device.storage)
    if device != torch.device("cpu") and not storage.takes("device"):
        raise InputError(f"{config.storage['_target_']} takes no device. Use device.storage=cpu.")
    return {
        "storage": storage.build(device=device),
        "writer": Blueprint("writer", config.writer).build(),
        "sampler": Blueprint("sampler", config.sampler).build(),
    }


def shard_options(config: CollectConfig | TrainConfig) -> dict[str, Any] | None:
    """What a remote buffer takes besides a local one's options. None for a local buffer."""
    keys = config.buffer
    if keys.num_shards is None:
        return None
    address = keys.address or config.collector.get("address")
    return {
        "num_shards": keys.num_shards,
        "address": address,
        "remote_configs": keys.remote_configs,
    }


def build_transforms(nodes: list[Node], path: str) -> list[Any]:
    for number, node in enumerate(nodes):
        if "_target_" not in node:
            raise InputError(
                f"{path}.{number} has no _target_. Name the transform's class with it."
            )
    return build_nested(nodes, path)


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """A user's own class may draw from torch's generator. Its state is put back afterwards."""
    with torch.random.fork_rng(
        range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    ):
        torch.manual_seed(seed)
        yield

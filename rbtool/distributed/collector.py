"""The collector whose workers are Ray actors, on this machine or on a cluster."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from rbtool.collectors.multi import MultiCollector
from rbtool.collectors.policies import device_of
from rbtool.collectors.workers.pool import WorkerHost
from rbtool.collectors.workers.schedules import FirstComeBatches, JointBatches
from rbtool.distributed.ray_host import RayHost
from rbtool.distributed.remote_configs import AMOUNTS, RemoteConfigs, configs_for_each
from rbtool.envs.recipes import EnvSource
from rbtool.errors import InputError, nearest

_ACTOR_OPTIONS = (
    *AMOUNTS,
    *("resources", "accelerator_type", "label_selector", "scheduling_strategy", "runtime_env"),
)


class RayCollector(MultiCollector):
    """Workers are Ray actors. They write straight to a `RemoteReplayBuffer`.

    Args:
        address: The cluster's head, as "host:port" or "auto". With None, Ray is used as it is
            already connected, or else a local instance starts that contacts no other host.
        sync: Whether batches are as `MultiSyncCollector`'s, and not as `MultiAsyncCollector`'s.
        remote_configs: Ray's actor options, such as `num_cpus`: one dict, or one for each worker.
        num_collectors: TorchRL's name for `num_workers`.
        max_restarts: How many lost or failed workers to replace. None is as many as there are.
        options: Those of the collectors with local workers.
    """

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        address: str | None = None,
        sync: bool = False,
        remote_configs: RemoteConfigs = None,
        num_collectors: int | None = None,
        cat_results: Literal["stack", 0, -1] | None = None,
        preemptive_threshold: float | None = None,
        max_restarts: int | None = None,
        worker_timeout: float | None = 60.0,
        **options: Any,
    ) -> None:
        for_sync = {"cat_results": cat_results, "preemptive_threshold": preemptive_threshold}
        for name, value in for_sync.items():
            if value is not None and not sync:
                raise InputError(
                    f"{name} is for a batch of all workers. Set sync, or leave it out."
                )
        if num_collectors is not None:
            if options.get("num_workers") not in (None, num_collectors):
                raise InputError("num_collectors is another name for num_workers. Keep one.")
            options["num_workers"] = num_collectors
        self._schedule = (
            JointBatches(cat_results, preemptive_threshold) if sync else FirstComeBatches()
        )
        self._address, self._remote_configs = address, remote_configs
        self._worker_timeout = worker_timeout
        super().__init__(
            create_env_fn,
            policy,
            max_restarts=max_restarts,
            worker_timeout=worker_timeout,
            **options,
        )

    def _make_host(self, use_buffers: bool | None) -> WorkerHost:
        if use_buffers:
            raise InputError(
                "use_buffers is shared memory, which Ray's workers lack. Leave it out."
            )
        configs = _worker_options(self._remote_configs, self.num_workers, self._default_config())
        buffer, write_handle = self.replay_buffer, getattr(self.replay_buffer, "write_handle", None)
        # These need every step in one process before it is written.
        self._workers_write = (
            buffer is not None
            and write_handle is not None
            and self._delivery.postproc is None
            and self.total_episodes is None
            and not buffer.transform.has_inverse
        )
        handles = write_handle if self._workers_write else None
        return RayHost(self._address, configs, self._worker_timeout, handles)

    def _default_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        plan = self._plan
        acting = plan.policy is not None and (plan.policy_device or device_of(plan.policy))
        if any(device and device.type == "cuda" for device in (acting, plan.env_device)):
            # All share one GPU, as local workers do. Ray counts in ten-thousandths.
            config["num_gpus"] = math.floor(10_000 / self.num_workers) / 10_000
        return config


def _worker_options(
    given: RemoteConfigs, count: int, defaults: Mapping[str, Any]
) -> list[dict[str, Any]]:
    configs = configs_for_each(given, count, "workers")
    for name in (name for config in configs for name in config):
        if name not in _ACTOR_OPTIONS:
            raise InputError(f"remote_configs cannot set '{name}'. {nearest(name, _ACTOR_OPTIONS)}")
    return [{**defaults, **config} for config in configs]

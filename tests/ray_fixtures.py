"""Ray for the tests: only where loopback is the one network interface, as in scripts/offline."""

import importlib.util
import shutil
import socket

import pytest

from rbtool.distributed import cluster

LOGICAL_CPUS = 8
OBJECT_STORE_BYTES = 200 << 20
# Ray would start a process for each CPU, and take a minute to give up on a silent node.
_LEAN = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}


def skip_unless_ray_may_start():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("starts Ray, so it runs only under scripts/offline")


@pytest.fixture(scope="module")
def local_ray():
    """The `ray` module, connected to a local instance. A module cannot also use `two_nodes`."""
    skip_unless_ray_may_start()
    ray = cluster.start_local(
        num_cpus=LOGICAL_CPUS, object_store_memory=OBJECT_STORE_BYTES, _system_config=dict(_LEAN)
    )
    yield ray
    ray.shutdown(wait_for_processes=True)


class TwoNodes:
    """A head, which has the resource "head", and a second node, which has "second"."""

    def __init__(self, folder):
        with cluster.private_settings(folder) as self.ray:
            from ray.cluster_utils import Cluster

            self._cluster = Cluster()
            self._add_node("head", _system_config=dict(_LEAN))
            self._second = self._add_node("second")
        self.address = self._cluster.address

    def kill_second_node(self):
        """Its actors may answer for about a second more."""
        self._cluster.remove_node(self._second, allow_graceful=False)

    def end(self):
        self.ray.shutdown()
        self._cluster.shutdown()

    def _add_node(self, name, **options):
        return self._cluster.add_node(
            num_cpus=LOGICAL_CPUS,
            resources={name: 100},
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            node_ip_address=cluster.LOOPBACK,
            **options,
        )


@pytest.fixture
def two_nodes(monkeypatch):
    """A new cluster on loopback, which this process has joined on its head."""
    skip_unless_ray_may_start()
    folder = cluster.short_temp_folder()
    nodes = TwoNodes(folder)
    # So that this process, and any that it starts, can join.
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(folder / cluster.TOKEN_FILE))
    monkeypatch.setenv("RAY_TMPDIR", str(folder))
    try:
        cluster.connect(nodes.address)
        yield nodes
    finally:
        nodes.end()
        shutil.rmtree(folder, ignore_errors=True)

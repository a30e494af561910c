import re
import shutil
import socket
import subprocess
import sys

import pytest

from rbtool import InputError
from rbtool.distributed import cluster
from tests.helpers import child_environment


@pytest.fixture
def own_port():
    """Bound, so that nobody else has it, and closed until it listens."""
    with socket.socket() as own:
        own.bind((cluster.LOOPBACK, 0))
        yield own


def address_of(own):
    return "{}:{}".format(*own.getsockname())


def test_a_missing_extra_is_one_line(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    outcome = cli.run("collect collector=ray out=d")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert 'pip install ".[ray]"' in outcome.err


def test_a_closed_port_is_one_line(cli, own_port):
    pytest.importorskip("ray")
    outcome = cli.run(f"collect collector=ray collector.address={address_of(own_port)} out=d")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "No Ray cluster answers" in outcome.err
    assert "ray start --head" in outcome.err


@pytest.mark.parametrize("address", ["", "head", "head:port", "ray://head:10001", 6379])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="host:port"):
        cluster.connect(address)


@pytest.mark.ray
@pytest.mark.slow
def test_a_port_that_is_not_rays_is_refused(own_port):
    own_port.listen()
    with pytest.raises(InputError, match="Ray cannot join"):
        cluster.connect(address_of(own_port))


@pytest.mark.ray
@pytest.mark.campaign
def test_a_missing_token_is_one_short_line(two_nodes, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH")
    monkeypatch.setenv("HOME", str(tmp_path))
    code = f"from rbtool.distributed import cluster; cluster.connect({two_nodes.address!r})"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=child_environment()
    )
    assert "token is missing or wrong. Set RAY_AUTH_TOKEN" in done.stderr.splitlines()[-1]


def test_rays_logs_are_plain_and_short_on_standard_error(capsys):
    ray = pytest.importorskip("ray")
    cluster._send_logs_to_stderr(ray)
    news = "Raylet is terminated. Last 20 lines of the Raylet logs:\n    [state-dump]\n"
    ray._private.worker.print_to_stdstream(
        {"lines": [news], "pid": "raylet", "is_err": False}, ignore_prefix=False
    )
    assert capsys.readouterr() == ("", "(raylet) Raylet is terminated.\n")


DEFAULT_START = """
import os, signal
from pathlib import Path
from rbtool.distributed import cluster

state = lambda: (dict(os.environ), signal.getsignal(signal.SIGTERM))
before = state()
ray = cluster.connect()
assert state() == before
assert ray.get(ray.remote(lambda: Path.home()).remote()) == Path.home()
assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)
print(ray._private.worker.global_worker.node.get_temp_dir_path())
"""


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_default_start_stays_on_this_machine_and_leaves_nothing(tmp_path):
    trace = tmp_path / "trace"
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", trace]
    command = [*tracer, sys.executable, "-c", DEFAULT_START]
    done = subprocess.run(command, capture_output=True, text=True, env=child_environment())
    assert done.returncode == 0, done.stderr
    calls = trace.read_text()
    hosts = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', calls))
    assert hosts - {"::1"} == {cluster.LOOPBACK}
    assert "htons(53)" not in calls  # A resolver on loopback would pass the question on.
    assert not (tmp_path / done.stdout.strip()).parent.exists()


INTERRUPTED_START = """
import signal, sys, ray
from rbtool.distributed import cluster

def connect(node, *more, connect=ray._private.worker.connect, **options):
    print(node.get_temp_dir_path())
    signal.raise_signal(signal.SIGINT)
    connect(node, *more, **options)

ray._private.worker.connect = connect
try:
    cluster.connect()
except KeyboardInterrupt:
    sys.exit(130 if ray.is_initialized() else 1)
"""


@pytest.mark.ray
@pytest.mark.campaign
def test_ctrl_c_waits_for_the_start_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_START]
    done = subprocess.run(command, capture_output=True, text=True, env=child_environment())
    assert done.returncode == 130, done.stderr
    assert not (tmp_path / done.stdout.strip()).parent.exists()

"""Starting a local Ray instance that contacts no other host, or joining a cluster."""

import atexit
import io
import os
import re
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rbtool.errors import InputError, missing_extra, one_line
from rbtool.interrupts import uninterrupted

LOOPBACK = "127.0.0.1"
TOKEN_FILE = "token"

_SECONDS_TO_REACH = 3.0
_LONGEST_TEMP_PATH = 16
"""Ray's sockets lie some 90 characters below it, and a socket's path may have 107."""
_HOW_TO_START = (
    "Start it with `ray start --head` and give the address that this prints, or leave the "
    "address out for a local instance."
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RAYLET_LOG = re.compile(r"\s*Last \d+ lines of the Raylet logs:.*", re.DOTALL)
"""Ray adds them to the news of a lost node, where they would bury what the loss costs."""

_own_address: str | None = None


def connect(address: str | None = None) -> Any:
    """The `ray` module, connected: as it already is, to `address`, or to a new local instance."""
    if address is not None and address != "auto":
        _host_and_port(address)
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        _require_same_cluster(ray, address)
        return ray
    return start_local() if address is None else _join(address)


def is_own_instance(ray: Any) -> bool:
    """Whether `start_local` started what `ray` is connected to, which is then all one machine."""
    return ray.get_runtime_context().gcs_address == _own_address


@uninterrupted()  # Ray can crash at exit if its start was cut short.
def start_local(**options: Any) -> Any:
    """Start an instance that ends with this process. `options` go to `ray.init`."""
    global _own_address
    folder, home = short_temp_folder(), str(Path.home())
    try:
        with private_settings(folder) as ray:
            _init(
                ray,
                "local",  # None would join whatever cluster runs on this machine.
                include_dashboard=False,
                _node_ip_address=LOOPBACK,
                # Only Ray's own services need the private home.
                runtime_env={"env_vars": {"HOME": home}},
                **options,
            )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    _own_address = ray.get_runtime_context().gcs_address
    atexit.register(_end_local, ray, folder, os.getpid())
    return ray


def short_temp_folder() -> Path:
    is_too_long = os.name == "posix" and len(tempfile.gettempdir()) > _LONGEST_TEMP_PATH
    return Path(tempfile.mkdtemp(prefix="rbtool-", dir="/tmp" if is_too_long else None))


@contextmanager
def private_settings(home: Path) -> Iterator[Any]:
    """Gives `ray`. The services that it starts in this block contact no other host."""
    # Without this file Ray asks the metadata servers of three clouds where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    settings = {
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR", str(home)),
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Packages may be installed under the real home.
        # At Ray's 15, anything else that runs here starves the actors, and the learner waits.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray would report that statistics are off.
        "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:1",
    }
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        # Ray looks for its token in the home, and workers have another home than its services.
        (home / TOKEN_FILE).write_text(secrets.token_hex(32))
        settings["RAY_AUTH_TOKEN_PATH"] = str(home / TOKEN_FILE)
    with _environment(settings), _on_loopback() as ray:
        yield ray


@contextmanager
def _on_loopback() -> Iterator[Any]:
    """Otherwise Ray finds its own address by opening a socket to a public one."""
    switch = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    constants = None
    try:
        with _environment({switch: "0"}):
            ray = _import_ray()
            constants = ray._private.ray_constants
            constants.ENABLE_RAY_CLUSTER = False  # The switch is read at import, which may be past.
            yield ray
    finally:
        if constants is not None:
            by_default = not constants.IS_WINDOWS_OR_OSX
            constants.ENABLE_RAY_CLUSTER = constants.env_bool(switch, by_default)


def _join(address: str) -> Any:
    if address == "auto":
        address = _running_cluster()
    host, port = _host_and_port(address)
    try:
        # Ray itself would go on trying for minutes.
        socket.create_connection((host, port), _SECONDS_TO_REACH).close()
    except OSError as error:
        _import_ray()  # A missing extra is the first thing to mend.
        reason = error.strerror or one_line(error)
        raise InputError(
            f"No Ray cluster answers at {address} ({reason}). {_HOW_TO_START}"
        ) from error
    with _on_loopback() if _is_loopback(host) else nullcontext(_import_ray()) as ray:
        try:
            one_try = {"RAY_gcs_server_port_wait_time_s": "1"}
            with uninterrupted(), _environment(one_try):
                _init(ray, address)
        except Exception as error:
            ray.shutdown()
            if isinstance(error, ray.exceptions.AuthenticationError):
                raise InputError(
                    f"Ray cannot join {address}: the cluster's token is missing or wrong. Set "
                    "RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH as on its head, or "
                    "RAY_AUTH_MODE=disabled if it has none."
                ) from error
            raise InputError(
                f"Ray cannot join {address}: {one_line(error).rstrip('.')}. Give the address of "
                "the cluster's head, on one of its nodes, with the same Python and Ray."
            ) from error
    return ray


def _running_cluster() -> str:
    try:
        return _import_ray()._private.services.get_ray_address_from_environment("auto", None)
    except ConnectionError as error:
        raise InputError(f"No Ray cluster runs on this machine. {_HOW_TO_START}") from error


def _init(ray: Any, address: str, **options: Any) -> None:
    """`ray.init`, without what it does to this process's SIGTERM and environment."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # Of an earlier connection.
    _send_logs_to_stderr(ray)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _environment({}):
            ray.init(address, logging_level="ERROR", **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    # Or a call that comes after the shutdown would start an instance with Ray's own defaults.
    ray._private.auto_init_hook.enable_auto_connect = False


@cache
def _send_logs_to_stderr(ray: Any) -> None:
    """Standard output is for results, and Ray has no setting for this."""
    worker = ray._private.worker
    show = worker.print_worker_logs

    def show_plainly(data: dict[str, Any], _: Any, *more: Any, **options: Any) -> None:
        if data.get("pid") == "raylet":
            lines = [_RAYLET_LOG.sub("", line) for line in data.get("lines", [])]
            data = {**data, "lines": lines}
        show(data, text := io.StringIO(), *more, **options)
        shown = text.getvalue() if sys.stderr.isatty() else _COLOUR.sub("", text.getvalue())
        print(shown, end="", file=sys.stderr, flush=True)

    worker.print_worker_logs = show_plainly


@uninterrupted()
def _end_local(ray: Any, folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A fork's copy must leave the instance alone.
        return
    if ray.is_initialized() and is_own_instance(ray):
        ray.shutdown(wait_for_processes=True)
    shutil.rmtree(folder, ignore_errors=True)


def _require_same_cluster(ray: Any, address: str | None) -> None:
    if address is None or address == "auto":
        return
    present = ray.get_runtime_context().gcs_address
    (host, port), (present_host, present_port) = _host_and_port(address), _host_and_port(present)
    if port != present_port or not (
        _is_loopback(host) or _resolved(host) == _resolved(present_host)
    ):
        raise InputError(
            f"This process is already connected to Ray at {present}, so it cannot join {address}. "
            "Give the same address everywhere, or call ray.shutdown() first."
        )


def _host_and_port(address: object) -> tuple[str, int]:
    if isinstance(address, str) and "://" not in address:
        with suppress(ValueError):
            parts = urlsplit(f"//{address}")
            if parts.hostname and parts.port:
                return parts.hostname, parts.port
    raise InputError(
        f"A Ray address is the head's host:port, or auto, not {address!r}. Run on one of the "
        "cluster's nodes."
    )


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _resolved(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError:
        return host


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise missing_extra("Running on Ray", "ray") from error
    return ray


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Afterwards the environment is as it was, whatever the block has set."""
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)

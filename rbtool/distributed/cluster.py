"""The Ray cluster: starting a local instance, joining a cluster, and placing actors on either.

By default Ray contacts outside hosts, even with its dashboard and usage statistics off. A local
instance starts under `private_settings`, which prevent that.
"""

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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from rbtool.errors import InputError, missing_extra, one_line
from rbtool.interrupts import uninterrupted
from rbtool.options import PositiveOrZero, check

RemoteConfigs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
"""Ray's actor options: one dict for all actors, or a list with one for each."""

LOOPBACK = "127.0.0.1"
TOKEN_FILE = "token"
AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
"""The actor options that reserve something, each with Ray's name for that resource."""

_SECONDS_TO_REACH = 3.0
_LONGEST_TEMP_PATH = 16
"""Ray's sockets lie some 90 characters below it, and a socket's path may have 107."""
_HOW_TO_START = (
    "Start it with `ray start --head` and give the address that this prints, or leave the "
    "address out for a local instance."
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RAYLET_LOG = re.compile(r"\s*Last \d+ lines of the Raylet logs:.*", re.DOTALL)
"""Ray appends these logs to the news of a lost node, where they would bury our own warning."""

_own_address: str | None = None


def connect(address: str | None = None) -> Any:
    """Return the `ray` module, connected to `address` or else to a new local instance.

    A process that is already connected stays so.
    """
    if address is not None and address != "auto":
        _host_and_port(address)
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        _require_same_cluster(ray, address)
        return ray
    return start_local() if address is None else _join(address)


def is_own_instance(ray: Any) -> bool:
    """Return whether Ray is connected to the instance that `start_local` started."""
    return ray.get_runtime_context().gcs_address == _own_address


# Starting a local instance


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
    """Yield `ray`, set up so that the services started in this block contact no other host."""
    # Without this file Ray asks the metadata servers of three clouds where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    settings = {
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR", str(home)),
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # Packages may be installed under the real home.
        # At Ray's default of 15, any other work on the machine starves the actors.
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
    """Yield `ray`, kept from finding its own address by opening a socket to a public one."""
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


@uninterrupted()
def _end_local(ray: Any, folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A fork's copy must leave the instance alone.
        return
    if ray.is_initialized() and is_own_instance(ray):
        ray.shutdown(wait_for_processes=True)
    shutil.rmtree(folder, ignore_errors=True)


# Joining a cluster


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


# What starting and joining share


def _init(ray: Any, address: str, **options: Any) -> None:
    """Call `ray.init`, and undo its changes to this process's SIGTERM handler and environment."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # It may be another cluster's.
    _send_logs_to_stderr(ray)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _environment({}):
            ray.init(address, logging_level="ERROR", **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
    # Otherwise a call after the shutdown would start an instance with Ray's own defaults.
    ray._private.auto_init_hook.enable_auto_connect = False


@cache
def _send_logs_to_stderr(ray: Any) -> None:
    """Keep what actors print off standard output, which is for results. Ray has no such setting."""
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


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise missing_extra("Running on Ray", "ray") from error
    return ray


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block, and afterwards undo every change, also the block's."""
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


# Placing actors


def actor_options(given: RemoteConfigs, count: int, actors: str) -> list[dict[str, Any]]:
    """Return the checked options of each of `count` actors, which messages call `actors`."""
    each = given if isinstance(given, list | tuple) else [{} if given is None else given] * count
    if len(each) != count:
        raise InputError(
            f"remote_configs lists {len(each)} for {count} {actors}. Give one dict for all, or "
            "one for each."
        )
    return [_checked_options(config) for config in each]


def _checked_options(config: Any) -> dict[str, Any]:
    given = check("remote_configs", config, dict[str, Any])
    options = {name: value for name, value in given.items() if value is not None}
    rules: dict[str, Any] = dict.fromkeys(AMOUNTS, PositiveOrZero)
    rules |= {"resources": dict[str, PositiveOrZero], "runtime_env": dict[str, Any]}
    for name, value in options.items():
        check(f"remote_configs.{name}", value, rules.get(name, Any))
    return options


def total_demand(options: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return what these actors reserve together, under Ray's names for the resources."""
    demand: dict[str, float] = {}
    for one in options:
        amounts = {resource: one.get(option) for option, resource in AMOUNTS.items()}
        for name, amount in {**amounts, **one.get("resources", {})}.items():
            if amount:
                demand[name] = round(demand.get(name, 0) + amount, 4)
    return demand


def require_room(ray: Any, options: Sequence[Mapping[str, Any]], actors: str) -> None:
    """Refuse actors that would wait for ever on a local instance. A cluster may yet grow."""
    if not is_own_instance(ray):
        return
    present = ray.cluster_resources()
    for name, amount in total_demand(options).items():
        if amount > present.get(name, 0):
            raise InputError(
                f"remote_configs asks for {amount:g} {name} over all {actors}, and this machine "
                f"has {present.get(name, 0):g}. Ask for less, use fewer {actors}, or give an "
                "address."
            )


def start_actor(actor_class: Any, options: Mapping[str, Any], *arguments: Any) -> Any:
    try:
        return actor_class.options(**options).remote(*arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"remote_configs is refused by Ray: {one_line(error)}") from error

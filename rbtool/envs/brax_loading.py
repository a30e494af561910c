"""Importing JAX and Brax so that they share the process: its output, its cores and its GPU."""

import io
import os
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec

from rbtool.errors import InputError, missing_extra, one_line


def limit_jax() -> None:
    """JAX reads these when it first computes."""
    # Or it takes three quarters of every GPU's memory, even to run on the CPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # XLA ignores the usual variable, by which workers are held to one thread.
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        os.environ["PJRT_NPROC"] = threads  # A worker has inherited its parent's.


def import_brax() -> None:
    """Call this before importing a module that imports JAX or Brax."""
    if find_spec("brax") is None:
        raise missing_extra("A Brax environment", "brax")
    limit_jax()
    try:
        with redirect_stdout(io.StringIO()):  # MJX prints the optional packages that it lacks.
            import_module("brax.envs")
    except (ImportError, AttributeError) as error:
        raise broken_install(error) from error


def broken_install(error: Exception) -> InputError:
    return InputError(
        f"Brax does not work with the installed packages: {one_line(error).rstrip('.')}. It needs "
        'mujoco<4. In a clone, run: pip install ".[brax]"'
    )

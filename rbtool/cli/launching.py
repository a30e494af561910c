"""Running a job once, or once for each config of a sweep."""

from collections.abc import Mapping, Sequence

from rbtool.cli.sweeps import Job, sweep
from rbtool.config.composing import run_with_hydra
from rbtool.config.overrides import key_of, spelled, values_given
from rbtool.errors import InputError


def with_paths(
    overrides: Sequence[str] | None, paths: Mapping[str, str | Sequence[str] | None]
) -> list[str]:
    """The overrides, and those for the config keys that flags set."""
    overrides = list(overrides or ())
    for key, path in paths.items():
        if path:
            if key in map(key_of, overrides):
                raise InputError(f"--{key} and {key}= are both given. Keep one.")
            overrides.append(
                f"{key}={spelled(path[0] if isinstance(path, list) and len(path) == 1 else path)}"
            )
    return overrides


def launch(
    command: str, job: Job, overrides: list[str], flags: Mapping[str, str | bool | None]
) -> None:
    """`flags` are Hydra's own."""
    given = [f"--{name}" if on is True else f"--{name}={on}" for name, on in flags.items() if on]
    is_sweep = flags.get("multirun") or "MULTIRUN" in values_given(overrides, "hydra.mode")
    if is_sweep and not flags.get("cfg"):
        sweep(command, job, overrides, given)
        return

    def run_once(config: dict[str, object]) -> None:
        if job(config).interrupted:
            raise KeyboardInterrupt

    run_with_hydra(command, run_once, overrides, given)

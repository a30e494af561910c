"""The `rbtool` command: its subcommands, its log and its exit codes.

Commands import their jobs only when they run, so that `--help` stays quick.
"""

import gc
import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperArgument, TyperCommand

from rbtool.cli import benchmark, collect, convert, evaluate, export, inspect_buffer, train
from rbtool.cli.flags import groups_help
from rbtool.cli.output import INTERRUPTED, report_error, show_logs
from rbtool.errors import InputError
from rbtool.interrupts import stop_on_signals
from rbtool.version import __version__
from rbtool.wording import on_command_line

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=f"""\b
Examples:
  rbtool collect env=cartpole collector.total_frames=50000 out=data/cartpole
  rbtool inspect-buffer data/cartpole
  rbtool train agent=cql data=data/cartpole out=runs/cql
  rbtool evaluate runs/cql

{groups_help("collect", "train")}""",
)

_OPEN_FILES = 10_240  # The most that every macOS grants.
# At Python's 700, the collector looks through torch's objects again and again while they load.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_AS_OVERRIDES = {
    "--agent": "agent=NAME",
    "--append": "append=true",
    "--device": "device=NAME",
    "--env": "env=NAME, or env.id=ID",
    "--overwrite": "overwrite=true",
    "--seed": "seed=N",
}


class _Subcommand(TyperCommand):
    """A command with a plainer usage line, and with advice on the commonest slips."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show each argument as its metavar alone, where Typer would show `{PATH...}...`."""
        arguments = (one for one in self.params if isinstance(one, TyperArgument))
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a flag that should be KEY=VALUE, or the reverse, and say what to write."""
        flags = {flag for one in self.params for flag in one.opts}
        takes_overrides = "overrides" in flags
        try:
            rest: list[str] = super().parse_args(ctx, args)
        except Exception as error:
            flag = str(getattr(error, "option_name", ""))
            if takes_overrides and flag in _AS_OVERRIDES:
                raise InputError(
                    f"{self.name} has no {flag}. Write {_AS_OVERRIDES[flag]}."
                ) from None
            raise
        for path in (*ctx.params.get("runs", ()), *ctx.params.get("paths", ())):
            key, is_pair, value = str(path).partition("=")
            flag = f"--{key.replace('_', '-')}"
            is_accepted = (self.name, path) == ("convert", "overwrite=true")
            if is_pair and flag in flags and not is_accepted and not Path(path).exists():
                meant = flag if value == "true" else f"{flag} {value}"
                raise InputError(
                    f"{self.name} takes no KEY=VALUE. Write {meant}, or ./{path} for a path."
                )
        return rest


app.command(cls=_Subcommand, epilog=collect.EPILOG)(collect.collect)
app.command(cls=_Subcommand, epilog=inspect_buffer.EPILOG)(inspect_buffer.inspect_buffer)
app.command(cls=_Subcommand, epilog=convert.EPILOG)(convert.convert)
app.command(cls=_Subcommand, epilog=train.EPILOG)(train.train)
app.command(cls=_Subcommand, epilog=evaluate.EPILOG)(evaluate.evaluate)
app.command(cls=_Subcommand, epilog=export.EPILOG)(export.export)
app.command(cls=_Subcommand, epilog=benchmark.EPILOG)(benchmark.benchmark)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rbtool {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Experience replay and offline reinforcement learning."""


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    try:
        with show_logs(), on_command_line():
            code = app(arguments or ["--help"], prog_name="rbtool", standalone_mode=False) or 0
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        return report_error(error)
    return int(code)


def _allow_more_open_files() -> None:
    """Raise this process's limit on open files, which macOS sets to 256."""
    with suppress(ImportError, OSError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main() -> NoReturn:
    _allow_more_open_files()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that its encoding lacks.
    with stop_on_signals():
        code = run(sys.argv[1:])
    sys.exit(code)

"""`rbtool collect`."""

from typing import TYPE_CHECKING, Any

from rbtool.cli import hydra_options as options
from rbtool.cli.display import keep_output_clean, print_facts
from rbtool.wording import counted, describe_spread, number

if TYPE_CHECKING:
    from rbtool.cli.sweeps import Outcome

EPILOG = f"""{options.groups_help("collect")}

\b
Examples:
  rbtool collect env=pendulum collector.total_frames=100000 out=data/pendulum
  rbtool collect env=pendulum out=data/pendulum append=true
  rbtool collect env.id=Acrobot-v1 env.num_envs=8 storage=memmap
  rbtool collect env=hopper collector=async collector.num_workers=4
  rbtool collect env=auto policy=checkpoint policy.path=runs/cql
  rbtool collect --cfg job
"""


def collect(
    overrides: options.Overrides = None,
    out: options.Out = None,
    multirun: options.Multirun = False,
    config_dir: options.ConfigDir = None,
    config_name: options.ConfigName = None,
    cfg: options.Cfg = None,
) -> None:
    """Save an environment's steps as a buffer.

    Each KEY=VALUE sets a config key or picks a group's option. `--cfg job` lists the keys.
    """
    from rbtool.cli.launching import launch, with_paths

    flags = {"multirun": multirun, "config-dir": config_dir, "config-name": config_name, "cfg": cfg}
    launch("collect", _collect, with_paths(overrides, {"out": out}), flags)


def _collect(config: dict[str, Any]) -> "Outcome":
    from rbtool.cli.sweeps import Outcome
    from rbtool.jobs.collect import run_collect

    with keep_output_clean():
        result = run_collect(config)
    episodes = counted(result.episodes, "finished episode")
    start = "Interrupted. Kept" if result.interrupted else "Collected"
    print_facts(
        f"{start} {counted(result.frames, 'step')} of {result.env} in {number(result.seconds)} s "
        f"({number(result.frames / result.seconds)} a second)",
        {
            "Saved to": result.out,
            "Holds": f"{counted(result.rows, 'step')}, {episodes}",
            "Return": describe_spread(result.returns),
        },
    )
    return Outcome(result.interrupted, result.returns["mean"] if result.returns else None)

"""`rbtool collect`."""

from typing import Any

from rbtool.cli import hydra_options as options
from rbtool.cli.display import counted, describe_spread, keep_output_clean, number, print_facts

EPILOG = f"""{options.groups_help("collect")}

\b
Examples:
  rbtool collect env=pendulum collector.total_frames=100000 out=data/pendulum
  rbtool collect env=pendulum out=data/pendulum append=true
  rbtool collect env.id=Acrobot-v1 env.num_envs=8 storage=memmap
  rbtool collect env=hopper collector=async collector.num_workers=4
  rbtool collect env=pendulum policy=checkpoint policy.path=runs/cql policy.noise=0.1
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
    """Save an environment's steps as a buffer."""
    from rbtool.cli.launching import launch

    flags = {"multirun": multirun, "config-dir": config_dir, "config-name": config_name, "cfg": cfg}
    launch("collect", _collect, overrides, {"out": out}, flags)


def _collect(config: dict[str, Any]) -> bool:
    from rbtool.jobs.collect import run_collect

    with keep_output_clean():
        result = run_collect(config)
    finished = int(result.episodes.finished.sum())
    start = "Interrupted. Kept" if result.interrupted else "Collected"
    print_facts(
        f"{start} {counted(result.frames, 'step')} of {result.env} in {number(result.seconds)} s "
        f"({number(result.frames / result.seconds)} a second)",
        {
            "Saved to": result.out,
            "Holds": f"{counted(result.rows, 'step')}, {counted(finished, 'finished episode')}",
            "Return": describe_spread(result.episodes.finished_returns()),
        },
    )
    return result.interrupted

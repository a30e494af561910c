"""`rbtool collect`: save an environment's steps as a buffer."""

from typing import TYPE_CHECKING

from rbtool.cli.flags import Cfg, ConfigDir, ConfigName, Multirun, Out, OverrideList, groups_help
from rbtool.cli.output import keep_output_clean, print_facts
from rbtool.wording import counted, describe_spread, number

if TYPE_CHECKING:
    from rbtool.config.schemas import CollectConfig
    from rbtool.jobs.sweep import JobOutcome

EPILOG = f"""{groups_help("collect")}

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
    overrides: OverrideList = None,
    out: Out = None,
    multirun: Multirun = False,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
) -> None:
    """Save an environment's steps as a buffer.

    Each KEY=VALUE sets a config key or picks a group's option. `--cfg job` lists the keys.
    """
    from rbtool.cli.launch import launch, with_paths
    from rbtool.config.compose import ConfigRequest
    from rbtool.config.schemas import CollectConfig

    request = ConfigRequest(CollectConfig, with_paths(overrides, out=out), config_dir, config_name)
    launch(request, _collect_and_print, multirun, cfg)


def _collect_and_print(config: "CollectConfig") -> "JobOutcome":
    from rbtool.jobs.collect import run_collect
    from rbtool.jobs.sweep import JobOutcome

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
    return JobOutcome(result.interrupted, result.returns["mean"] if result.returns else None)

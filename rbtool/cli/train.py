"""`rbtool train`."""

from typing import Annotated, Any

import typer

from rbtool.cli import hydra_options as options
from rbtool.cli.display import counted, keep_output_clean, number, print_facts

EPILOG = f"""{options.groups_help("train")}

\b
Examples:
  rbtool train agent=cql data=data/cartpole out=runs/cql
  rbtool train data=pendulum.h5 env=pendulum train.steps=5000
  rbtool train -m seed=0,1,2 data=data/cartpole out=runs/sweep
  rbtool train --cfg job
"""


def train(
    overrides: options.Overrides = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Sets data, for a path with any characters.")
    ] = None,
    out: options.Out = None,
    multirun: options.Multirun = False,
    config_dir: options.ConfigDir = None,
    config_name: options.ConfigName = None,
    cfg: options.Cfg = None,
) -> None:
    """Train an agent on a buffer or dataset."""
    from rbtool.cli.launching import launch

    flags = {"multirun": multirun, "config-dir": config_dir, "config-name": config_name, "cfg": cfg}
    launch("train", _train, overrides, {"data": data, "out": out}, flags)


def _train(config: dict[str, Any]) -> bool:
    from rbtool.jobs.train import run_train

    with keep_output_clean():
        result = run_train(config)
    metrics = dict(result.metrics)
    mean, std = metrics.pop("eval_return", None), metrics.pop("eval_return_std", None)
    score = (
        f"mean {number(mean)}, std {number(std)} over {counted(result.eval_episodes, 'episode')}"
    )
    data_return = result.data.episodes.finished_returns()
    start = "Interrupted. Trained" if result.interrupted else "Trained"
    speed = number(result.steps / result.update_seconds if result.steps else None)
    print_facts(
        f"{start} {result.agent} for {result.steps:,} updates, {speed} a second ({result.device})",
        {
            "Saved to": result.out,
            "Data": f"{result.data.source}, {result.data.transitions:,} transitions",
            "Environment": result.env or "none, so the policy was not evaluated",
            "Last metrics": ", ".join(f"{name} {number(v)}" for name, v in metrics.items()) or None,
            # After an interrupt, the last evaluation was of an earlier policy.
            "Final policy's return": None if mean is None or result.interrupted else score,
            "Data's return": data_return and f"mean {number(data_return['mean'])}",
        },
    )
    return result.interrupted

"""`rbtool train`."""

import shlex
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rbtool.cli import data_options
from rbtool.cli import hydra_options as options
from rbtool.cli.display import keep_output_clean, print_facts
from rbtool.errors import InputError
from rbtool.wording import counted, number

if TYPE_CHECKING:
    from rbtool.cli.sweeps import Outcome

EPILOG = f"""{options.groups_help("train")}

\b
Examples:
  rbtool train agent=cql data=data/cartpole out=runs/cql
  rbtool train agent=iql data=pendulum.h5 env=pendulum train.steps=5000
  rbtool train --resume runs/cql train.steps=20000
  rbtool train mode=online agent=sac env=pendulum out=runs/sac
  rbtool train mode=finetune init_from=runs/cql collector.total_frames=5000
  rbtool train -m seed=0,1,2 data=data/cartpole out=runs/sweep
  rbtool train --cfg job
"""


def train(
    overrides: options.Overrides = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Sets data, for a path with any characters. Repeatable."),
    ] = None,
    schema: data_options.Schema = None,
    allow_pickle: data_options.AllowPickle = False,
    out: options.Out = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on with a run from its last checkpoint.")
    ] = None,
    trust: Annotated[
        bool,
        typer.Option(
            "--trust", help="Import the code and read the variables that a run or the data names."
        ),
    ] = False,
    multirun: options.Multirun = False,
    config_dir: options.ConfigDir = None,
    config_name: options.ConfigName = None,
    cfg: options.Cfg = None,
) -> None:
    """Train an agent, on data or in an environment.

    Each KEY=VALUE sets a config key or picks a group's option. `--cfg job` lists the keys.
    """
    from rbtool.cli.launching import launch, with_paths
    from rbtool.config.starting import training_start

    if resume is not None and multirun:
        raise InputError("--resume takes one run. Remove -m.")
    given = with_paths(overrides, {"data": data, "schema": schema, "out": out})
    given += ["allow_pickle=true"] * allow_pickle
    given, config_dir, config_name = training_start(given, resume, config_dir, config_name, trust)
    flags = {"multirun": multirun, "config-dir": config_dir, "config-name": config_name, "cfg": cfg}
    launch("train", partial(_train, resuming=resume is not None, trust=trust), given, flags)


def _train(config: dict[str, Any], resuming: bool, trust: bool) -> "Outcome":
    from hydra.core.hydra_config import HydraConfig

    from rbtool.cli.sweeps import Outcome
    from rbtool.config.composing import overrides_of
    from rbtool.config.earlier_runs import untrusted_part
    from rbtool.config.inheriting import inherited
    from rbtool.jobs.train import run_train

    config = inherited(config, overrides_of(HydraConfig.get()), trust)
    with keep_output_clean():
        result = run_train(config, resuming=resuming, trust=trust)
    metrics = result.metrics
    losses = [
        f"{name} {number(v)}"
        for name, v in metrics.items()
        if not name.startswith(("eval_", "frames", "holdout_"))
    ]
    final = best = None
    if result.final_return is not None:
        episodes = counted(result.eval_episodes, "episode")
        std = number(metrics["eval_return_std"])
        final = f"mean {number(result.final_return)}, std {std} over {episodes}"
        if "eval_normalized_return" in metrics:
            final += f"; normalised {number(metrics['eval_normalized_return'])}"
    if result.best_return is not None:
        best = f"mean {number(result.best_return)}, at update {result.best_update:,}"
    device = ", ".join(filter(None, (result.device, result.precision)))
    start = "Interrupted. Trained" if result.interrupted else "Trained"
    speed = f", {number(result.updates_per_second)} a second" if result.updates_per_second else ""
    resume = shlex.join(["rbtool", "train", "--resume", str(result.out)])
    if result.interrupted and untrusted_part(result.out):
        resume += " --trust"
    print_facts(
        f"{start} {result.agent} for {result.updates:,} updates{speed} ({device})",
        {
            "Saved to": result.out,
            "Data": result.data,
            "Collected": counted(result.frames, "step") if result.frames else None,
            "Environment": result.env or "none, so the policy was not evaluated",
            "Last metrics": ", ".join(losses) or None,
            "Held out": _held_out(result.held_out_steps, metrics),
            "Final policy's return": final,
            "Best policy's return": best,
            "Data's return": None
            if result.data_return is None
            else f"mean {number(result.data_return)}",
            "To go on": resume if result.interrupted else None,
        },
    )
    return Outcome(result.interrupted, result.final_return)


def _held_out(steps: int | None, metrics: dict[str, float]) -> str | None:
    if steps is None:
        return None
    parts = [counted(steps, "step")]
    if "holdout_td_error" in metrics:
        parts.append(f"TD error {number(metrics['holdout_td_error'])}")
    if "holdout_action_agreement" in metrics:
        parts.append(f"action agreement {metrics['holdout_action_agreement']:.0%}")
    return ", ".join(parts)

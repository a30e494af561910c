"""`rbtool train`: train an agent, on data or in an environment."""

import math
import shlex
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from rbtool.cli.flags import (
    AllowPickle,
    Cfg,
    ConfigDir,
    ConfigName,
    Multirun,
    Out,
    OverrideList,
    SchemaFile,
    Trust,
    groups_help,
    option,
)
from rbtool.cli.output import keep_output_clean, print_facts, print_table, print_wrapped
from rbtool.evaluation.phrases import describe_interval
from rbtool.wording import counted, number

if TYPE_CHECKING:
    from rbtool.config.schemas import TrainConfig
    from rbtool.jobs.sweep import JobOutcome
    from rbtool.jobs.train import TrainResult

EPILOG = f"""{groups_help("train")}

\b
Examples:
  rbtool train agent=cql data=data/cartpole out=runs/cql
  rbtool train agent=auto data=log.csv train.budget=5min out=runs/auto
  rbtool train agent=iql data=pendulum.h5 env=pendulum train.steps=5000
  rbtool train --resume runs/cql train.steps=20000
  rbtool train mode=online agent=sac env=pendulum out=runs/sac
  rbtool train mode=finetune init_from=runs/cql collector.total_frames=5000
  rbtool train -m seed=0,1,2 data=data/cartpole out=runs/sweep
  rbtool train --cfg job
"""


def train(
    overrides: OverrideList = None,
    data: Annotated[
        list[str] | None,
        option("PATH", "The same as data=PATH, for a path with any characters. Repeatable."),
    ] = None,
    schema: SchemaFile = None,
    allow_pickle: AllowPickle = False,
    out: Out = None,
    resume: Annotated[
        str | None, option("RUN", "Go on with a run from its last checkpoint.")
    ] = None,
    trust: Trust = False,
    multirun: Multirun = False,
    config_dir: ConfigDir = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
) -> None:
    """Train an agent, on data or in an environment.

    Each KEY=VALUE sets a config key or picks a group's option. `--cfg job` lists the keys.
    """
    started = time.monotonic()  # The imports below count against train.budget.
    from rbtool.cli.launch import is_sweep, launch, with_paths
    from rbtool.config.compose import ConfigRequest
    from rbtool.config.schemas import TrainConfig

    overrides = with_paths(overrides, data=data, schema=schema, out=out)
    if allow_pickle:
        overrides.append("allow_pickle=true")
    request = ConfigRequest(TrainConfig, overrides, config_dir, config_name, resume, trust)
    job = partial(_train_and_print, started=None if is_sweep(request, multirun) else started)
    launch(request, job, multirun, cfg)


def _train_and_print(config: "TrainConfig", started: float | None) -> "JobOutcome":
    from rbtool.jobs.sweep import JobOutcome

    if config.is_auto:
        from rbtool.jobs.auto import run_auto as run
    else:  # This starts sooner, without the judge.
        from rbtool.jobs.train import run_train as run

    with keep_output_clean():
        result = run(config, started=started)
    _print_result(result)
    if result.selection:
        _print_selection(result.selection, result, config.train.budget)
    winner = result.selection["winner"] if result.selection else None
    return JobOutcome(result.interrupted, result.final_return, winner)


def _print_result(result: "TrainResult") -> None:
    start = "Interrupted. Trained" if result.interrupted else "Trained"
    speed = f", {number(result.updates_per_second)} a second" if result.updates_per_second else ""
    device = ", ".join(filter(None, (result.device, result.precision)))
    losses = [
        f"{name} {number(value)}"
        for name, value in result.metrics.items()
        if not name.startswith(("eval_", "frames", "holdout_"))
    ]
    best_return = data_return = None
    if result.best_return is not None and not result.selection:
        best_return = f"mean {number(result.best_return)}, at update {result.best_update:,}"
    if result.data_return is not None:
        data_return = f"mean {number(result.data_return)}"
    print_facts(
        f"{start} {result.agent} for {counted(result.updates, 'update')}{speed} ({device})",
        {
            "Saved to": result.out,
            "Data": result.data,
            "Collected": counted(result.frames, "step") if result.frames else None,
            "Environment": result.env or "none, so the policy was not evaluated",
            "Last metrics": ", ".join(losses) or None,
            "Held out": _describe_holdout(result),
            "Final policy's return": _describe_final_return(result),
            "Best policy's return": best_return,
            "Data's return": data_return,
            "To go on": _resume_command(result) if result.interrupted else None,
        },
    )


def _print_selection(
    selection: Mapping[str, Any], result: "TrainResult", budget: float | None
) -> None:
    print("\nCandidates, judged on the steps that they trained on")
    rows = [("Name", "Agent", "Updates", "Improvement", "Bound", "Outcome")]
    for one in selection["candidates"]:
        updates = f"{one['updates']:,} of {one['planned_updates']:,}" if one["updates"] else "-"
        improvement = describe_interval(one["improvement"]) if one["improvement"] else "-"
        outcome = ": ".join(filter(None, (one["status"], one["reason"])))
        bound = "-" if one["bound"] is None else number(one["bound"])
        agent = one["agent"] + (f", history {one['history']}" if one["history"] else "")
        rows.append((one["name"], agent, updates, improvement, bound, outcome))
    print_table(rows)
    print("A bound is halfway down to the interval's low end, less any fine for overreaching.\n")
    print_wrapped(f"Kept {selection['winner']}. {selection['reason']}")
    if selection["was_short_of_time"]:
        command = f"{_resume_command(result)} train.budget={_larger_budget(budget)}"
        print_wrapped(f"Time was short. For more of it: {command}")
    if not (estimate := selection["estimate"]):
        print("Verdict: cannot tell, since nothing was judged on the held-out steps.")
        return
    judged, improvement = selection["verdict_of"], describe_interval(estimate["improvement"])
    print_wrapped(
        f"On {estimate['steps']:,} held-out steps, which neither training nor choosing saw, the "
        f"improvement of {judged} is {improvement}."
    )
    for warning in estimate["warnings"]:
        print_wrapped(warning.replace("--gamma ", "agent.gamma="))  # The flag is `evaluate`'s.
    about = "" if judged == selection["winner"] else f" on {judged}, which was not kept"
    print_wrapped(f"Verdict{about}: {estimate['sentence'][0].lower()}{estimate['sentence'][1:]}")


def _larger_budget(seconds: float | None) -> str:
    """Suggest a budget for resuming, which fits the judges anew and may fail in as little time."""
    from rbtool.config.auto import DEFAULT_MINUTES

    minutes = seconds / 60 if seconds else DEFAULT_MINUTES
    return f"{max(math.ceil(2 * minutes), DEFAULT_MINUTES)}min"


def _describe_holdout(result: "TrainResult") -> str | None:
    if result.held_out_steps is None:
        return None
    parts, metrics = [counted(result.held_out_steps, "step")], result.metrics
    if "holdout_td_error" in metrics:
        parts.append(f"TD error {number(metrics['holdout_td_error'])}")
    if "holdout_action_agreement" in metrics:
        parts.append(f"action agreement {metrics['holdout_action_agreement']:.0%}")
    return ", ".join(parts)


def _describe_final_return(result: "TrainResult") -> str | None:
    if result.final_return is None:
        return None
    mean, std = number(result.final_return), number(result.metrics["eval_return_std"])
    text = f"mean {mean}, std {std} over {counted(result.eval_episodes, 'episode')}"
    if "eval_normalized_return" in result.metrics:
        text += f"; normalised {number(result.metrics['eval_normalized_return'])}"
    if "eval_success_rate" in result.metrics:
        text += f"; {result.metrics['eval_success_rate']:.0%} of them succeed"
    return text


def _resume_command(result: "TrainResult") -> str:
    from rbtool.config.earlier_runs import untrusted_part

    command = shlex.join(["rbtool", "train", "--resume", str(result.out)])
    return f"{command} --trust" if untrusted_part(result.out) else command

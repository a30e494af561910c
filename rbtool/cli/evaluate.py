"""`rbtool evaluate`."""

from typing import Annotated

import typer

from rbtool.cli.display import counted, describe_spread, keep_output_clean, print_facts, print_json

EPILOG = """\b
Examples:
  rbtool evaluate runs/cql
  rbtool evaluate runs/cql --episodes 100 --env CartPole-v1 --json
"""


def evaluate(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or a policy file.")],
    episodes: Annotated[int, typer.Option(help="Episode i is reset with seed i.")] = 20,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="A Gymnasium id; by default the run's own.")
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Import the environment's code that the run names.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a run's final policy, acting deterministically."""
    from rbtool.jobs.evaluate import evaluate

    with keep_output_clean():
        result = evaluate(run, episodes=episodes, env=env, trust=trust)
    report = result.to_json()
    if as_json:
        print_json(report)
        return
    print_facts(
        f"Final policy of {run}, over {counted(episodes, 'episode')} of {result.env}",
        {
            "Training": None
            if result.finished
            else f"stopped early, after {result.updates} updates",
            "Policy's return": describe_spread(report["return"]),
            "Data's return": describe_spread(result.data_return),
        },
    )

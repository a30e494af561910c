"""`rbtool benchmark`: time the replay buffer."""

from typing import Annotated

import typer

from rbtool.cli.flags import (
    AsJson,
)
from rbtool.cli.output import print_json, print_table

EPILOG = """\b
Examples:
  rbtool benchmark
  rbtool benchmark --rows 10000000 --json
"""


def benchmark(
    rows: Annotated[
        int, typer.Option(metavar="N", help="How many rows, of 175 bytes, a buffer holds.")
    ] = 1_000_000,
    as_json: AsJson = False,
) -> None:
    """Time the replay buffer on this machine."""
    from rbtool.buffers.workload import BATCH_SIZE, WORK
    from rbtool.jobs.benchmark import benchmark

    times = benchmark(rows)
    if as_json:
        print_json({"rows": rows, "batch_size": BATCH_SIZE, "microseconds": times})
        return
    print(f"{rows:,} rows, batches of {BATCH_SIZE}, one thread")
    lines = [(WORK[name], f"{time:,.1f}") for name, time in times.items()]
    print_table([("Work", "microseconds"), *lines], right_from=1)

"""rbtool's CQL. Arguments: continuous or discrete, the precision, and the penalty's gradient."""

import sys
from itertools import cycle
from typing import Any

from rbtool.agents.cql import CQL
from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.timing import calls_per_second


def main(kind: str, precision: Any, penalty_gradient: Any = None) -> None:
    discrete = kind == "discrete"
    agent = CQL(
        work.rbtool_task(discrete, precision),
        **work.rbtool_options("CQL", discrete),
        critic_lr=work.LEARNING_RATE,
        polyak_rate=work.POLYAK_RATE,
        penalty_gradient=penalty_gradient,
    )
    batches = cycle(work.tensordict_batches(discrete))
    print(calls_per_second(lambda: agent.update(next(batches))))


if __name__ == "__main__":
    main(*sys.argv[1:])

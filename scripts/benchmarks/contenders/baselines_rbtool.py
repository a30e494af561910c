"""One of rbtool's agents with continuous actions. Argument: its class."""

import sys
from itertools import cycle

import rbtool
from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.timing import calls_per_second

task = work.rbtool_task(discrete=False, precision="auto")
agent = getattr(rbtool, sys.argv[1])(task, **work.rbtool_options(sys.argv[1]))
batches = cycle(work.tensordict_batches(discrete=False))
print(calls_per_second(lambda: agent.update(next(batches))))

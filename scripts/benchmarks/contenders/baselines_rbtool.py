"""One of rbtool's agents with continuous actions. Argument: its class."""

import sys
from itertools import cycle

import torch
from gymnasium.spaces import Box

import rbtool
from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.timing import calls_per_second

spaces = Box(-10, 10, (work.FEATURES,)), Box(-1, 1, (work.ACTIONS,))
task = rbtool.Task(*spaces, {}, torch.device("cpu"), "auto", seed=0)
agent = getattr(rbtool, sys.argv[1])(task, hidden_sizes=work.HIDDEN_SIZES)
batches = cycle(work.tensordict_batches(discrete=False))
print(calls_per_second(lambda: agent.update(next(batches))))

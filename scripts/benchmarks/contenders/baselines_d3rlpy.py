"""One of d3rlpy's agents. Argument: the name of rbtool's class."""

import sys
from itertools import cycle
from typing import Any

import d3rlpy

from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.cql_d3rlpy import mini_batch
from scripts.benchmarks.contenders.timing import calls_per_second


def make_algorithm(name: str, device: str = "cpu:0", compiled: bool = False) -> Any:
    config = getattr(d3rlpy.algos, f"{name.replace('BC', 'PlusBC')}Config")
    networks = ["actor", "critic", *["value"] * (name == "IQL")]
    encoder = d3rlpy.models.VectorEncoderFactory(work.HIDDEN_SIZES)
    encoders = {f"{network}_encoder_factory": encoder for network in networks}
    algorithm = config(batch_size=work.BATCH_SIZE, compile_graph=compiled, **encoders).create(
        device
    )
    algorithm.create_impl((work.FEATURES,), work.ACTIONS)
    return algorithm


def main(name: str) -> None:
    algorithm = make_algorithm(name)
    batches = cycle([mini_batch(batch) for batch in work.array_batches(discrete=False)])
    print(calls_per_second(lambda: algorithm.update(next(batches))))


if __name__ == "__main__":
    main(*sys.argv[1:])

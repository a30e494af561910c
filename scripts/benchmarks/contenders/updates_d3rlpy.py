"""d3rlpy's updates per second."""

import json
from itertools import cycle
from typing import Any

import d3rlpy
import numpy as np

from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.timing import calls_per_second


def make_algorithm(row: work.Row, width: int, device: str = "cpu:0", compiled: bool = False) -> Any:
    encoder = d3rlpy.models.VectorEncoderFactory([width, width])
    if row.agent != "CQL":
        networks = ["actor", "critic", *["value"] * (row.agent == "IQL")]
        config = getattr(d3rlpy.algos, f"{row.agent.replace('BC', 'PlusBC')}Config")(
            batch_size=work.BATCH_SIZE,
            compile_graph=compiled,
            **{f"{network}_encoder_factory": encoder for network in networks},
        )
    elif row.discrete:
        config = d3rlpy.algos.DiscreteCQLConfig(
            encoder_factory=encoder,
            learning_rate=work.LEARNING_RATE,
            batch_size=work.BATCH_SIZE,
            compile_graph=compiled,
        )
    else:
        config = d3rlpy.algos.CQLConfig(
            actor_encoder_factory=encoder,
            critic_encoder_factory=encoder,
            critic_learning_rate=work.LEARNING_RATE,
            tau=work.POLYAK_RATE,
            n_action_samples=work.ACTION_SAMPLES,
            batch_size=work.BATCH_SIZE,
            conservative_weight=1.0,
            # No Lagrange multiplier, as for the others. It would score every action twice.
            alpha_learning_rate=0.0,
            compile_graph=compiled,
        )
    algorithm = config.create(device=device)
    algorithm.create_impl((work.FEATURES,), work.ACTIONS)
    return algorithm


def mini_batch(batch: dict[str, Any]) -> Any:
    actions = batch["action"].reshape(work.BATCH_SIZE, -1).astype(np.float32)
    return d3rlpy.dataset.TransitionMiniBatch(
        observations=batch["observation"],
        actions=actions,
        rewards=batch["reward"],
        next_observations=batch["next_observation"],
        next_actions=actions,
        terminals=batch["terminated"].astype(np.float32),
        intervals=np.ones_like(batch["reward"]),
        transitions=[],
    )


def update_rate(row: work.Row, width: int) -> float:
    algorithm = make_algorithm(row, width)
    batches = cycle([mini_batch(batch) for batch in work.array_batches(row.discrete)])
    return calls_per_second(lambda: algorithm.update(next(batches)))


if __name__ == "__main__":
    rates = {
        f"{name} {width}": update_rate(work.ROWS[name], width)
        for name in work.AGAINST_D3RLPY
        for width in (work.WIDE, work.NARROW)
    }
    print(json.dumps(rates))

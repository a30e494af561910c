"""Several libraries store one flag for terminals and time limits."""

import json

import numpy as np
import pytest

from rbtool.jobs.inspect_buffer import inspect_buffer


def write_imitation(folder, lengths):
    steps = sum(lengths)
    np.savez(
        folder / "rollouts.npz",
        obs=np.random.default_rng(0).normal(size=(steps + len(lengths), 2)),
        acts=np.arange(steps) % 2,
        rews=np.ones(steps),
        indices=np.cumsum(lengths)[:-1],
        terminal=np.ones(len(lengths), bool),
    )
    return folder / "rollouts.npz"


def write_rllib(folder, lengths):
    lines = []
    for episode, length in enumerate(lengths):
        seen = np.random.default_rng(episode).normal(size=(length + 1, 2)).tolist()
        batch = {"eps_id": [episode] * length, "obs": seen[:-1], "new_obs": seen[1:]}
        batch |= {"actions": [0] * length, "rewards": [1.0] * length}
        lines.append(json.dumps(batch | {"dones": [False] * (length - 1) + [True]}))
    (folder / "output.json").write_text("\n".join(lines))
    return folder / "output.json"


@pytest.mark.parametrize("write", [write_imitation, write_rllib])
@pytest.mark.parametrize(
    ("lengths", "schema", "terminated", "truncated"),
    [
        ([50, 17, 50, 50], None, 1, 3),
        ([50, 17, 50, 50], {"missing": "split"}, 1, 3),
        ([50, 17, 50, 50], {"ends": "terminal"}, 4, 0),
        ([50, 17, 50, 50], {"time_limit": 17}, 3, 1),
        ([13, 13, 13, 13], None, 4, 0),
        ([50, 50, 50, 61], None, 4, 0),
        ([50, 50, 50, 49, 48, 47], None, 6, 0),
    ],
)
def test_a_pile_at_a_round_length_is_a_time_limit(
    tmp_path, write, lengths, schema, terminated, truncated
):
    report = inspect_buffer(write(tmp_path, lengths), schema=schema)
    assert (report["terminated"], report["truncated"]) == (terminated, truncated)
    assert report["transitions"] == sum(lengths)
    assert "unused_schema_key" not in {problem["kind"] for problem in report["problems"]}

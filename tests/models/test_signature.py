"""A policy takes named columns by name."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool import InputError, Policy
from tests.agents.support import UNIT, make_task

pd = pytest.importorskip("pandas")
ROWS = np.random.default_rng(0).normal(size=(5, 3))
NAMES = ["temp", "flow", "level"]
FRAME = pd.DataFrame(ROWS, columns=NAMES)
SHUFFLED = FRAME[["level", "temp", "flow"]].assign(note="text")


def named_policy(names=NAMES, shape=(3,)):
    policy = Policy.for_task(make_task(spaces.Box(-9, 9, shape), UNIT), [8])
    policy.metadata["observation_names"] = names
    return policy


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        (SHUFFLED, ROWS),
        (SHUFFLED.iloc[[3]], ROWS[[3]]),
        (SHUFFLED.iloc[2], ROWS[2]),
        (SHUFFLED.convert_dtypes(), ROWS),
        (SHUFFLED.to_dict("list"), ROWS),
        (SHUFFLED.to_dict("records"), ROWS),
        (SHUFFLED.iloc[2].to_dict(), ROWS[2]),
        (SHUFFLED.to_records(), ROWS),
        ([SHUFFLED.iloc[0], SHUFFLED.iloc[1]], ROWS[:2]),
        (pd.DataFrame(ROWS), ROWS),
    ],
)
def test_columns_are_taken_by_name(given, rows):
    policy = named_policy()
    np.testing.assert_allclose(policy(given), policy(rows), atol=1e-6, strict=True)


def test_columns_of_tensors_give_tensors():
    policy, rows = named_policy(), torch.tensor(ROWS)
    columns = {"flow": rows[:, 1], "level": rows[:, 2], "temp": rows[:, 0]}
    torch.testing.assert_close(policy(columns), policy(rows))


def test_an_arrow_table_is_taken_by_name():
    table, policy = pytest.importorskip("pyarrow").Table.from_pandas(SHUFFLED), named_policy()
    np.testing.assert_allclose(policy(table), policy(ROWS), atol=1e-6)


def test_a_column_of_vectors_fills_its_numbered_names():
    policy = named_policy(["pos[0]", "pos[1]", "speed"])
    frame = pd.DataFrame({"speed": ROWS[:, 2], "pos": list(ROWS[:, :2])})
    np.testing.assert_allclose(policy(frame), policy(ROWS), atol=1e-6)
    np.testing.assert_allclose(policy(frame.iloc[0]), policy(ROWS[0]), atol=1e-6)


def test_the_rows_of_a_table_are_a_stack_of_frames():
    policy = named_policy(shape=(5, 3))
    np.testing.assert_allclose(policy(SHUFFLED), policy(ROWS), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (FRAME.rename(columns={"flow": "rate"}), "lacks flow"),
        ({"temp": 1.0}, "lacks flow, level"),
        (pd.concat([FRAME, FRAME["temp"]], axis=1), "several columns named temp"),
        (FRAME.assign(level="high"), "column level"),
        ({"temp": [1, 2], "flow": [1], "level": [1, 2]}, r"flow \[1\]"),
    ],
)
def test_unusable_columns_are_refused_by_name(given, cause):
    with pytest.raises(InputError, match=cause):
        named_policy()(given)


def test_trained_and_loaded_policies_know_their_columns(tmp_path):
    log = pd.concat([FRAME] * 8, ignore_index=True)
    log = log.assign(action=np.linspace(-1, 1, 40), reward=np.arange(40.0))
    run = rbtool.train("agent=bc", "train.steps=2", data=log, out=tmp_path / "run")
    for policy in (run.policy, rbtool.load_policy(run)):
        np.testing.assert_allclose(policy(SHUFFLED), policy(ROWS), atol=1e-6)

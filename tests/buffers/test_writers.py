import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool import (
    InputError,
    LazyTensorStorage,
    ListStorage,
    MaxValueWriter,
    ReplayBuffer,
    RoundRobinWriter,
)
from tests.helpers import numbered


def scores(*values):
    return TensorDict({"next": {"reward": torch.tensor(values).float()[:, None]}}, [len(values)])


def kept(buffer):
    return sorted(buffer["next", "reward"].flatten().tolist())


def test_max_value_keeps_the_best_across_a_save(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(3), writer=MaxValueWriter())
    buffer.extend(scores(1, 5, 3))
    buffer.dumps(tmp_path)
    buffer = ReplayBuffer.load(tmp_path)
    assert buffer.add(scores(2)[0]) == 0
    assert buffer.extend(scores(0, 0)).tolist() == [-1, -1]
    assert kept(buffer) == [2, 3, 5]
    assert buffer.extend(scores(4, 9, 8)).tolist() == [-1, 2, 0]
    buffer[2] = scores(-1)[0]
    buffer.add(scores(0)[0])
    assert kept(buffer) == [0, 5, 8]
    with pytest.raises(InputError, match="form no episodes"):
        ReplayBuffer.load(tmp_path, writer=RoundRobinWriter(), n_step=2).sample(1)


def test_max_value_matches_sorting():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100), writer=MaxValueWriter())
    values = np.random.default_rng(0).integers(-500, 500, 2000)
    for chunk in values.reshape(-1, 40):
        buffer.extend(scores(*chunk.tolist()))
    assert kept(buffer) == sorted(values)[-100:]


@pytest.mark.parametrize(("reduction", "length"), [("sum", 3), ("max", 1)])
def test_max_value_ranks_trajectories_of_any_length(reduction, length):
    buffer = ReplayBuffer(storage=ListStorage(1), writer=MaxValueWriter(reduction=reduction))
    buffer.extend([scores(2, 2, 2), scores(5), scores(1, 1)])
    assert len(buffer[0]) == length


def test_max_value_refuses_what_it_cannot_rank():
    with pytest.raises(InputError, match="max_size"):
        ReplayBuffer(writer=MaxValueWriter())
    with pytest.raises(InputError, match="n_step"):
        ReplayBuffer(storage=ListStorage(3), writer=MaxValueWriter(), n_step=2)
    buffer = ReplayBuffer(storage=LazyTensorStorage(3), writer=MaxValueWriter())
    for rows, message in [(numbered(0, 2), r"'next\.reward'"), (scores(1, np.nan), "row 1")]:
        with pytest.raises(InputError, match=message):
            buffer.extend(rows)
    assert len(buffer) == 0

"""Stacks of frames, from links and from a memory."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool.data.episodes import EpisodeLinks
from rbtool.data.history import History

# Two ids take turns, and id 7 ends an episode in row 2.
LINKS = EpisodeLinks.find(np.array([7, 3, 7, 3, 7, 3]), np.array([0, 0, 1, 0, 0, 0], bool))


def test_a_stack_repeats_its_episodes_first_row():
    rows = History(3).rows(LINKS.previous, np.array([2, 4, 5]))
    assert rows.tolist() == [[0, 0, 2], [4, 4, 4], [1, 3, 5]]
    assert History(3).is_padding(rows).tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    "frames",
    [np.arange(6.0), torch.arange(6.0), TensorDict({"x": torch.arange(6.0)}, [6])],
    ids=["array", "tensor", "tensordict"],
)
@pytest.mark.parametrize("length", [1, 3])
def test_a_memory_gives_the_stacks_that_the_links_do(frames, length):
    history = History(length)
    memory = history.start(frames[[1]])
    for row in (3, 5):
        memory = history.push(memory, frames[[row]])
        assert (memory == frames[history.rows(LINKS.previous, np.array([row]))]).all()

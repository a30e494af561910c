"""Episodes of a whole table, and the stacks that are made along them."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool.data.episodes import EpisodeLinks, EpisodeTracker
from rbtool.data.history import History

# Two ids take turns, and id 7 ends an episode in row 2.
LINKS = EpisodeLinks.find(np.array([7, 3, 7, 3, 7, 3]), np.array([0, 0, 1, 0, 0, 0], bool))


def test_interleaved_rows_are_linked_within_their_episodes():
    assert LINKS.episode.tolist() == [0, 1, 0, 1, 2, 1]
    assert LINKS.position.tolist() == [0, 0, 1, 1, 0, 2]
    assert LINKS.previous.tolist() == [-1, -1, 0, 1, -1, 3]
    assert LINKS.following.tolist() == [2, 3, -1, 5, -1, -1]


def test_episodes_of_parallel_environments_are_numbered_as_they_begin():
    tracker = EpisodeTracker()
    first = tracker.split_side_by_side(np.array([[0, 1], [1, 0]], bool))
    second = tracker.split_side_by_side(np.array([[0, 0]], bool))
    assert (first.tolist(), second.tolist()) == ([[0, 1], [0, 2]], [[3, 2]])


def test_a_stack_repeats_its_episodes_first_row():
    rows = History(3).rows(LINKS.previous, np.array([2, 4, 5]))
    assert rows.tolist() == [[0, 0, 2], [4, 4, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    "frames",
    [np.arange(6.0), torch.arange(6.0), TensorDict({"x": torch.arange(6.0)}, [6])],
    ids=["array", "tensor", "tensordict"],
)
def test_a_memory_gives_the_stacks_that_the_links_do(frames):
    history = History(3)
    memory = history.start(frames[[1]])
    for row in (3, 5):
        memory = history.push(memory, frames[[row]])
        assert (memory == frames[history.rows(LINKS.previous, np.array([row]))]).all()

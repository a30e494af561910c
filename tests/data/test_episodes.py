"""Finding the episodes in rows of steps."""

import numpy as np
import pytest

from rbtool.data.episodes import EpisodeLinks, EpisodeTracker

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


@pytest.mark.parametrize("lead", [0, 150_000])
def test_interleaving_is_found_anywhere_in_a_long_table(lead):
    ids = np.concatenate([np.full(lead, 9), np.arange(240_000) % 3])
    links = EpisodeLinks.find(ids, np.zeros(len(ids), bool))
    assert links.lengths.tolist()[-3:] == [80_000] * 3
    assert (links.previous[lead + 3 :] == np.arange(lead, len(ids) - 3)).all()

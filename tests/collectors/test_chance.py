import numpy as np
from gymnasium import spaces

from rbtool.collectors.chance import Chance
from rbtool.collectors.streams import Streams


def test_a_large_batch_draws_ahead_the_same_actions_as_a_small_one():
    def actions(count, lengths):
        streams = Streams(0, range(count), range(count), count)
        chance = Chance(streams, spaces.Box(-1, 1, (3,)), (count,))
        return np.concatenate([chance.actions(length)[()] for length in lengths])

    np.testing.assert_array_equal(actions(40, [1, 200, 56, 1, 342])[:, :2], actions(2, [600]))

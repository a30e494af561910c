import pytest
import torch
from pytest import approx

from rbtool import InputError, LazyTensorStorage, PrioritizedSliceSampler, SamplerWithoutReplacement
from rbtool.training.batches import Batches, divide, join
from rbtool.training.buffers import TrainingBuffer
from tests.helpers import steps_of


def buffer_for(need, max_size=None, is_growing=False, **options):
    parts = {"storage": LazyTensorStorage(max_size), "sampler": SamplerWithoutReplacement()}
    return TrainingBuffer(needs=[need], return_gamma=0.5, is_growing=is_growing, **parts, **options)


def in_order(buffer, key):
    batch = buffer.sample(len(buffer))
    return batch[batch["n"].argsort()][key].flatten().tolist()


def test_returns_stop_at_a_terminal_and_continue_past_any_other_end():
    buffer, steps = buffer_for("return_to_go"), steps_of([0, 1, 0, 1, 2], ends=[3], terminals=[2])
    steps["next", "reward"] = torch.tensor([[1.0], [1], [4], [-4], [3]])
    buffer.extend(steps)
    assert in_order(buffer, "return_to_go") == approx([3, -3, 4, -8, 3 + 0.5 / 0.6])
    # The last episode goes on at the data's mean of 1, and a fifth of the data's steps terminate.
    assert in_order(buffer, "horizon") == approx([1.5, 2, 1, 2, 1 + 0.5 / 0.6])


def test_a_lucky_last_reward_is_not_repeated_for_ever():
    buffer, steps = buffer_for("return_to_go"), steps_of([0] * 4 + [1] * 4, ends=[3, 7])
    steps["next", "reward"] = torch.tensor([0.0, 0, 0, 8, 5, 5, 5, 5]).view(-1, 1)
    buffer.extend(steps)
    returns = in_order(buffer, "return_to_go")
    assert (returns[3], returns[7]) == approx((8 + 2, 5 + 3.5))  # Its own mean, and the data's.


def test_an_open_episode_has_no_return_until_it_ends_even_across_the_seam():
    buffer = buffer_for("return_to_go", max_size=4, is_growing=True)
    buffer.extend(steps_of([0, 0, 1], terminals=[1]))
    assert in_order(buffer, "return_to_go") == [1.5, 1, -torch.inf]
    buffer.extend(steps_of([1, 1, 2], terminals=[1], start=3))
    assert in_order(buffer, "return_to_go") == [1.75, 1.5, 1, -torch.inf]


@pytest.mark.parametrize(
    ("n_step", "actions", "known"),
    [(None, [2, 3, 4], [1, 1, 1, 0, 0]), (2, [4], [1, 0, 0, 0, 0])],
)
def test_the_next_action_is_the_one_taken_in_the_next_observation(n_step, actions, known):
    buffer, steps = buffer_for("next_action", n_step=n_step), steps_of([0, 1, 0, 1, 0], ends=[3])
    buffer.extend(steps.set("action", steps["n"]))
    assert in_order(buffer, ("next", "has_action")) == known
    assert in_order(buffer, ("next", "action"))[: len(actions)] == actions


def test_a_batch_is_divided_by_shares_and_leaves_no_buffer_out():
    assert divide(256, [0.25, 0.75], unit=1) == [64, 192]
    assert divide(32, [1, 1000], unit=8) == [8, 24]
    with pytest.raises(InputError, match="batch_size=8"):
        divide(8, [1, 1], unit=8)


def test_joining_keeps_missing_successors_and_evens_out_dtypes():
    first, second = steps_of([0]), steps_of([0, 0]).exclude("collector")
    second["next", "missing"] = torch.tensor([[False], [True]])
    second["observation"] = second["observation"].double()
    joined = join([first, second])
    assert joined["next", "missing"].flatten().tolist() == [False, False, True]
    assert joined["observation"].flatten().tolist() == [0, 0, 1]


def test_undiscounted_returns_are_the_sums_so_far():
    parts = {"storage": LazyTensorStorage(4), "sampler": SamplerWithoutReplacement()}
    buffer = TrainingBuffer(needs=["return_to_go"], return_gamma=1, is_growing=True, **parts)
    buffer.extend(steps_of([0, 1, 0], ends=[1]))
    assert in_order(buffer, "return_to_go") == [2, 1, 1]
    buffer.extend(steps_of([0, 2], start=3))
    assert in_order(buffer, "return_to_go") == [1, 2, 1, 1]


def test_each_step_of_a_sequence_gets_its_own_priority_and_padding_none():
    sampler = PrioritizedSliceSampler(slice_len=3, strict_length=False)
    parts = {"storage": LazyTensorStorage(), "sampler": sampler, "batch_size": 3}
    buffer = TrainingBuffer(needs=["sequences"], return_gamma=1, **parts)
    buffer.extend(steps_of([0, 0], ends=[1]))
    batches = Batches([buffer], torch.device("cpu"))
    assert batches.next()["mask"].tolist() == [[True, True, False]]
    batches.feed_back(torch.tensor([[2.0, 3.0, torch.nan]]))
    assert sampler.priorities.tolist() == [2, 3]
    with pytest.raises(InputError, match="one error for each step"):
        batches.feed_back(torch.ones(3))

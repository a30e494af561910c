"""`policy.start()`: remembering, keeping to `max_change`, and flagging what is unfamiliar."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rbtool import InputError, Policy, load_policy
from rbtool.models.history_encoder import HistoryEncoder
from rbtool.models.policy_file import save_policy
from tests.agents.support import FOUR, LINE, make_task

HEAT = spaces.Box(0, 100, (1,))
PLANE = spaces.Box(-np.inf, np.inf, (2,))
RANGES = {"observation": {"low": [0.0, 5.0], "high": [10.0, 5.0]}}


def random_policy(observations=PLANE, actions=HEAT, history=None, max_change=None, **facts):
    task = make_task(observations, actions, max_change=max_change)
    policy = Policy.for_task(task, [8], history).requires_grad_(False)
    policy.metadata.update(facts)
    return policy


def always_highest(actions=HEAT, **options):
    policy = Policy(LINE, actions, [1], **options)
    policy.layers[-1].bias.fill_(50)
    return policy


def features_seen(policy):
    seen = []
    policy.encoder.register_forward_hook(lambda encoder, leaves, features: seen.append(features))
    return seen


# Memory


def test_the_network_gets_differences_the_newest_observation_and_the_actions():
    policy = always_highest(history=3)
    seen, act = features_seen(policy), policy.start()
    act([1.0]), act([3.0], applied=[25]), act([7.0]), act([8.0], applied=0)
    assert torch.cat(seen).tolist() == [
        [0, 0, 1, 0, 0, 0],
        [-2, -2, 3, 0, 0, -0.5],
        [-6, -4, 7, 0, -0.5, 1],
        [-5, -1, 8, -0.5, 1, -1],
    ]


def test_an_action_at_the_start_has_been_in_force_for_long():
    policy = random_policy(LINE, spaces.Discrete(3, start=1), history=2)
    seen = features_seen(policy)
    policy.start(action=3)([1.0]), policy.start()([1.0])
    assert torch.cat(seen)[:, 2:].tolist() == [[0, 0, 1, 0, 0, 1], [0] * 6]


def test_a_slow_signals_differences_and_narrow_actions_are_scaled_to_a_usual_size():
    random = torch.Generator().manual_seed(0)
    levels, speeds = torch.randn(2, 1000, 1, 1, generator=random)
    stacks = levels + 0.05 * speeds * torch.arange(3.0)[:, None]
    actions = 0.5 + 0.1 * torch.randn(1000, 3, 1, generator=random)
    encoder = HistoryEncoder(LINE, {}, 3, action_size=1)
    encoder.measure([stacks], actions[:, 0])
    spread, mean = torch.std_mean(encoder([stacks, actions]), dim=0)
    assert spread.tolist() == pytest.approx([1] * 6, abs=0.1)
    assert mean.tolist() == pytest.approx([0] * 6, abs=0.1)


@pytest.mark.parametrize("options", [{}, {"history": 3}, {"max_change": [2]}])
def test_a_batch_acts_as_its_systems_do_alone_and_some_can_restart(options):
    policy = random_policy(**options, observation_names=["temp", "flow"])
    readings = np.random.default_rng(0).normal(size=(5, 2, 2)) * 5
    together, alone = policy.start(action=[10, 20]), [policy.start(10), policy.start(20)]
    for step, rows in enumerate(readings):
        if step == 3:
            together.restart([False, True])
            alone[1] = policy.start()
        singles = [
            act({"flow": row[1], "temp": row[0]}) for act, row in zip(alone, rows, strict=True)
        ]
        np.testing.assert_allclose(together(rows), singles, atol=1e-4, strict=True)
        if not options:
            np.testing.assert_allclose(policy(rows), singles, atol=1e-4)
    assert isinstance(together(torch.tensor(rows)), torch.Tensor)


def test_a_policy_that_takes_stacks_is_given_them():
    policy = random_policy(spaces.Box(-9, 9, (3, 2)), frame_stack=3)
    frames, act = np.arange(8.0).reshape(4, 2), policy.start()
    for frame, rows in zip(frames, [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]], strict=True):
        np.testing.assert_allclose(act(frame), policy(frames[rows]), atol=1e-5, strict=True)


def test_a_history_reads_images_and_keeps_to_the_newest_mask():
    image = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    space = spaces.Dict(action_mask=spaces.MultiBinary(4), camera=image, gear=spaces.Discrete(3))
    act = random_policy(space, FOUR, history=2).start()
    for allowed in (2, 0, 3):
        assert act(space.sample() | {"action_mask": np.arange(4) == allowed}) == allowed


@pytest.mark.parametrize("options", [{"history": 1}, {"max_change": [2]}])
def test_a_bare_observation_is_refused_with_the_way_to_go(options):
    with pytest.raises(InputError, match=r"act = policy\.start\(\)"):
        random_policy(**options)([0, 0])


@pytest.mark.parametrize(
    ("actions", "applied"),
    [(HEAT, np.nan), (HEAT, "hot"), (HEAT, [[1, 2]]), (HEAT, [1, 2]), (HEAT, []), (FOUR, 4)],
)
def test_a_wrong_applied_action_is_refused_and_nothing_is_remembered(actions, applied):
    policy = random_policy(LINE, actions, history=2)
    seen, act, other = features_seen(policy), policy.start(), policy.start()
    with pytest.raises(InputError, match="action"):
        act([5.0], applied=applied)
    act([1.0]), other([1.0])
    assert torch.equal(*seen)


def test_a_batch_keeps_its_size():
    act = random_policy(history=2).start()
    act(np.zeros((3, 2)))
    with pytest.raises(InputError, match="batch of 3"):
        act([0, 0])


def test_a_file_holds_the_memory(tmp_path):
    policy = random_policy(history=2, max_change=[2])
    policy.encoder.action_mean.fill_(0.3)
    save_policy(policy, tmp_path / "policy", {})
    loaded = load_policy(tmp_path / "policy")
    assert (loaded.history, loaded.max_change) == (2, [2])
    acts = policy.start(), loaded.start()
    for reading in ([1, 2], [-30, 4]):
        assert acts[0](reading) == acts[1](reading)


# max_change


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("sign", [-1, 1])
def test_no_rounding_takes_an_action_past_max_change(dtype, sign):
    policy = always_highest(spaces.Box(-100, 100, (1,), dtype), max_change=[2.1])
    policy.layers[-1].bias.mul_(sign)
    last = np.append(np.random.default_rng(0).uniform(-95, 95, 500), [0, 1e-9, -1e-9])
    actions = policy.start(action=last)(np.zeros((len(last), 1)))[:, 0]
    moves = [sign * (Fraction(float(a)) - Fraction(b)) for a, b in zip(actions, last, strict=True)]
    assert 2.1 - 300 * np.finfo(dtype).eps < min(moves) <= max(moves) <= Fraction(2.1)


def test_only_limited_values_are_held_and_only_once_there_is_a_last_action():
    policy = always_highest(spaces.Box(0, 100, (2,), np.int32), max_change=[2.5, None])
    assert policy.start()([0]).tolist() == [100, 100]
    act = policy.start(action=[10, 10])
    actions = [act([0]), act([0]), act([0], applied=[50, 0])]
    assert np.stack(actions).tolist() == [[12, 100], [14, 100], [52, 100]]


def test_a_mixed_action_is_remembered_and_only_its_amount_is_limited():
    actions = spaces.Dict(heat=HEAT, pump=spaces.Discrete(2, start=1))
    policy = always_highest(actions, history=1, max_change=[2, None])
    seen, act = features_seen(policy), policy.start(action={"heat": 25, "pump": 2})
    assert act([3]) == {"heat": pytest.approx([27], abs=1e-4), "pump": 1}
    assert seen[0].tolist() == [[3, 0, 1, -0.5]]


def test_an_actuator_outside_the_bounds_is_led_back_and_flagged():
    act = always_highest(max_change=[2]).start(action=-3)
    assert (act([0]).item(), act.familiar) == (pytest.approx(-1, abs=1e-4), False)
    assert (act([0]).item(), act.familiar) == (pytest.approx(1, abs=1e-4), True)


@pytest.mark.parametrize(
    ("actions", "change", "cause"),
    [
        (FOUR, 1, "is for amounts"),
        (HEAT, 1e-6, "so little"),
        (spaces.Box(0, 9, (1,), int), 0.5, "least 1"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(actions, change, cause):
    with pytest.raises(InputError, match=cause):
        always_highest(actions, max_change=[change])


# familiar


def test_familiar_is_the_logged_range_with_a_margin():
    policy = random_policy(logged_ranges=RANGES)
    temps = [-0.6, -0.4, 10.4, 10.6, np.nan, np.inf]
    assert policy.familiar([[temp, 5] for temp in temps]).tolist() == [0, 1, 1, 0, 0, 0]
    assert [policy.familiar([3, flow]) for flow in (5.000001, 5.1)] == [True, False]


def test_without_a_log_every_valid_value_is_familiar():
    policy = random_policy(spaces.Tuple([LINE, spaces.Discrete(3, start=1)]))
    cases = [([1e9], 1), ([0], 3), ([np.nan], 1), ([0], 0), ([0], 1.5), ([0], np.nan)]
    assert [policy.familiar(case) for case in cases] == [1, 1, 0, 0, 0, 0]


def test_a_choice_that_the_log_never_had_is_unfamiliar():
    ranges = {"observation": {"low": [0.0], "high": [2.0], "values": [0, 2]}}
    assert random_policy(FOUR, logged_ranges=ranges).familiar([0, 1, 2, 3]).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("reading", [np.nan, -np.inf, 3e38, -9999])
def test_a_bad_reading_counts_until_it_has_left_the_history(reading):
    policy = random_policy(history=3, logged_ranges=RANGES)
    act, clean, flags = policy.start(), policy.start(), []
    for temp in (1, reading, 2, 3, 4):
        action = act([temp, 5], applied=50)
        expected = clean([temp if 0 < temp < 9 else 1, 5], applied=50)
        assert HEAT.contains(action)
        assert action == expected or (reading == -9999 and not act.familiar)
        flags.append(act.familiar)
    assert flags == [True, False, False, False, True]


def test_a_mask_that_allows_nothing_is_unfamiliar():
    act = Policy(LINE, FOUR, [1], takes_mask=True).start()
    act([[0], [0]], [[0, 0, 1, 0], [0, 0, 0, 0]])
    assert act.familiar.tolist() == [True, False]


@pytest.mark.parametrize("dead", [None, "I/O Timeout", "", "Bad", "Over Range", "--"])
def test_a_dead_sensors_cell_is_unfamiliar_as_a_nan_is(dead):
    policy = random_policy(history=2, observation_names=["temp", "flow"])
    act = policy.start()
    act({"temp": [1.0, dead], "flow": [2.0, 2.0]})
    assert act.familiar.tolist() == [True, False]
    act.restart([])


def test_an_applied_choice_may_be_given_by_its_label():
    actions = spaces.Dict(pump=spaces.Discrete(2), heat=HEAT)
    policy = random_policy(actions=actions, history=2, action_labels={"pump": ["idle", "run"]})
    seen = features_seen(policy)
    for pump in ("Run", 1, "idle"):
        policy.start(action={"pump": pump, "heat": 60})([0.0, 0.0])
    assert torch.equal(seen[0], seen[1]) and not torch.equal(seen[0], seen[2])


def test_numbers_may_come_as_text_as_they_do_beside_a_fault():
    policy = random_policy(observation_names=["temp", "flow"])
    table = {"temp": ["7.5", "I/O Timeout"], "flow": [Decimal(5), Decimal(5)]}
    act = policy.start()
    assert act(table)[0] == pytest.approx(policy([7.5, 5]))
    assert act.familiar.tolist() == [True, False]


def test_a_word_in_place_of_a_number_is_remembered_as_a_bad_reading_and_refused_by_name():
    policy = random_policy(history=2, observation_names=["temp", "flow"])
    act, good = policy.start(), {"temp": 7.5, "flow": 5}
    act(good)
    with pytest.raises(InputError, match="temp holds 'Tripped'"):
        act(good | {"temp": "Tripped"})
    flags = [act.familiar] + [(act(good), act.familiar)[1] for _ in range(2)]
    assert flags == [False, False, True]
    assert not policy.familiar(good | {"temp": "Tripped"})
    with pytest.raises(InputError, match="lacks flow"):
        act({"temp": 7.5})
    assert not act.familiar


def test_a_wrong_part_of_an_applied_action_and_a_wrong_system_are_named():
    actions = spaces.Dict({"heat": HEAT, "pump": spaces.Discrete(2)})
    act = random_policy(LINE, actions, 2, action_labels={"pump": ["idle", "run"]}).start()
    act([1.0])
    with pytest.raises(InputError, match="part 'pump' as one of 'idle', 'run'"):
        act([1.0], applied={"heat": 10, "pump": "on"})
    with pytest.raises(InputError, match="part 'heat' in finite numbers"):
        act([1.0], applied={"pump": "run"})
    with pytest.raises(InputError, match="batch of 1"):
        act.restart([5])

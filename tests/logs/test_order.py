"""The order of a log's rows, and which of them form an episode and a step."""

import numpy as np
import pandas as pd
import pytest

import rbtool
from rbtool import InputError
from tests.logs.support import Read, csv


def counted_log(lengths=(5, 3, 4)):
    """The observation is the row's true place."""
    steps = np.concatenate([np.arange(length) for length in lengths])
    frame = pd.DataFrame({"episode": np.repeat(range(len(lengths)), lengths), "step": steps})
    ends = np.append(steps[1:] == 0, True)
    return frame.assign(obs=frame.index, act=0, reward=1, done=ends)


def episodes_of(read):
    rows = pd.DataFrame({"id": read["ids"], "obs": read["observation"]})
    return sorted(list(one.obs) for _, one in rows.groupby("id"))


EPISODES = [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("without", [[], ["episode"], ["done"], ["episode", "done"]])
@pytest.mark.parametrize("is_sorted_by_time", [False, True])
def test_a_sound_counter_overrules_a_clock_that_steps_back(without, is_sorted_by_time):
    seconds = np.arange(20) - 3.5 * (np.arange(20) >= 10)
    frame = counted_log([20]).assign(ts=pd.Timestamp("2025-05-20") + pd.to_timedelta(seconds, "s"))
    frame = (frame.sort_values("ts") if is_sorted_by_time else frame).drop(columns=without)
    assert episodes_of(Read(frame)) == [list(range(20))]
    assert not any("timestamp" in one["kind"] for one in rbtool.inspect_buffer(frame)["problems"])


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("without", [[], ["episode"], ["done"], ["episode", "done"]])
@pytest.mark.parametrize("name", ["step", "t", "time"])
def test_a_newest_first_log_is_read_oldest_first(without, name):
    frame = counted_log().drop(columns=without).rename(columns={"step": name})
    Read(frame[::-1]).assert_equals(Read(frame[::-1], Read(frame[::-1]).data.inferred_schema()))
    read = Read(frame[::-1])
    assert (read["observation"], episodes_of(read)) == (list(range(12)), EPISODES)


def test_each_of_several_files_may_be_newest_first(tmp_path):
    frame = counted_log([12]).drop(columns="episode")
    frame[:6][::-1].to_csv(tmp_path / "1.csv")
    frame[6:][::-1].to_csv(tmp_path / "2.csv")
    assert episodes_of(Read(tmp_path)) == [list(range(12))]


def test_rows_with_equal_times_are_also_newest_first():
    times = pd.Timestamp("2025-05-20") + pd.to_timedelta([0, 1, 1, 2, 3], "s")
    frame = pd.DataFrame({"ts": times, "obs": range(5), "act": 0})
    assert Read(frame[::-1])["observation"] == [0, 1, 2, 3, 4]


def test_shuffled_rows_are_sorted_by_id_and_counter():
    assert episodes_of(Read(counted_log().sample(frac=1, random_state=0))) == EPISODES


@pytest.mark.parametrize(
    "evidence",
    [
        {"done": [0, 0, 0, 1]},
        {"next_obs": [1, 2, 3, 4]},
        {"ts": [0, 1, 2, 3]},
        {"step": [0, 1, 2, 3]},
    ],
)
def test_a_countdown_reverses_nothing(evidence):
    read = Read({"t": [4, 3, 2, 1], "obs": [0, 1, 2, 3], "act": [0] * 4} | evidence)
    assert episodes_of(read) == [[0, 1, 2, 3]]


def test_a_log_may_start_in_the_middle_of_an_episode():
    read = Read({"step": [3, 4, 5, 0, 1, 2], "obs": list(range(6)), "act": [0] * 6})
    assert episodes_of(read) == [[0, 1, 2], [3, 4, 5]]


def test_lost_rows_truncate_an_episode():
    read = Read(counted_log([12]).drop([5, 6]))
    assert episodes_of(read) == [[0, 1, 2, 3, 4], [7, 8, 9, 10, 11]]
    assert read["missing"][4]


def test_ids_that_differ_in_letter_case_are_different(tmp_path):
    read = Read(csv(tmp_path, "episode,obs,act / aB,0,0 / Ab,1,0 / aB,2,0 / 1,3,0 / 1.0,4,0"))
    assert read["ids"] == [0, 1, 0, 2, 2]


@pytest.mark.parametrize("name", ["mdp_id", "caseId", "Patient", "id", "game_no"])
@pytest.mark.parametrize("observed", ["state", "level"])
def test_an_id_with_an_unusual_name(name, observed):
    table = {
        name: [7, 7, 7, 8, 8, 9, 9],
        observed: [0, 1, 2, 10, 11, 20, 21],
        "action": [0, 1, None, 0, None, 1, 1],
        "reward": [1, 1, 0, 1, 0, 1, 1],
    }
    read = Read(table)
    assert episodes_of(read) == [[0, 1], [10], [20, 21]]
    assert read["next.observation"][:4] == [1, 2, 11, 21]


def test_an_id_of_something_else_ends_no_episode():
    frame = counted_log().drop(columns=["episode", "step"])
    frame = pd.concat([frame, frame.assign(obs=frame.obs + 12)])
    for ids in ([0] * 2 + [1] * 22, range(24), [0] * 24):
        assert len(episodes_of(Read(frame.assign(policy_id=ids)))) == 6


OPENING = pd.DataFrame(
    {
        "episode": [0, 0, 0, 1, 1, 1],
        "step": [0, 1, 2, 0, 1, 2],
        "obs": [5, 6, 5, 20, 19, 20],
        "action": [None, 1, 0, None, 0, 1],
        "reward": [None, 1, 2, None, 3, 4],
        "done": [None, 0, 1, None, 0, 1],
    }
)


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("ends", [["episode", "step", "done"], ["episode"], ["step"], ["done"], []])
@pytest.mark.parametrize("first_reward", [None, 0])
def test_actions_are_paired_with_the_row_before_where_a_reset_opens_each_episode(
    ends, first_reward
):
    frame = OPENING[["obs", "action", "reward", *ends]]
    frame = frame if first_reward is None else frame.fillna({"reward": 0})
    for schema in [None, {"reward": "1 * reward"}, *[{"missing": "split"}] * bool(ends)]:
        read = Read(frame, schema)
        assert (read["observation"], read["next.observation"]) == ([5, 6, 20, 19], [6, 5, 19, 20])
        assert (read["action"], read["reward"]) == ([1, 0, 0, 1], [1, 2, 3, 4])
        assert (read["ids"], read["done"]) == ([0, 0, 1, 1], [0, 1, 0, 1])
        assert read["terminated"] == [0, "done" in ends] * 2


def test_opening_rows_of_interleaved_episodes_with_a_computed_reward():
    read = Read(OPENING.sort_values("step", kind="stable"), {"reward": "(next.obs - obs) + action"})
    assert (read["observation"], read["reward"]) == ([5, 20, 6, 19], [2, -1, -1, 2])


def test_one_empty_action_is_no_opening_row():
    with pytest.raises(InputError, match="row 0, column 'act': the cell is empty"):
        Read({"obs": [0, 1, 2], "act": [None, 1, 1]})


@pytest.mark.parametrize(
    "header",
    [
        "s,a,r,sp",
        "s,a,r,s'",
        "s,a,r,s_",
        "s,a,r,s2",
        "s,a,r,ns",
        "s,a,r,sprime",
        "s_0,a,r,sp_0",
        "s_t,a_t,r_t,s_t+1",
        "s(t),a(t),r(t+1),s(t+1)",
        "obs,act,rew,obs2",
        "obs_t,action,reward,obs_tp1",
        "state,action,reward,state_new",
        "state,action,reward,successor",
    ],
)
def test_names_of_successors(tmp_path, header):
    read = Read(csv(tmp_path, f"{header} / 1,1,-1,2 / 2,2,-1,3 / 7,1,-1,8"))
    assert (read["observation"], read["next.observation"]) == ([1, 2, 7], [2, 3, 8])
    assert (read["ids"], read["reward"]) == ([0, 0, 1], [-1] * 3)


@pytest.mark.parametrize("header", ["temp,sp,u", "s1,s2,a", "obs1,obs2,a"])
def test_a_setpoint_or_a_second_value_is_no_successor(tmp_path, header):
    assert Read(csv(tmp_path, f"{header} / 1,2,0 / 3,4,1"))["observation"] == [[1, 2], [3, 4]]


@pytest.mark.slow
def test_no_policy_gives_an_action_below_those_of_the_log(tmp_path):
    path = csv(tmp_path, "s,a,r,sp / 1,1,-1,2 / 2,2,-2,4 / 7,1,-1,8 / 8,2,-3,10")
    policy = rbtool.train("train.steps=5", data=path, out=tmp_path / "run").policy
    actions = policy(np.linspace(-1e3, 1e3, 200, dtype=np.float32)[:, None])
    assert (policy.action_space.start, policy.action_space.n) == (1, 2)
    assert set(np.asarray(actions).tolist()) <= {1, 2}


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("cells", ["N T F Y", "N F"])
def test_categories_are_no_booleans(tmp_path, cells):
    rows = " / ".join(f"1,{cell},{cell}" for cell in cells.split())
    path = csv(tmp_path, f"obs_0,obs_1,action / {rows}")
    labels = Read(path, {"categories": "obs_1"}).data.metadata.observation_labels
    assert labels == {"obs_1": sorted(cells.split())}
    if "Y" in cells:
        with pytest.raises(InputError, match=r"column 'obs_1': '[NTF]' is not a number"):
            Read(path)
    else:
        assert Read(path).data.metadata.observation_labels == labels


def test_a_letter_among_amounts_is_no_boolean(tmp_path):
    with pytest.raises(InputError, match="row 3, column 'obs': 'T' is not a number"):
        Read(csv(tmp_path, "obs,action / 2.5,0 / T,0"))


def test_letters_may_be_labels_or_one_pair_of_booleans(tmp_path):
    read = Read(csv(tmp_path, "obs,action,done / Y,N,F / N,T,F / N,F,F / Y,Y,T"))
    assert (read["observation"], read["terminated"]) == ([1, 0, 0, 1], [0, 0, 0, 1])
    assert read["action"] == [1, 2, 0, 3]


@pytest.mark.parametrize(
    "rows",
    [
        "obs_0;obs_1;obs_2;action / 1.234;987;1.500;0",
        "obs;action / 1.234;0 / 987;0 / 1.500;0",
        "obs\taction / 1.234\t0 / 987\t0 / 1.500\t0",
        "obs,action / 1.234;987;1.500,0",
    ],
)
def test_a_point_before_three_digits_may_be_ambiguous(tmp_path, rows):
    path = csv(tmp_path, rows)
    with pytest.raises(InputError, match=r'`decimal: "\."` if it marks decimals, or `decimal: ","'):
        Read(path)
    assert np.ravel(Read(path, {"decimal": ","})["observation"]).tolist() == [1234, 987, 1500]
    assert np.ravel(Read(path, {"decimal": "."})["observation"]) == pytest.approx([1.234, 987, 1.5])


@pytest.mark.parametrize(
    ("rows", "first"),
    [
        ("obs,action / 1.250,0 / 987,0", 1.25),
        ("obs\taction / 1.250\t0 / 987.125\t0", 1.25),
        ("obs;action / 1.250;0.5 / 987;0", 1.25),
        ("obs;action / 1.250;0,5 / 987;0", 1250),
    ],
)
def test_the_rest_of_the_file_may_settle_the_point(tmp_path, rows, first):
    assert Read(csv(tmp_path, rows))["observation"][0] == first


@pytest.mark.parametrize("observation", ["obs", "temp"])
@pytest.mark.parametrize("name", ["global_step", "total_steps", "n_step", "envSteps", "steps_done"])
def test_a_counter_is_known_by_the_word_step(name, observation):
    counts = np.arange(12)
    frame = pd.DataFrame({"episode": counts // 4, name: counts, observation: counts + 0.5})
    read = Read(frame.assign(action=0, reward=counts)[::-1])
    assert sorted(np.reshape(read["reward"], (3, 4)).tolist()) == counts.reshape(3, 4).tolist()


@pytest.mark.parametrize(("name", "scale"), [("steps_left", 1), ("step_size", 0.1)])
def test_a_countdown_or_a_measure_of_steps_sets_no_order(name, scale):
    counts = np.arange(12)
    frame = pd.DataFrame({"episode": counts // 4, name: scale * (4 - counts % 4), "obs": counts})
    assert Read(frame.assign(action=0))["observation"] == counts.tolist()


def test_s1_is_the_successor_only_where_its_values_bear_that_out():
    states = np.array([10, 11, 12, 13, 40, 41, 42, 43])
    frame = pd.DataFrame({"s": states, "a": 0, "r": -1})
    read = Read(frame.assign(s1=states + 1))
    assert (read["ids"], read["next.observation"]) == ([0] * 4 + [1] * 4, (states + 1).tolist())
    for other in (states, states - 1, "words", np.nan):
        Read(frame.assign(s1=other)).assert_equals(Read(frame))

"""RLlib records a policy's output in [-1, 1], and the environment gets that scaled and clipped."""

import base64
import json
import pickle
import sys
from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool import InputError
from rbtool.jobs.convert import convert
from rbtool.jobs.inspect_buffer import inspect_buffer
from rbtool.sources import open_source
from tests.formats.support import (
    any_chunk_size,
    assert_same_steps,
    first_values,
    notes_of,
    open_foreign,
    read_all,
)


@pytest.fixture
def arrow():
    pytest.importorskip("pyarrow.parquet")
    return pytest.importorskip("pyarrow")


def batch(rows=slice(None), **changes):
    """Episode 70 is terminated after 3 steps. Episode 30, of 2 and truncated, is interleaved."""
    seen = [0.0, 1.0, 10.0, 2.0, 11.0]
    columns = {
        "eps_id": [70, 70, 30, 70, 30],
        "obs": [[value, -1.0] for value in seen],
        "new_obs": [[value + 1, -1.0] for value in seen],
        "actions": [0, 1, 0, 1, 1],
        "rewards": [1.0, 2.0, 3.0, 4.0, 5.0],
        "terminateds": [False, False, False, True, False],
        "truncateds": [False, False, False, False, True],
        "action_prob": [0.5, 0.25, 0.5, 0.75, 1.0],
    } | changes
    return {name: values[rows] for name, values in columns.items() if values is not None}


def single_steps(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path, allow_pickle=False):
    return read_all(open_foreign(path, allow_pickle))


def packed(arrow, value, protocol=5):
    frame = arrow.compress(pickle.dumps(value, protocol), "lz4", asbytes=True)
    return base64.b64encode(frame).decode()


def assert_is_the_batch(steps):
    assert first_values(steps, "observation") == [0, 1, 10, 2, 11]
    assert first_values(steps, "next", "observation") == [1, 2, 11, 3, 12]
    assert steps["action",].tolist() == [0, 1, 0, 1, 1]
    assert steps["next", "reward"].tolist() == [[1], [2], [3], [4], [5]]
    assert first_values(steps, "next", "terminated") == [0, 0, 0, 1, 0]
    assert first_values(steps, "next", "truncated") == [0, 0, 0, 0, 1]
    assert steps["collector", "traj_ids"].tolist() == [0, 0, 1, 0, 1]
    assert steps["action_prob",].tolist() == [0.5, 0.25, 0.5, 0.75, 1]


def test_the_published_file(datasets):
    report = inspect_buffer(datasets / "rllib" / "cartpole.json")
    figures = [report[name] for name in ("format", "steps", "transitions", "episodes")]
    assert figures == ["rllib", 4137, 4137, 21]
    assert report["return"]["mean"] == 197
    assert "inferred_time_limit" in {problem["kind"] for problem in report["problems"]}


@any_chunk_size
@pytest.mark.parametrize(
    "records",
    [
        [{"type": "SampleBatch", **batch(rows)} for rows in (slice(3), slice(0), slice(3, 5))],
        single_steps(batch()),
        [{"type": "MultiAgentBatch", "count": 5, "policy_batches": {"default": batch()}}],
    ],
    ids=["batches", "steps", "policies"],
)
def test_json_lines_need_no_extra(tmp_path, monkeypatch, records):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert_is_the_batch(read(write_lines(tmp_path / "output", records)))


def test_dones_alone_count_as_terminal(tmp_path):
    record = batch(terminateds=None, truncateds=None, dones=[False] * 3 + [True] * 2)
    path = write_lines(tmp_path / "a.json", [record])
    data = open_foreign(path)
    assert first_values(read_all(data), "next", "terminated") == [0, 0, 0, 1, 1]
    assert "'dones'" in notes_of(data)["ends_not_told_apart"]


@pytest.mark.parametrize("n_step", [1, 3])
def test_steps_that_n_step_rewrote_are_refused(tmp_path, n_step):
    time = np.arange(30)
    record = {
        "eps_id": [7] * 30,
        "obs": time.tolist(),
        "new_obs": np.minimum(time + n_step, 30).tolist(),
        "actions": [0] * 30,
        "rewards": [1.0] * 30,
        "terminateds": (time + n_step >= 30).tolist(),
    }
    path = write_lines(tmp_path / "a.json", [record])
    data = open_foreign(path)
    read_all(data)
    if n_step == 1:
        assert not data.notes
    else:
        with pytest.raises(InputError, match="n_step=3"):
            data.require_true_steps()


def test_each_agent_has_its_own_episode(tmp_path):
    record = batch(eps_id=[7] * 5, agent_index=[0, 0, 1, 0, 1])
    assert_is_the_batch(read(write_lines(tmp_path / "a.json", [record])))


@any_chunk_size
def test_columns_that_change_are_widened_or_skipped(tmp_path):
    infos = [{"lives": 3, "name": "a"}] * 5
    first = batch(slice(2), infos=infos, weights=[1] * 5, once=[1] * 5) | {"seq_lens": [2]}
    second = batch(slice(2, 5), infos=infos, weights=[0.5] * 5)
    path = write_lines(tmp_path / "a.json", [first, second])
    data = open_foreign(path)
    steps = read_all(data)
    assert steps["weights",].tolist() == [1, 1, 0.5, 0.5, 0.5]
    assert steps["infos", "lives"].tolist() == [3] * 5
    assert "'infos.name', 'once', 'seq_lens'" in notes_of(data)["skipped_fields"]


def test_successors_come_from_the_following_step_without_new_obs(tmp_path):
    record = {"type": "SampleBatch", **batch(slice(2), new_obs=None)}
    steps = read(write_lines(tmp_path / "a.json", [record]))
    assert first_values(steps, "next", "observation") == [1, 1]
    assert first_values(steps, "next", "missing") == [0, 1]


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_packed_arrays_are_read_without_allow_pickle(tmp_path, arrow, protocol):
    frames = np.zeros((5, 200, 200), np.uint8)
    frames[:, 50:60] = np.random.default_rng(0).integers(0, 256, (5, 10, 200))
    seen = {"pixels": frames, "speed": np.asfortranarray(np.arange(10.0).reshape(5, 2))}
    record = batch() | dict.fromkeys(("obs", "new_obs"), packed(arrow, seen, protocol))
    steps = read(write_lines(tmp_path / "a.json", [record]))
    for name, rows in seen.items():
        np.testing.assert_array_equal(steps["observation", name], rows, strict=True)


@pytest.mark.parametrize("by_row", [False, True])
def test_packed_arrays_of_objects_keep_their_shape(tmp_path, arrow, by_row):
    seen = np.arange(20).reshape(5, 2, 2).astype(object)
    column = [packed(arrow, row) for row in seen] if by_row else packed(arrow, seen)
    record = batch() | dict.fromkeys(("obs", "new_obs"), column)
    steps = read(write_lines(tmp_path / "a.json", [record]))
    np.testing.assert_array_equal(steps["observation",], seen.astype(int), strict=True)


def test_other_pickles_need_allow_pickle(tmp_path, arrow):
    path = write_lines(tmp_path / "a.json", [batch() | {"odds": packed(arrow, [Fraction(1)] * 5)}])
    with pytest.raises(InputError, match=r"fractions\.Fraction.*allow_pickle=True"):
        read(path)
    assert_is_the_batch(read(path, allow_pickle=True))


def test_packed_columns_name_their_extra(tmp_path, arrow, monkeypatch):
    path = write_lines(tmp_path / "a.json", [batch() | {"obs": packed(arrow, np.zeros((5, 2)))}])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"^Reading the compressed columns .* tables extra"):
        read(path)


def test_packed_columns_that_are_cut_or_too_large(tmp_path, arrow, monkeypatch):
    text = packed(arrow, np.zeros((5, 1000)))
    with pytest.raises(InputError, match=r"line 1 of .* packed column cannot be read"):
        read(write_lines(tmp_path / "a.json", [batch() | {"obs": text[:60]}]))
    monkeypatch.setattr("rbtool.formats.rllib.MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        read(write_lines(tmp_path / "a.json", [batch() | {"obs": text}]))


@any_chunk_size
@pytest.mark.parametrize("style", ["steps", "packed", "batches"])
def test_parquet_shards_cut_through_episodes(tmp_path, arrow, style):
    for run, rows in [(9, slice(3)), (10, slice(3, 5))]:
        columns = batch(rows, eps_id=["f0", "f0", "a1", "f0", "a1"], agent_id=[None] * 5)
        if style == "packed":
            columns["obs"] = [packed(arrow, np.array(row)) for row in columns["obs"]]
        table = arrow.Table.from_pylist([columns] if style == "batches" else single_steps(columns))
        (tmp_path / f"run-{run}").mkdir()
        arrow.parquet.write_table(table, tmp_path / f"run-{run}" / "0.parquet")
    (tmp_path / "BUILD").write_text("filegroup()")
    data = open_foreign(tmp_path)
    assert_is_the_batch(read_all(data))
    assert set(notes_of(data)) == {"skipped_files"}
    matches = open_source(tmp_path / "*/*")
    assert_same_steps(read_all(matches), read_all(data))


@pytest.mark.parametrize("shape", [b"[2, 1]", pickle.dumps((2, 1))])
def test_rays_tensor_columns_get_their_shape(tmp_path, arrow, shape):
    table = arrow.table(batch())
    extension = {"ARROW:extension:name": "ray.data.arrow_tensor", "ARROW:extension:metadata": shape}
    table = table.set_column(1, table.field("obs").with_metadata(extension), table["obs"])
    arrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")["observation",].shape == (5, 2, 1)


def test_parquet_that_cannot_be_read_says_why(tmp_path, arrow, monkeypatch):
    path = tmp_path / "a.parquet"
    arrow.parquet.write_table(arrow.table({"item": [b"\x80"]}), path)
    with pytest.raises(InputError, match="output_write_episodes=False"):
        read(path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match="damaged"):
        read(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="tables extra"):
        read(path)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (batch(rewards=[1.0]), "'rewards' in line 2 of .* has 1 row, and 'eps_id' has 5"),
        (batch(obs=[[1.0]] * 5), "'obs' .* several shapes"),
        (batch(rewards=[None] * 5), "'rewards' .* empty values"),
        (batch(actions=None), "without 'actions'"),
        (batch(obs=[[1.0]] * 5, t=[0] * 5), r"'obs' is of shape \[1\] .* of shape \[2\]"),
        (batch(truncateds=[0, 3, 0, 0, 0]), "'truncateds' .* is 3 at row 6"),
        ([1, 2], "line 2 is not a JSON object"),
    ],
)
def test_bad_lines_are_named(tmp_path, line, words):
    with pytest.raises(InputError, match=words):
        read(write_lines(tmp_path / "a.json", [batch(), line]))


def test_a_cut_line_is_named(tmp_path):
    path = write_lines(tmp_path / "a.json", [batch(), batch()])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="line 2 is not JSON"):
        read(path)


def test_a_persons_log_is_not_claimed(tmp_path):
    path = write_lines(tmp_path / "log.jsonl", single_steps(batch(eps_id=None)))
    (tmp_path / "settings.json").write_text("{\n}")
    assert open_foreign(path) is None
    assert open_foreign(tmp_path) is None


def test_a_file_like_the_shards_that_is_not_read_is_a_warning(tmp_path):
    write_lines(tmp_path / "0.json", [batch()])
    (tmp_path / "1.json").write_text('{"eps_id": [1, ')
    (note,) = open_foreign(tmp_path).notes
    assert (note.kind, note.severity) == ("skipped_files", "warning")
    assert "'1.json'" in note.message


BOUNDS = {"action": {"low": 0, "high": 10}}


def write(folder, actions):
    """One episode with the observations of Pendulum."""
    count = len(actions)
    seen = np.random.default_rng(0).uniform(-1, 1, (count + 1, 3)).tolist()
    batch = {
        "type": "SampleBatch",
        "eps_id": [7] * count,
        "obs": seen[:-1],
        "new_obs": seen[1:],
        "actions": [one if isinstance(one, dict) else [one] for one in actions],
        "rewards": list(range(count)),
        "terminateds": [False] * count,
        "truncateds": [False] * (count - 1) + [True],
    }
    path = folder / "output.json"
    path.write_text(json.dumps(batch))
    return path


def loaded(path, schema=None):
    return rbtool.load_dataset(path, schema)[:]["action"].flatten().tolist()


def test_a_schemas_bounds_give_the_environments_units(tmp_path):
    path = write(tmp_path, [-1.0, 0.0, 0.5])
    assert loaded(path, BOUNDS) == [0, 5, 7.5]
    convert(path, tmp_path / "saved", schema=BOUNDS)
    assert loaded(tmp_path / "saved") == loaded(tmp_path / "saved", BOUNDS) == [0, 5, 7.5]
    steps = read_all(open_source(path, BOUNDS | {"reward": "action[0]"}))
    assert first_values(steps, "next", "reward") == [0, 5, 7.5]


def test_without_bounds_the_data_is_inspected_but_not_used(tmp_path):
    path = write(tmp_path, [-1.0, 0.0, 0.5])
    problems = {one["kind"]: one["severity"] for one in inspect_buffer(path)["problems"]}
    assert problems["unknown_action_units"] == "error"
    for use in (
        lambda: rbtool.load_dataset(path),
        lambda: convert(path, tmp_path / "saved"),
        lambda: rbtool.train(data=path, agent="bc", out=tmp_path / "run"),
    ):
        with pytest.raises(InputError, match="does not record their bounds"):
            use()
    assert not (tmp_path / "saved").exists()
    assert loaded(path, {"normalized_actions": False}) == [-1, 0, 0.5]


def test_values_beyond_one_need_the_user_to_say_what_they_are(tmp_path):
    path = write(tmp_path, [0.0, 0.5, 1.5])
    with pytest.raises(InputError, match=r"reach 1\.5.*normalized_actions: true"):
        loaded(path, BOUNDS)
    assert loaded(path, BOUNDS | {"normalized_actions": True}) == [5, 7.5, 10]
    assert loaded(path, BOUNDS | {"normalized_actions": False}) == [0, 0.5, 1.5]
    # With these bounds, both readings agree.
    assert loaded(path, {"action": {"low": -1, "high": 1}}) == [0, 0.5, 1]


def test_only_bounded_parts_of_an_action_are_scaled(tmp_path):
    data = open_source(write(tmp_path, [{"gear": 2, "push": [0.5], "turn": [3.0]}]))
    parts = {"push": spaces.Box(0, 4), "turn": spaces.Box(-np.inf, np.inf)}
    data.use_action_space(spaces.Dict(parts | {"gear": spaces.Discrete(3)}))
    steps = read_all(data)
    data.require_true_steps()
    assert [steps["action", name].item() for name in ("gear", "push", "turn")] == [2, 3, 3]


def test_other_data_refuses_the_key(tmp_path):
    convert(write(tmp_path, [0.0, 0.5]), tmp_path / "saved", schema=BOUNDS)
    with pytest.raises(InputError, match="`normalized_actions` is for RLlib"):
        loaded(tmp_path / "saved", {"normalized_actions": True})


@pytest.mark.slow
@pytest.mark.parametrize(
    "source_of_bounds",
    [
        {"env": "pendulum"},
        {"env": "pendulum", "schema": "missing: split"},
        {"schema": "action: {low: -2, high: 2}"},
    ],
)
def test_a_cloned_policy_acts_in_the_environments_units(tmp_path, source_of_bounds):
    options = dict(source_of_bounds)
    if "schema" in options:
        (tmp_path / "schema.yaml").write_text(options["schema"])
        options["schema"] = tmp_path / "schema.yaml"
    path = write(tmp_path, [0.75] * 200)
    run = rbtool.train(
        data=path,
        agent="bc",
        out=tmp_path / "run",
        train={"steps": 300, "eval_every": 0, "eval_episodes": 1},
        **options,
    )
    assert run.policy(np.zeros(3, np.float32)).item() == pytest.approx(1.5, abs=0.1)

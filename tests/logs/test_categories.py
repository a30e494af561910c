"""Columns of words, and of numbers that the schema calls categories."""

import numpy as np
import pandas as pd
import pytest

import rbtool
from rbtool import InputError
from rbtool.analysis.inspection import summarize
from rbtool.analysis.report import facts
from rbtool.logs.schema import load_schema
from rbtool.sources import open_source
from tests.logs.support import Read, csv

ROWS = "temp,mode,action / 70,off,0.5 / 71,Run,0.1 / 72,idle,0.2 / 73,run ,0.3"
SEEN = {"observation": ["temp", "mode"]}


def column(cells, name="obs"):
    return pd.DataFrame({name: cells, "action": np.linspace(0, 1, len(cells))})


def codes(read, place=1):
    return read.arrays["observation"][:, place].tolist()


@pytest.mark.usefixtures("any_chunk_size")
def test_words_become_codes_in_their_place(tmp_path):
    read = Read(
        csv(tmp_path, ROWS), SEEN | {"reward": '(mode == "run") + 2 * (next.mode == "run")'}
    )
    assert read.data.metadata.observation_labels == {"mode": ["idle", "off", "Run"]}
    assert read["observation"] == [[70, 1], [71, 2], [72, 0]]
    assert read["next.observation"] == [[71, 2], [72, 0], [73, 2]]
    assert read["reward"] == [2, 1, 2]
    assert "'idle', 'off', 'Run'" in read.notes["inferred_categories"].message
    Read(tmp_path / "log.csv", read.data.inferred_schema()).assert_equals(read)


def test_a_reward_on_a_word_that_never_occurs_gets_a_warning(tmp_path):
    read = Read(csv(tmp_path, ROWS), SEEN | {"reward": 'mode == "idel"'})
    assert "Did you mean 'idle'" in read.notes["unused_schema_key"].message


def test_the_schema_sets_the_order_and_refuses_other_words(tmp_path):
    path = csv(tmp_path, ROWS)
    read = Read(path, {"categories": {"mode": ["off", "idle", "run", "trip"]}})
    assert read.data.metadata.observation_names == ["temp", "mode"]
    assert codes(read) == [0, 2, 1, 2]
    with pytest.raises(InputError, match="row 4, column 'mode': 'idle' is not among"):
        Read(path, {"categories": {"mode": ["off", "run"]}})


def test_labels_may_name_the_numbers_in_a_column():
    schema = {"categories": {"obs": ["idle", "run"]}, "reward": 'obs == "run"'}
    assert Read(column([1, 0, 1]), schema)["reward"] == [1, 0, 1]


@pytest.mark.usefixtures("any_chunk_size")
def test_stored_successors_share_the_labels(tmp_path):
    read = Read(csv(tmp_path, "state,action,next_state / b,0,c / c,1,a"))
    assert (read["observation"], read["next.observation"]) == ([1, 2], [2, 0])


def test_numbers_stand_for_themselves_unless_float32_would_merge_them():
    read = Read(column([715, 3, 0.1, 3]), {"categories": "obs", "reward": "obs"})
    assert read.data.metadata.observation_labels == {"obs": ["0.1", "3", "715"]}
    assert read["observation"] == pytest.approx(read["reward"]) and read["reward"] == [
        715,
        3,
        0.1,
        3,
    ]
    read = Read(column([20240001, 20240000]), {"categories": "obs"})
    assert read["observation"] == [1, 0]


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize(
    "cells",
    [
        ["ERR", "ERR", "ERR", "20.5"],
        ["20.5", "ERR", "ERR", "ERR"],
        ["ERR", "21 °C", "22 °C"],
        ["on", "off"] * 10 + ["ERR"],
    ],
)
def test_numbers_with_stray_words_are_no_category(tmp_path, cells):
    column(cells).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(InputError, match=r"'ERR' is not a number.*`categories`"):
        Read(tmp_path / "log.csv")


@pytest.mark.parametrize("schema", [{}, {"categories": "obs"}])
def test_faults_among_numbers_stay_gaps(schema):
    read = Read(column(["2", "Bad", "3", "I/O Timeout", "2"]), schema | {"missing": "hold"})
    assert read["observation"] == [2, 2, 3, 3, 2]


def test_a_fault_among_words_is_a_gap():
    read = Read(column(["run", "I/O Timeout", "idle", None]), {"missing": "hold"})
    assert read["observation"] == [1, 1, 0, 0]


def test_ids_and_free_text_are_not_taken(tmp_path):
    assert Read(csv(tmp_path, ROWS)).data.metadata.observation_names == ["temp"]
    notes = column([f"note {n}" for n in range(30)])
    with pytest.raises(InputError, match="looks like an id or free text"):
        Read(notes)
    assert len(Read(notes, {"categories": "obs"}).data.metadata.observation_labels["obs"]) == 30
    with pytest.raises(InputError, match="'a' is not a number"):
        Read(column(["a", "a", "b"], "obs_id"))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"observation": "temp", "categories": "mode"}, "Add it to `observation`"),
        ({"categories": "mood"}, "Did you mean 'mode'"),
        ({"categories": {"mode": ["a", "A"]}}, "each label once"),
        (SEEN | {"reward": "mode"}, "compare a column of words with one"),
        (SEEN | {"limits": "mode < 2"}, "Compare it with a word"),
        ({"inputs": "mode"}, "unless it is in the `observation` too"),
    ],
)
def test_wrong_schemas_are_refused(tmp_path, schema, message):
    with pytest.raises(InputError, match=message):
        Read(csv(tmp_path, ROWS), schema)


def test_a_long_table_holds_its_latest_word():
    rows = [(minute, "temp", str(minute)) for minute in range(4)]
    rows += [(0, "action", "0.5"), (0, "mode", "run"), (2, "mode", "idle")]
    frame = pd.DataFrame(rows, columns=["ts", "tag", "value"])
    frame["ts"] = pd.Timestamp("2025-05-20") + pd.to_timedelta(frame.ts, "min")
    assert codes(Read(frame, SEEN | {"long": {"name": "tag", "value": "value"}})) == [1, 1, 0, 0]


def test_a_joined_source_gives_words(tmp_path):
    csv(tmp_path, "ts,temp,action / 0,70,0.5 / 60,71,0.1 / 120,72,0.2")
    csv(tmp_path, "ts,mode / 0,run / 100,idle / 200,run", "modes.csv")
    schema = SEEN | {"file": "log.csv", "join": {"modes": {"file": "modes.csv"}}}
    assert codes(Read(tmp_path, schema)) == [1, 1, 0]


def test_inspecting_counts_labels_and_finds_no_strays_among_them():
    limits = ["obs != 9000", 'obs != "17"']
    log = open_source(column([1, 2, 3] * 333 + [9000]), {"categories": "obs", "limits": limits})
    summary = summarize(log, thorough=False)
    assert facts(summary)["Categories"] == "obs: 1 (33.3%), 2 (33.3%), 3 (33.3%), 9000 (0.1%)"
    problems = [(one.kind, list(one.rows)) for one in summary.problems]
    assert ("logged_limit", [999]) in problems and ("unused_schema_key", []) in problems
    assert "stray_values" not in dict(problems)


@pytest.mark.parametrize("target", ["buffer", "steps.parquet", "minari"])
def test_merging_aligns_by_word(tmp_path, target):
    sources = [column(["run", "idle"]), column(["trip", "RUN"])]
    rbtool.convert(
        sources,
        tmp_path / target,
        schema={"reward": "0"},
        to="minari" if target == "minari" else None,
    )
    read = Read(tmp_path / target, {"reward": 'obs == "run"'})
    assert read.data.metadata.observation_labels == {"obs": ["idle", "run", "trip"]}
    kept = [0, 2] if len(read["observation"]) == 2 else slice(None)  # Minari drops last rows.
    assert read["observation"] == np.array([1, 0, 2, 1])[kept].tolist()
    assert read["reward"] == np.array([1, 0, 0, 1])[kept].tolist()


def test_a_category_is_not_merged_with_numbers(tmp_path):
    with pytest.raises(InputError, match="has 'obs' as a category"):
        rbtool.convert([column(["run", "idle"]), column(["off", "off"])], tmp_path / "merged")


@pytest.mark.parametrize("key", ["categories", "action"])
def test_columns_without_entries_are_listed_alike_for_categories_and_actions(key):
    for given, columns in (("mode", ["mode"]), (["mode", 7], ["mode", "7"])):
        assert list(getattr(load_schema({key: given}), key)) == columns
    for given, cause in ((["mode", "mode"], "each column once"), ([["mode"]], "list of columns")):
        with pytest.raises(InputError, match=cause):
            load_schema({key: given})

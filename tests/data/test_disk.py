"""Saved buffers: what a commit leaves, however it ends."""

import json
import os
import sys
import threading

import numpy as np
import pytest

from rbtool.data.disk import array_file, saved_buffer
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError

N, TEXT = ("n",), ("../text",)


def rows(start, stop):
    return {
        N: np.arange(start, stop),
        TEXT: np.array([f"é{n}" for n in range(start, stop)], object),
    }


def commit(folder, steps, append=False, **options):
    with FolderWriter(folder) as writer:
        onto = writer.last_commit() if append else None
        return writer.commit([steps], metadata=Metadata(), onto=onto, **options)


def contents(folder):
    saved = SavedBuffer(folder)
    numbers = saved.columns[N][:].tolist()
    assert saved.damage() == []
    assert saved.columns[TEXT][:].tolist() == [f"é{n}" for n in numbers]
    return numbers


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(array_file, "BLOCK_BYTES", 20)


def test_numpy_alone_opens_the_columns(tmp_path):
    commit(tmp_path, rows(0, 3))
    commit(tmp_path, rows(3, 12), append=True)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert np.load(tmp_path / manifest["columns"][0]["data"]["file"]).tolist() == list(range(12))
    assert np.load(tmp_path / "g1-c1.npy").tobytes().decode().startswith("é0é1")
    assert contents(tmp_path) == list(range(12))


def test_a_new_generation_replaces_only_our_files(tmp_path):
    commit(tmp_path, rows(0, 3))
    (tmp_path / "mine.npy").write_text("mine")
    early_reader = SavedBuffer(tmp_path)
    commit(tmp_path, rows(5, 7))
    assert sorted(path.name[:2] for path in tmp_path.glob("*.npy")) == ["g2", "g2", "g2", "mi"]
    assert contents(tmp_path) == [5, 6]
    assert early_reader.columns[N].tolist() == [0, 1, 2]


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("killed", [False, True])
def test_a_failure_at_each_stage_leaves_the_old_or_the_new(tmp_path, append, killed):
    stages = [
        (os, "fsync"),
        (os, "replace"),
        (os, "unlink"),
        (array_file.ArrayFileAppender, "append"),
    ]
    old, new = [0, 1, 2], [0, 1, 2, 3, 4] if append else [3, 4]
    seen = []
    for failing_call in range(100):
        folder, calls = tmp_path / str(failing_call), []
        commit(folder, rows(0, 3))

        def failing(real, calls=calls, failing_call=failing_call):
            def call(*arguments, **options):
                calls.append(real)
                if len(calls) - 1 == failing_call or (killed and len(calls) > failing_call):
                    raise OSError(28, "No space left on device")
                return real(*arguments, **options)

            return call

        with FolderWriter(folder) as writer, pytest.MonkeyPatch.context() as patch:
            for owner, name in stages:
                patch.setattr(owner, name, failing(getattr(owner, name)))
            if killed:  # A killed process tidies nothing.
                patch.setattr(FolderWriter, "_tidy", lambda *_, **__: None)
            onto = writer.last_commit() if append else None
            try:
                writer.commit(
                    [rows(3, 5)], metadata=Metadata(), onto=onto, arrays={"a": np.ones(2)}
                )
            except OSError:
                assert contents(folder) in (old, new)
            else:
                assert contents(folder) == new
        seen.append(contents(folder))
        commit(folder, rows(9, 10), append=True)
        assert contents(folder) == [*seen[-1], 9]
        assert len(list(folder.glob("*.npy"))) == 3
        if len(calls) <= failing_call:
            break
    assert (seen[0], seen[-1]) == (old, new)


def test_a_failed_first_save_leaves_nothing(tmp_path):
    with pytest.raises(InputError, match="allow_pickle"):
        commit(tmp_path / "a" / "b", {N: np.array([{1}], object)})
    assert list(tmp_path.iterdir()) == []


def test_missing_short_and_changed_files_are_named(tmp_path):
    commit(tmp_path, rows(0, 10))
    file = tmp_path / "g1-c0.npy"
    good = file.read_bytes()
    for position in (20, len(good) - 1):
        file.write_bytes(good[:position] + b"?" + good[position + 1 :])
        assert str(file) in SavedBuffer(tmp_path).damage()[0]
    file.write_bytes(good[:-1])
    for action in (lambda: SavedBuffer(tmp_path), lambda: commit(tmp_path, rows(0, 1), True)):
        with pytest.raises(InputError, match=r"g1-c0\.npy is damaged"):
            action()
    file.unlink()
    with pytest.raises(InputError, match=r"g1-c0\.npy is missing"):
        SavedBuffer(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
        ('"rows": 10', '"rows": 9', "fails its checksum"),
        ("{", "[", "damaged"),
    ],
)
def test_a_changed_manifest_is_refused(tmp_path, old, new, message):
    commit(tmp_path, rows(0, 10))
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        SavedBuffer(tmp_path)


def test_someone_elses_manifest_is_not_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(InputError, match="not rbtool's"):
        commit(tmp_path, rows(0, 1))
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_a_second_writer_is_refused(tmp_path):
    with FolderWriter(tmp_path), pytest.raises(InputError, match="Another writer"):
        commit(tmp_path, rows(0, 1))


def test_appending_other_fields_is_refused(tmp_path):
    commit(tmp_path, rows(0, 2))
    with pytest.raises(InputError, match="'n' is float64"):
        commit(tmp_path, rows(2, 3) | {N: np.ones(1)}, append=True)
    assert contents(tmp_path) == [0, 1]


def test_a_reader_follows_a_commit_that_lands_while_it_opens(tmp_path, monkeypatch):
    stale = commit(tmp_path, rows(0, 2))
    answers = [stale, commit(tmp_path, rows(7, 9))]
    monkeypatch.setattr(saved_buffer, "read_manifest", lambda _: answers.pop(0))
    assert contents(tmp_path) == [7, 8]


def test_readers_beside_a_busy_writer_see_whole_commits(tmp_path):
    commit(tmp_path, rows(0, 4))
    writer = threading.Thread(target=lambda: [commit(tmp_path, rows(n, n + 4)) for n in range(30)])
    writer.start()
    while writer.is_alive():
        numbers = contents(tmp_path)
        assert numbers == list(range(numbers[0], numbers[0] + 4))
    assert contents(tmp_path) == [29, 30, 31, 32]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("append", [False, True])
def test_a_real_kill_at_each_call_leaves_the_old_or_the_new(tmp_path, append):
    def save_until(folder, calls_left):
        def count(frame, event, function):
            nonlocal calls_left
            if event == "c_call" and function.__name__ in ("write", "fsync", "replace", "unlink"):
                calls_left -= 1
                if calls_left < 0:
                    os._exit(1)

        sys.setprofile(count)
        commit(folder, blank(3, 5), append)
        os._exit(0)

    def blank(start, stop):
        return rows(start, stop) | {("blank",): np.full(stop - start, "", object)}

    for calls in range(200):
        folder = tmp_path / str(calls)
        commit(folder, blank(0, 3))
        if not (child := os.fork()):
            save_until(folder, calls)
        finished = os.waitpid(child, 0)[1] == 0
        assert contents(folder) in ([0, 1, 2], [0, 1, 2, 3, 4] if append else [3, 4])
        if finished:
            break
    assert finished
    assert calls > 10

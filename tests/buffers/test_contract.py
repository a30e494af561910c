"""What holds for every combination of storage, writer and sampler."""

import copy
import itertools
import pickle
import threading
import warnings

import pytest
import torch

from rbtool import InputError, ReplayBuffer
from tests.buffers.combinations import CAPACITY, COMBINATIONS, SAMPLERS, STORAGES, build, use
from tests.helpers import assert_same, episodes_of, run_python

every_combination = pytest.mark.parametrize("names", COMBINATIONS, ids="-".join)
every_storage = pytest.mark.parametrize("storage", STORAGES)


@every_combination
def test_samples_are_copies_of_filled_rows(names):
    buffer, rows = build(*names), episodes_of(3, 5, 4)
    with pytest.raises(InputError, match="empty"):
        buffer.sample()
    assert buffer.extend(rows).tolist() == list(range(12))
    rows["observation"].fill_(-1)
    for _ in range(5):
        sample = buffer.sample()
        assert torch.equal(sample["n"], sample["index"])
        assert torch.equal(sample["observation"][..., 0].long(), sample["index"])
        sample["observation"].fill_(-1)
    assert_same(buffer[:], episodes_of(3, 5, 4))


@every_storage
def test_indexing_sees_only_filled_rows(storage):
    buffer = build(storage, "round_robin", "random")
    buffer.extend(episodes_of(3, 5))
    assert [buffer[7]["n"], buffer[-1]["n"], buffer[torch.tensor(2)]["n"]] == [7, 7, 2]
    assert buffer[5:100]["n"].tolist() == [5, 6, 7]
    assert buffer[[1, -2]]["n"].tolist() == [1, 6]
    assert (
        buffer["n"].tolist() == buffer["next", "observation"][:, 0].long().tolist() == [*range(8)]
    )
    assert buffer["next"].batch_size == (8,)
    for index in (8, -9, [0, 8]):
        with pytest.raises(IndexError, match="8 rows"):
            buffer[index]
    with pytest.raises(KeyError, match="Did you mean 'observation'"):
        buffer["observations"]


@every_combination
def test_assigning_leaves_length_and_cursor(names):
    buffer = build(*names)
    buffer.extend(episodes_of(3, 5))
    buffer[1] = episodes_of(1, start=50)[0]
    buffer[[3, 4]] = episodes_of(2, start=60)
    with pytest.raises(IndexError):
        buffer[8] = buffer[0]
    assert buffer.add(episodes_of(1, start=8)[0]) == 8
    assert buffer["n"].tolist() == [0, 50, 2, 60, 61, 5, 6, 7, 8]


@every_combination
def test_empty_resets_every_part(names):
    buffer, fresh = build(*names), build(*names)
    use(buffer, 100), use(buffer, 200)
    buffer.empty()
    assert len(buffer) == 0
    buffer.set_seed(0)
    for start in (0, 13):
        assert_same(*(use(one, start).exclude("write_id") for one in (buffer, fresh)))


def by_state_dict(buffer, names, folder):
    torch.save(buffer.state_dict(), folder / "state.pt")
    twin = build(*names)
    use(twin, 500)
    twin.load_state_dict(torch.load(folder / "state.pt", weights_only=True))
    return twin


def by_loads(buffer, names, folder):
    buffer.dumps(folder)
    twin = build(*names)
    twin.loads(folder)
    return twin


@every_combination
def test_every_kind_of_copy_carries_on_alike(names, tmp_path):
    buffer = build(*names)
    use(buffer, 0), use(buffer, 13)
    twins = [pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)]
    twins += [make(buffer, names, tmp_path) for make in (by_state_dict, by_loads)]
    twins.append(ReplayBuffer.load(tmp_path))
    expected = [buffer.sample(), use(buffer, 26), buffer.sample(), buffer[:]]
    for twin in twins:
        for pair in zip(
            [twin.sample(), use(twin, 26), twin.sample(), twin[:]], expected, strict=True
        ):
            assert_same(*pair)


@pytest.mark.campaign
def test_saves_carry_on_in_a_new_process(tmp_path):
    buffers = [build(*names) for names in COMBINATIONS]
    for number, buffer in enumerate(buffers):
        use(buffer, 0), use(buffer, 13)
        buffer.dumps(tmp_path / str(number))
    run_python(
        "import pathlib, sys, rbtool\n"
        "from tests.buffers.combinations import use\n"
        "for folder in pathlib.Path(sys.argv[1]).iterdir():\n"
        "    buffer = rbtool.ReplayBuffer.load(folder)\n"
        "    use(buffer, 26)\n"
        "    buffer.dumps(folder)",
        tmp_path,
    )
    for number, twin in enumerate(buffers):
        use(twin, 26)
        loaded = ReplayBuffer.load(tmp_path / str(number))
        assert_same(loaded[:], twin[:])
        for _ in range(4):
            assert_same(loaded.sample(), twin.sample())


@pytest.mark.parametrize(("storage", "sampler"), list(zip(itertools.cycle(STORAGES), SAMPLERS)))
def test_saved_rows_load_into_any_other_parts(storage, sampler, tmp_path):
    source = build("tensor", "round_robin", "prioritized")
    use(source, 0), use(source, 13)
    source.dumps(tmp_path)
    target = build(storage, "round_robin", sampler)
    with warnings.catch_warnings(record=True, action="always") as caught:
        target.loads(tmp_path)
    assert any("priorities were not loaded" in str(one.message) for one in caught) == (
        not target.is_prioritized
    )
    assert_same(target[:], source[:])
    assert target.sample()["n"].min() >= 26 - CAPACITY


@pytest.mark.parametrize(
    "names",
    [names for names in COMBINATIONS if names[0] in ("tensor", "memmap")] + [COMBINATIONS[0]],
    ids="-".join,
)
def test_threads_write_and_sample_at_once(names):
    buffer = build(*names)
    use(buffer, 0)
    sampled = threading.Semaphore(0)

    def write():
        for n in range(1, 8):
            sampled.acquire(timeout=5)  # So that samples fall between all the writes.
            use(buffer, 13 * n)

    writer = threading.Thread(target=write)
    writer.start()
    while writer.is_alive():
        sample = buffer.sample()
        sampled.release()
        assert torch.equal(sample["observation"][..., 0], sample["n"].float())
        assert torch.equal(sample["next", "observation"], sample["observation"] + 0.5)
    assert buffer["n"].max() == 13 * 8 - 1


@pytest.mark.parametrize("sampler", [name for name in SAMPLERS if "slice" in name])
def test_max_value_is_refused_with_slices(sampler):
    with pytest.raises(InputError, match="picks single rows"):
        build("tensor", "max_value", sampler)

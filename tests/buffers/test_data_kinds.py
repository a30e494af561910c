import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, tensorclass

from rbtool import (
    InputError,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    TensorStorage,
)
from tests.helpers import numbered

storages = pytest.mark.parametrize("storage", [ListStorage, LazyTensorStorage, LazyMemmapStorage])
Pair = namedtuple("Pair", "left right")


@tensorclass
class Step:
    x: torch.Tensor
    name: str


def plain(data):
    """Kinds, dtypes and values, in a form that compares with ==."""
    if isinstance(data, torch.Tensor | np.ndarray):
        return type(data), str(data.dtype), data.tolist()
    if isinstance(data, Step):
        return Step, plain(data.x), data.name
    if isinstance(data, TensorDict):
        return TensorDict, data.batch_size, {key: plain(data[key]) for key in sorted(data.keys())}
    if isinstance(data, dict):
        return {name: plain(member) for name, member in data.items()}
    return (type(data), [*map(plain, data)]) if isinstance(data, list | tuple) else data


BATCHES = {
    "tensor": torch.arange(6.0).reshape(3, 2),
    "bfloat16": torch.tensor([1.5, -2, 1e30], dtype=torch.bfloat16),
    "array": np.arange(3, dtype=np.uint8),
    "pytree": {
        1: (torch.arange(3), [np.ones((3, 2)), torch.zeros(3, dtype=bool)]),
        "a.b": ["x", "y", "é"],
    },
    "named tuple": Pair(torch.arange(3), np.arange(3.0)),
    "strings": TensorDict(n=torch.arange(3), s=NonTensorStack("a", "", "é"), batch_size=[3]),
    "plain objects": TensorDict(o=NonTensorStack({"k": (1, 2)}, {"k": None}, {}), batch_size=[3]),
    "trajectories": TensorDict(
        x=torch.rand(3, 5, 2), inner={"y": torch.rand(3, 5)}, batch_size=[3, 5]
    ),
    "tensorclass": Step(torch.arange(3), NonTensorStack("a", "b", "c"), batch_size=[3]),
}


@storages
@pytest.mark.parametrize("kind", BATCHES)
def test_data_comes_back_as_it_went_in(storage, kind, tmp_path):
    buffer = ReplayBuffer(storage=storage(5))
    buffer.extend(BATCHES[kind])
    buffer.dumps(tmp_path)
    one_by_one, from_list = ReplayBuffer(storage=storage(5)), ReplayBuffer(storage=storage(5))
    for row in range(3):
        one_by_one.add(buffer[row])
    from_list.extend([buffer[row] for row in range(3)])
    for one in (buffer, ReplayBuffer.load(tmp_path, types=[Step, Pair]), one_by_one, from_list):
        assert plain(one[:]) == plain(BATCHES[kind])
        assert type(one.sample(2)) is type(BATCHES[kind])


@storages
def test_a_sample_of_trajectories_carries_an_index_for_each_step(storage):
    buffer = ReplayBuffer(storage=storage(5))
    buffer.extend(BATCHES["trajectories"])
    sample = buffer.sample(4)
    assert sample.shape == sample["index"].shape == (4, 5)
    assert torch.equal(sample["x"], BATCHES["trajectories"]["x"][sample["index"][:, 0]])


def test_a_class_that_is_not_passed_in_is_reported(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(5))
    buffer.extend(BATCHES["tensorclass"])
    buffer.dumps(tmp_path)
    with pytest.warns(UserWarning, match=r"types=\[Step\]"):
        assert ReplayBuffer.load(tmp_path)[1]["name"] == "b"


def test_python_numbers_take_the_fields_dtype_where_nothing_is_lost():
    buffer = ReplayBuffer(storage=LazyTensorStorage(5))
    buffer.add({"x": np.zeros(2), "reward": np.float32(1), "count": 1})
    buffer.add({"x": np.zeros(2), "reward": 2, "count": 2.0})
    with pytest.raises(InputError, match="'count' has dtype float64"):
        buffer.add({"x": np.zeros(2), "reward": 2, "count": 2.5})
    assert plain(buffer["reward"]) == (np.ndarray, "float32", [1, 2])
    assert plain(buffer["count"]) == (np.ndarray, "int64", [1, 2])


@storages
def test_a_collectors_batch_is_flattened_without_its_padding(storage):
    batch = numbered(0, 6).reshape(2, 3).refine_names(None, "time")
    batch["collector", "mask"] = batch["n"] != 2
    buffer = ReplayBuffer(storage=storage(9))
    buffer.extend(batch)
    assert buffer["n"].tolist() == [0, 1, 3, 4, 5]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([torch.ones(2), torch.ones(2), torch.ones(3)], "Element 2 .* ListStorage"),
        ([], "empty"),
        (torch.ones(0, 2), "empty"),
        (torch.tensor(1.0), "add"),
        (TensorDict(x=torch.ones(2)), "batch_size"),
        ({"a": torch.ones(3), "b": torch.ones(2)}, "'b' has 2 rows, and 'a' has 3"),
    ],
)
def test_what_is_no_batch_is_refused(batch, message):
    buffer = ReplayBuffer(storage=LazyTensorStorage(5))
    with pytest.raises(InputError, match=message):
        buffer.extend(batch)
    assert buffer.extend(np.arange(2)).tolist() == [0, 1]


def test_the_default_storage_holds_anything_and_stacks_what_it_can():
    buffer, lock, mutable = ReplayBuffer(), threading.Lock(), {"k": [1]}
    buffer.extend([torch.ones(2), torch.zeros(2), torch.ones(3), "text", None, lock, mutable, 1, 2])
    mutable["k"].append(2)
    buffer[6]["k"].append(3)
    assert buffer[:2].tolist() == [[1, 1], [0, 0]]
    assert buffer[7:].tolist() == [1, 2]
    assert [len(item) for item in buffer[1:4]] == [2, 3, 4]
    assert buffer[3:7] == ["text", None, lock, {"k": [1]}]
    assert ReplayBuffer(storage=buffer.storage, collate_fn=len).sample(5) == 5


def test_a_list_keeps_only_a_views_own_elements():
    buffer = ReplayBuffer()
    buffer.add(torch.zeros(1000, 4)[0])
    assert buffer.storage.columns.arrays[()][0].untyped_storage().nbytes() == 16


@pytest.mark.parametrize(
    "later",
    [
        TensorDict(x=torch.ones(3), n=torch.tensor(1)),
        TensorDict(y=torch.ones(4, 2), batch_size=[4]),
        {"a": (1, 2.5, np.arange(2)), 3: "b", "empty": []},
    ],
)
def test_items_that_differ_are_saved_without_pickle(later, tmp_path):
    items = [TensorDict(x=torch.zeros(2), n=torch.tensor(0)), later]
    buffer = ReplayBuffer()
    for item in items:
        buffer.add(item)
        buffer.dumps(tmp_path)
    from_state = ReplayBuffer()
    from_state.load_state_dict(buffer.state_dict())
    for loaded in (ReplayBuffer.load(tmp_path), from_state):
        assert [plain(loaded[row]) for row in range(2)] == [*map(plain, items)]
    contiguous = ReplayBuffer(storage=LazyTensorStorage(5))
    with pytest.raises(InputError, match="Element 1"):
        contiguous.loads(tmp_path)


def test_other_objects_need_allow_pickle_both_ways(tmp_path):
    buffer = ReplayBuffer()
    buffer.extend([{1, 2}, {3}])
    with pytest.raises(InputError, match="allow_pickle"):
        buffer.dumps(tmp_path)
    buffer.dumps(tmp_path, allow_pickle=True)
    with pytest.raises(InputError, match="allow_pickle"):
        ReplayBuffer.load(tmp_path)
    assert ReplayBuffer.load(tmp_path, allow_pickle=True)[:] == [{1, 2}, {3}]


def test_tensor_storage_wraps_its_data_and_starts_full(tmp_path):
    data = numbered(0, 4).set("same", torch.zeros(1).expand(4))
    buffer = ReplayBuffer(storage=TensorStorage(data))
    assert len(buffer) == 4
    buffer.add(numbered(9, 10).set("same", torch.ones(1))[0])
    assert (data["n"].tolist(), buffer["same"].tolist()) == ([9, 1, 2, 3], [1, 0, 0, 0])
    buffer.dumps(tmp_path)
    data["n"][1] = 77
    buffer.dumps(tmp_path)
    assert ReplayBuffer.load(tmp_path)["n"].tolist() == [9, 77, 2, 3]


def test_tensor_storage_checks_its_arguments_and_fills_an_empty_tensordict():
    with pytest.raises(InputError, match="needs data"):
        TensorStorage(None)
    with pytest.raises(InputError, match="max_size is 4, and the data has 3"):
        TensorStorage(torch.ones(3), 4)
    data = TensorDict({}, [3])
    storage = TensorStorage(data)
    storage.set(range(2), numbered(5, 7))
    assert (len(storage), data["n"].tolist()) == (2, [5, 6, 0])


@storages
def test_a_storage_works_alone(storage, tmp_path):
    alone = storage(4)
    alone.set(0, torch.ones(2))
    alone.set(torch.tensor([1, 2]), torch.zeros(2, 2))
    alone[0] = torch.full((2,), 5.0)
    with pytest.raises(IndexError):
        alone.set(4, torch.ones(2))
    alone.dumps(tmp_path)
    loaded = storage(4)
    loaded.loads(tmp_path)
    assert (len(loaded), loaded.get(0).tolist(), loaded[2].tolist()) == (3, [5, 5], [0, 0])


def test_a_list_moves_every_tensor_in_an_item_to_its_device():
    one = torch.ones(1)
    storage = ListStorage(device="meta")
    storage.set(0, {"pair": Pair(one, [one, "text"]), "inner": TensorDict(x=one)})
    item = storage.get(0)
    assert item["pair"].left.is_meta and item["pair"].right[0].is_meta
    assert item["inner"]["x"].is_meta and item["pair"].right[1] == "text"


def test_auto_is_the_device_of_the_first_write():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4, device="auto"))
    buffer.extend(torch.ones(2, device="meta"))
    assert buffer.sample(3).is_meta


def test_a_sample_is_built_as_tensordict_would_build_it():
    """Samples skip the constructor, so a tensordict release that adds to it must fail here."""
    buffer = ReplayBuffer(storage=LazyTensorStorage(2))
    buffer.extend(TensorDict({"x": torch.zeros(2)}, [2]))
    own = TensorDict._new_unsafe({}, torch.Size([2]), torch.device("cpu"), nested=False)
    assert {name: type(value) for name, value in vars(buffer.sample(2)).items()} == {
        name: type(value) for name, value in vars(own).items()
    }

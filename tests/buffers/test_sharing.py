import gc
import multiprocessing
import os
import pickle
import signal

import pytest
import torch
from tensordict import NonTensorStack

import rbtool
from rbtool import InputError, LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from rbtool.buffers.storages.columns import Columns
from tests.buffers import workers
from tests.helpers import numbered

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def written(storage, rows=1, **options):
    buffer = ReplayBuffer(storage=storage, seed=0, **options)
    buffer.extend(numbered(0, rows))
    return buffer


def in_children(method, function, buffer, count=1):
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    children = [
        context.Process(target=workers.report, args=(results, function, buffer, number))
        for number in range(count)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [results.get() if child.exitcode == 0 else child.exitcode for child in children]


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_processes_share_one_length_and_cursor(storage):
    buffer = written(storage(2000)).share_memory()
    assert in_children("fork", workers.write_and_sample, buffer, 2) == [True, True]
    assert sorted(buffer["n"].tolist()) == [0, *range(1000, 1300), *range(2000, 2300)]


@pytest.mark.slow
def test_a_spawned_process_writes_only_to_a_buffer_that_is_shared():
    shared, private = written(LazyTensorStorage(2000)).share_memory(), written(LazyTensorStorage(9))
    (error,) = in_children("spawn", workers.write_to_each, [shared, private])
    assert sorted(shared["n"].tolist()) == [0, *range(1000, 1300)]
    assert "share_memory()" in str(error)


def test_each_process_has_its_own_random_stream():
    buffer = written(LazyTensorStorage(1000), 1000).share_memory()
    handle = pickle.loads(pickle.dumps(buffer))
    draws = [
        *in_children("fork", workers.draw, buffer, 2),
        *(workers.draw(one, 0) for one in (buffer, handle)),
    ]
    assert len({tuple(numbers) for numbers in draws}) == 4
    handle.empty()
    assert len(buffer) == 0


def test_writing_to_a_buffer_that_was_never_shared_is_an_error():
    (error,) = in_children("fork", workers.write_and_sample, written(LazyTensorStorage(9)))
    assert "share_memory()" in str(error)


def die_while_writing(buffer, _):
    def write_one_column(columns, slots, rows):
        columns.arrays["n",][slots] = rows["n",]
        os.kill(os.getpid(), signal.SIGKILL)

    Columns.write = write_one_column
    buffer.extend(numbered(100, 104))


@pytest.mark.parametrize(
    ("rows", "left"), [(3, [0, 1, 2]), (8, [2, 3, 4, 5, 6, 7]), (18, [*range(12, 18)])]
)
def test_a_kill_blocks_nobody_and_tears_no_row(rows, left, tmp_path):
    buffer = written(LazyTensorStorage(10), rows).share_memory()
    assert in_children("fork", die_while_writing, buffer) == [-signal.SIGKILL]
    buffer.dumps(tmp_path)
    for one in (buffer, ReplayBuffer.load(tmp_path)):
        assert sorted(one["n"].tolist()) == sorted(one[:]["n"].tolist()) == left
        assert set(one.sample(200)["n"].tolist()) == set(left)
    for number in range(rows, rows + 10):
        buffer.add(numbered(number, number + 1)[0])
        assert torch.equal(buffer["n"].float(), buffer["next", "x"][:, 0])
    assert sorted(buffer["n"].tolist()) == list(range(rows, rows + 10))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: written(rbtool.ListStorage(5)), "ListStorage"),
        (
            lambda: written(LazyTensorStorage(5), sampler=rbtool.PrioritizedSampler()),
            "PrioritizedSampler",
        ),
        (
            lambda: written(LazyTensorStorage(5), sampler=rbtool.SliceSampler(slice_len=1)),
            "SliceSampler",
        ),
        (
            lambda: written(LazyTensorStorage(5), writer=rbtool.MaxValueWriter("n")),
            "MaxValueWriter",
        ),
        (lambda: written(LazyTensorStorage(5), frame_stack=2), "frame_stack"),
        (lambda: written(LazyTensorStorage()), "max_size"),
        (lambda: ReplayBuffer(storage=LazyTensorStorage(5)), "never been written"),
        (
            lambda: ReplayBuffer(
                storage=rbtool.TensorStorage(numbered(0, 1).set("s", NonTensorStack("a")))
            ),
            "'s'",
        ),
    ],
)
def test_what_cannot_be_shared_says_so_at_once(make, message):
    with pytest.raises(InputError, match=message):
        make().share_memory()


def test_the_shared_file_goes_with_the_buffer(tmp_path):
    buffer = written(LazyMemmapStorage(5, scratch_dir=tmp_path)).share_memory()
    assert in_children("fork", workers.draw, buffer) == [[0] * 20]
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(InputError, match="assigned"):
        buffer[0] = buffer[0]
    del buffer
    gc.collect()
    assert list(tmp_path.iterdir()) == []

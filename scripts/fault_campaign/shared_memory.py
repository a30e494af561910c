"""A /dev/shm of a container's size, and a full one."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from rbtool import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.errors import InputError
from scripts.fault_campaign import mounts
from scripts.fault_campaign.children import Child
from scripts.fault_campaign.clock import ENV_ID, check_rows, stream_steps
from scripts.fault_campaign.results import Trial
from scripts.fault_campaign.scenarios.base import OUT, read_rows, succeed

_SHM = Path("/dev/shm")
_SHM_BYTES = 64 << 20
_ROWS_THAT_FIT, _TOO_MANY_ROWS = 4_000, 10_000  # Of 8 kB each.


def run() -> Iterator[Trial]:
    cases: list[Callable[[], None]] = [
        _too_large_a_buffer_is_refused,
        _a_shared_buffer_keeps_its_room,
        _workers_need_none,
    ]
    for case in cases:
        with mounts.small_disk(_SHM_BYTES, _SHM), TemporaryDirectory() as folder:
            ending = Child(Path(folder), lambda _, case=case: case()).wait()
        problem = f"it ended with {ending.code}:\n{ending.output}" if ending.code else None
        yield Trial("Full /dev/shm", case.__name__.strip("_").replace("_", " "), False, problem)


def _too_large_a_buffer_is_refused() -> None:
    buffer = _written(LazyTensorStorage(_TOO_MANY_ROWS))
    try:
        buffer.share_memory()
    except InputError as error:
        assert all(part in str(error) for part in (str(_SHM), "are free", "scratch_dir")), error
    else:
        raise AssertionError("it was not refused")
    assert not list(_SHM.iterdir())
    _require_writable(buffer, _TOO_MANY_ROWS)
    mounts.fill(_SHM)
    elsewhere = _written(LazyMemmapStorage(_TOO_MANY_ROWS, scratch_dir=".", store_once=False))
    _require_writable(elsewhere.share_memory(), _TOO_MANY_ROWS)


def _a_shared_buffer_keeps_its_room() -> None:
    """Without reserved room, the first write to an untouched page would end in SIGBUS."""
    buffer = _written(LazyTensorStorage(_ROWS_THAT_FIT)).share_memory()
    mounts.fill(_SHM)
    _require_writable(buffer, _ROWS_THAT_FIT)


def _workers_need_none() -> None:
    """Each batch is larger than all of /dev/shm."""
    mounts.fill(_SHM)
    succeed(
        f"collect env.id={ENV_ID} +env.kwargs.pixels=true collector=async collector.num_workers=1 "
        f"collector.frames_per_batch={_TOO_MANY_ROWS} collector.total_frames={_TOO_MANY_ROWS} "
        f"storage=memmap out={OUT}"
    )
    assert list(check_rows(read_rows(OUT)).values()) == [range(_TOO_MANY_ROWS)]


def _written(storage: LazyTensorStorage | LazyMemmapStorage) -> ReplayBuffer:
    buffer = ReplayBuffer(storage=storage, seed=0)
    buffer.extend(steps_to_tensordict(stream_steps(0, 0, 1, pixels=True)))
    return buffer


def _require_writable(buffer: ReplayBuffer, rows: int) -> None:
    buffer.extend(steps_to_tensordict(stream_steps(0, 1, rows, pixels=True)))
    buffer.dumps(OUT)
    assert check_rows(read_rows(OUT)) == {0: range(rows)}

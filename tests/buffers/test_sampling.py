import pytest
import torch

from rbtool import InputError, LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from rbtool.transforms import RenameTransform, RewardScaling, VecNorm
from tests.helpers import assert_drawn_as, episodes_of, numbered


def filled(rows=10, **options):
    buffer = ReplayBuffer(storage=LazyTensorStorage(50), **{"seed": 0} | options)
    buffer.extend(numbered(0, rows))
    return buffer


def one_pass(buffer):
    return [batch["n"].tolist() for batch in buffer]


def test_random_draws_are_uniform():
    assert_drawn_as(filled(37).sample(50_000)["n"], [1] * 37)


def test_each_place_in_a_pass_is_uniform():
    buffer = filled(5, sampler=SamplerWithoutReplacement())
    assert_drawn_as([int(buffer.sample(5)["n"][3]) for _ in range(600)], [1] * 5)


def test_the_seed_is_the_buffers_own_or_comes_from_torch():
    def draws(torch_seed, seed):
        torch.manual_seed(torch_seed)
        buffer = filled(seed=seed)
        torch.rand(torch_seed)
        return buffer.sample(20)["n"].tolist()

    assert draws(1, 5) == draws(2, 5) != draws(1, 6)
    assert draws(1, None) == draws(1, None) != draws(2, None)


@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_iterating_ends_after_a_pass_and_starts_again(drop_last, sizes, prefetch):
    buffer = filled(sampler=SamplerWithoutReplacement(drop_last), batch_size=4, prefetch=prefetch)
    first, second = one_pass(buffer), one_pass(buffer)
    for batches in (first, second):
        assert [len(batch) for batch in batches] == sizes
        assert len({n for batch in batches for n in batch}) == sum(sizes)
    assert first != second
    buffer[:] = numbered(100, 110)
    assert min(min(batch) for batch in one_pass(buffer)) >= 100


def test_an_unshuffled_pass_goes_oldest_first():
    buffer = filled(53, sampler=SamplerWithoutReplacement(shuffle=False), batch_size=50)
    assert one_pass(buffer) == [list(range(3, 53))]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: filled().sample(), "No batch size"),
        (lambda: next(iter(filled())), "No batch size"),
        (lambda: filled().sample(0), "batch_size must be"),
        (lambda: filled(prefetch=2), "batch_size"),
        (lambda: filled(sampler=SamplerWithoutReplacement(True)), "drop_last"),
        (
            lambda: filled(sampler=SamplerWithoutReplacement(True), batch_size=11).sample(),
            "11 rows",
        ),
        (lambda: filled(sampler="random"), "sampler must be an object"),
        (lambda: filled(gamma=0.5), "n_step"),
        (lambda: filled().insert_transform(2, abs), "index must be"),
    ],
)
def test_clear_errors(action, message):
    with pytest.raises(InputError, match=message):
        action()


def test_prefetching_gives_the_same_samples_and_none_from_before_empty():
    ahead, plain = filled(batch_size=3, prefetch=2), filled(batch_size=3)
    for _ in range(6):
        assert torch.equal(ahead.sample()["n"], plain.sample()["n"])
    ReplayBuffer(storage=ahead.storage).empty()
    with pytest.raises(InputError, match="empty"):
        ahead.sample()
    ahead.extend(numbered(70, 71))
    assert ahead.sample()["n"].tolist() == [70] * 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_pin_memory_needs_a_gpu():
    with pytest.raises(InputError, match="CUDA"):
        filled(pin_memory=True)


@pytest.mark.gpu
def test_samples_are_pinned():
    assert filled(pin_memory=True).sample(2)["n"].is_pinned()


def test_a_sampler_needs_no_base_class():
    class Newest:
        def sample(self, storage, batch_size):
            return torch.full((batch_size,), len(storage) - 1), {"age": torch.zeros(batch_size)}

    batch, info = filled(sampler=Newest()).sample(2, return_info=True)
    assert (batch["n"].tolist(), batch["age"].tolist(), info["index"].tolist()) == (
        [9, 9],
        [0, 0],
        [9, 9],
    )


def test_a_sample_can_be_written_back():
    buffer = filled()
    sample = buffer.sample(3)
    buffer[sample["index"]] = sample.set("n", sample["n"] + 100)
    assert torch.equal(buffer[sample["index"]]["n"], sample["index"] + 100)


def test_transforms_run_in_order_on_samples_and_on_writes():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), transform=RewardScaling(1, 1))
    buffer.insert_transform(0, RewardScaling(0, 10))
    buffer.append_transform(RenameTransform(["n"], ["number"]), invert=True)
    rows = episodes_of(3)
    buffer.extend(rows)
    assert "n" in rows
    assert buffer.storage[:]["next", "reward"].flatten().tolist() == [1, 1, 1]
    assert buffer["next", "reward"].flatten().tolist() == [11, 11, 11]
    sample = buffer.sample(2)
    assert torch.equal(sample["number"], sample["index"])


def test_a_transforms_state_is_saved_and_its_absence_reported(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), transform=VecNorm(["observation"]), seed=0)
    buffer.extend(episodes_of(9))
    buffer.sample(8)
    buffer.dumps(tmp_path)
    loaded = ReplayBuffer.load(tmp_path, transform=VecNorm(["observation"]))
    assert torch.equal(loaded.sample(4)["observation"], buffer.sample(4)["observation"])
    with pytest.warns(UserWarning, match="transform="):
        ReplayBuffer.load(tmp_path)

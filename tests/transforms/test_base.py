"""What holds for every transform, and how keys are found."""

import pickle
import typing

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

from rbtool import transforms as T
from rbtool.errors import InputError
from tests.transforms.steps import column, following_root, reset, step

EXAMPLES = [
    T.BinarizeReward(),
    T.CatFrames(2, -3),
    T.CatTensors(["observation"], del_keys=False),
    T.CenterCrop(2),
    T.Compose(T.StepCounter(), T.VecNorm()),
    T.DiscreteActionProjection(2, 4),
    T.DoubleToFloat(),
    T.FiniteTensorDictCheck(),
    T.FlattenObservation(-3, -1),
    T.GrayScale(),
    T.ObservationNorm(1, 2),
    T.RenameTransform("observation", "pixels"),
    T.Resize(2),
    T.RewardClipping(0, 0.5),
    T.RewardScaling(1, 2),
    T.RewardSum(),
    T.SqueezeTransform(-1, in_keys="observation"),
    T.StepCounter(2, truncated_key="late"),
    T.ToTensorImage(),
    T.UnsqueezeTransform(-1, in_keys="observation"),
    T.VecNorm(),
    T.gSDENoise(2, 3),
]
every_transform = pytest.mark.parametrize("transform", EXAMPLES, ids=lambda t: type(t).__name__)


class Double(T.Transform):
    default_keys = ("observation",)

    def _apply_transform(self, value):
        return value * 2

    def _inv_apply_transform(self, value):
        return value / 2


@tensorclass
class Step:
    observation: torch.Tensor
    label: str


def slices(rows=2):
    outcome = {
        "observation": torch.rand(rows, 5, 3, 4, 4).double(),
        "reward": torch.randn(rows, 5, 1),
        "done": torch.zeros(rows, 5, 1, dtype=torch.bool),
    }
    data = {
        "observation": torch.rand(rows, 5, 3, 4, 4).double(),
        "action": torch.full((rows, 5), 3),
        "next": outcome,
    }
    return TensorDict(data, [rows, 5], names=[None, "time"])


def test_the_examples_cover_what_is_exported():
    covered = {type(transform).__name__ for transform in EXAMPLES}
    assert covered == set(T.__all__) - {"Transform", "PinMemoryTransform"}


@every_transform
def test_the_input_is_untouched_and_a_pickled_copy_agrees(transform):
    data = slices().lock_()
    before, copy = data.clone(), pickle.loads(pickle.dumps(transform))
    results = []
    for one in (transform, copy):
        torch.manual_seed(0)
        results.append(one(one.inv(data)))
    assert (data == before).all()
    assert (results[0] == results[1]).all()
    assert results[0].names == [None, "time"]


@every_transform
def test_an_empty_batch_stays_empty(transform):
    assert transform(slices(0)).batch_size == (0, 5)


@every_transform
def test_a_reset_has_the_keys_of_a_step_even_for_a_pickled_copy(transform):
    def layout(data):
        return {key: (value.shape, value.dtype) for key, value in data.items(True, True)}

    root = reset(transform, torch.rand(2, 3, 4, 4))
    next = step(pickle.loads(pickle.dumps(transform)), root, torch.rand(2, 3, 4, 4))
    assert layout(following_root(next)) == layout(root)


@every_transform
def test_annotations_resolve(transform):
    assert typing.get_type_hints(type(transform).__init__)["return"] is type(None)


def test_default_keys_apply_at_the_root_and_under_next_to_every_leaf():
    data = TensorDict({"observation": {"a": 1.0}, "next": {"observation": {"a": 2.0}}})
    result = Double(out_keys="twice")(data)
    assert (result["twice", "a"], result["next", "twice", "a"]) == (2, 4)
    assert result["observation", "a"] == 1


def test_explicit_keys_apply_only_where_they_point():
    data = TensorDict({"x": 1.0, "next": {"x": 2.0}})
    result = Double([["next", "x"]], [("out", "x")])(data)
    assert result.to_dict() == {"x": 1, "next": {"x": 2}, "out": {"x": 4}}


def test_dicts_come_back_as_dicts_of_the_same_kind():
    data = {"next": {"observation": np.arange(3.0)[::-1]}, "label": "a"}
    result = Double(out_keys="twice")(data)
    assert isinstance(result["next"]["twice"], np.ndarray)
    assert result["next"]["twice"].tolist() == [4, 2, 0]
    assert list(data["next"]) == ["observation"]
    assert isinstance(Double()({"observation": torch.ones(1)})["observation"], torch.Tensor)


def test_a_tensorclass_keeps_its_class_and_fields():
    data = Step(torch.ones(2), "a", batch_size=[2])
    result = Double()(data)
    assert (type(result), result.label, result.observation.tolist()) == (Step, "a", [2, 2])
    assert data.observation.tolist() == [1, 1]
    with pytest.raises(InputError, match="Step has no such field"):
        Double(out_keys="other")(data)


def test_a_lazy_stack_is_untouched():
    data = lazy_stack([TensorDict(observation=1.0), TensorDict(observation=2.0)])
    assert Double()(data)["observation"].tolist() == [2, 4]
    assert data["observation"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("transform", "data", "message"),
    [
        (Double(), torch.ones(2), "not on a Tensor"),
        (Double(), {"x": 1}, "reads 'observation'.*It has: 'x'"),
        (Double("obsrvation"), {"observation": 1}, "'obsrvation'.*Did you mean 'observation'"),
        (Double("reward"), {"next": {"reward": 1}}, r"Did you mean \('next', 'reward'\)"),
        (Double(), {"observation": "text"}, "needs numbers at 'observation'"),
    ],
)
def test_unsuitable_data_is_refused(transform, data, message):
    with pytest.raises(InputError, match=message):
        transform(data)


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (lambda: Double([3]), "in_keys"),
        (lambda: Double(["a", "b"], "c"), "out_keys"),
        (lambda: T.CatFrames(0, -1), "N"),
        (lambda: T.CatFrames(2, 0), "dim"),
        (lambda: T.CatFrames(2, -1, padding="zeros"), "padding"),
        (lambda: T.CatTensors([]), "in_keys"),
        (lambda: T.CenterCrop(2, 0), "h"),
        (lambda: T.DiscreteActionProjection(3, 2), "max_actions"),
        (lambda: T.FlattenObservation(-1, -3), "first_dim"),
        (lambda: T.ObservationNorm(loc=1), "scale"),
        (lambda: T.ObservationNorm("a", 1), "loc"),
        (lambda: T.Resize(2, interpolation="cubic"), "interpolation"),
        (lambda: T.RewardClipping(1, 0), "clamp_min"),
        (lambda: T.RewardClipping(np.nan), "clamp_min"),
        (lambda: T.RewardScaling(0, -1), "scale"),
        (lambda: T.RewardScaling(0, [1, np.inf]), "scale"),
        (lambda: T.StepCounter(0), "max_steps"),
        (lambda: T.ToTensorImage(dtype="real"), "dtype"),
        (lambda: T.UnsqueezeTransform(-1), "in_keys"),
        (lambda: T.UnsqueezeTransform(0, in_keys="x"), "allow_positive_dim"),
        (lambda: T.VecNorm(decay=2), "decay"),
        (lambda: T.VecNorm(shapes=[[1]]), "shapes"),
        (lambda: T.gSDENoise(3), "action_dim"),
    ],
)
def test_a_bad_argument_is_named(build, argument):
    with pytest.raises(InputError, match=rf"\b{argument}\b"):
        build()


def test_the_inverse_maps_back_and_skips_absent_keys():
    transform = Double([], in_keys_inv=["action", "absent"], out_keys_inv=["chosen", "absent"])
    assert transform.has_inverse and not Double().has_inverse
    assert transform.inv(TensorDict(chosen=4.0)).to_dict() == {"chosen": 4, "action": 2}


def test_a_collector_applies_both_spellings_once_and_rewards_only_after_a_step():
    transform = Double(["observation", ("next", "observation"), ("next", "reward")])
    root = reset(transform, column([1]))
    next = step(transform, root, column([2]), reward=3.0)
    assert (root["observation"], next["observation"], next["reward"]) == (2, 4, 6)
    with pytest.raises(InputError, match="Did you mean 'observation'"):
        reset(Double("obsrvation"), column([1]))

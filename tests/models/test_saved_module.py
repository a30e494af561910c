"""Saving any module as a graph of operators, or else as a pickle that needs trust."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn

from rbtool.data.damage import MalformedError
from rbtool.errors import InputError
from rbtool.models import saved_module
from rbtool.models.operator_graph import GraphModule
from rbtool.models.saved_module import SavedModule, load_module, results_of, save_module

ROWS = torch.linspace(-2, 2, 15).view(5, 3)
TRIALS = [[ROWS], [ROWS[:1]]]


class Varied(nn.Module):
    """Has many of the layers and habits that people's networks have."""

    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRU(3, 8, batch_first=True), nn.LSTM(8, 8, batch_first=True)
        self.norm, self.dropout, self.unused = nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(1, 1)
        self.convolution, self.table = nn.Conv2d(1, 2, 1), nn.Embedding(8, 2)
        self.gains = torch.arange(8.0)

    @torch.no_grad()
    def forward(self, x):
        h = self.lstm(self.gru(x[:, None])[0])[0][:, 0]
        h = self.dropout(self.norm(h)) * self.gains * torch.tensor(2.0)
        h[:, 0] = 1
        pooled = nn.functional.max_pool2d(self.convolution(h.view(h.shape[0], 1, 2, 4)), 2)
        normal = torch.distributions.Normal(nn.functional.normalize(h), h.exp())
        scores = h.masked_fill(self.gains > 5, -torch.inf).softmax(dim=1)
        return normal.sample() + normal.rsample(), pooled, self.table(h.argmax(dim=1)), scores


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.limit, self.floors = nn.Linear(3, 1), 1000.0, [-1000.0]

    def forward(self, x):
        return (self.layer(x).clamp(self.floors[0], self.limit),)


class Branching(nn.Module):
    def forward(self, x):
        return (x if x.sum() > 100 else -x,)


def through_json(saved):
    return SavedModule(json.loads(json.dumps(saved.description, allow_nan=False)), saved.tensors)


@pytest.mark.slow
def test_a_graph_acts_as_its_module_on_batches_of_any_size(monkeypatch):
    # TorchRL and torch's compiler turn this off for good, and another test may have used them.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    module = Varied()
    saved = save_module(module, TRIALS)
    assert saved.why_untraced is None
    assert module.training and torch.distributions.Distribution._validate_args
    assert "gains" in saved.tensors and not any("unused" in name for name in saved.tensors)
    loaded = pickle.loads(pickle.dumps(load_module(through_json(saved), "file", trust=False)))
    for rows in (1, 2, 9):
        inputs = [torch.randn(rows, 3)]
        wanted = results_of(module.eval(), inputs)
        torch.testing.assert_close(results_of(loaded, inputs), wanted, atol=1e-5, rtol=1e-4)
    assert save_module(loaded, TRIALS).description == saved.description


@pytest.mark.slow
def test_a_module_is_traced_again_only_if_more_than_its_weights_change(monkeypatch):
    traces, exported = [], saved_module._exported
    monkeypatch.setattr(saved_module, "_exported", lambda *a: traces.append(1) or exported(*a))
    module = Scaled()
    save_module(module, TRIALS)
    nn.init.ones_(module.layer.weight), nn.init.zeros_(module.layer.bias)
    far = torch.full((1, 3), 1000.0)
    assert load_module(save_module(module, TRIALS), "file", False)(far)[0].item() == 1000
    assert len(traces) == 1
    module.limit = 500.0  # No trial shows this.
    assert load_module(save_module(module, TRIALS), "file", False)(far)[0].item() == 500
    module.floors[0] = -500.0
    assert load_module(save_module(module, TRIALS), "file", False)(-far)[0].item() == -500


@pytest.mark.slow
def test_a_module_that_branches_on_its_data_loads_only_with_trust(capfd):
    saved = through_json(save_module(Branching(), TRIALS))
    assert capfd.readouterr() == ("", "")
    with pytest.raises(InputError, match=r"file holds .* branches on the values .* trust=True"):
        load_module(saved, "file", trust=False)
    loaded = load_module(saved, "file", trust=True)
    assert [loaded(torch.tensor([[x]]))[0].item() for x in (1.0, 200.0)] == [-1, 200]


class Counting(nn.Module):
    def forward(self, x):
        return (x.reshape(len(x), 3, 1),)


@pytest.mark.slow
def test_a_module_that_takes_the_len_of_its_batch_is_told_what_to_write():
    assert "len(x) for x.shape[0]" in save_module(Counting(), TRIALS).why_untraced


def node(operator, *args):
    return {"operator": operator, "args": list(args), "kwargs": {}}


GRAPH = {
    "inputs": 1,
    "weights": ["w"],
    "nodes": [
        node("aten.mul.Tensor", {"value": 0}, {"value": 1}),
        node("aten.clamp.default", {"value": 2}, {"float": "-inf"}, 5),
    ],
    "outputs": [3],
}
WEIGHTS = {"w": torch.tensor(2.0)}


def test_a_graph_runs_as_documented():
    assert GraphModule(GRAPH, WEIGHTS)(torch.tensor([1.0, 4.0]))[0].tolist() == [2, 5]


@pytest.mark.parametrize(
    "empty",
    [node("aten.empty.memory_format", [999]), node("aten.empty_strided.default", [999], [1])],
)
def test_a_graph_cannot_read_freed_memory(empty):
    module = GraphModule({"inputs": 1, "weights": [], "nodes": [empty], "outputs": [1]}, {})
    for _ in range(20):
        torch.ones(999)
        assert torch.equal(module(ROWS)[0], torch.zeros(999))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (node("aten.from_file.default", "name"), "not among the allowed"),
        (node("aten._print.default", "text"), "not among the allowed"),
        (node("aten.resize_.default", {"value": 0}, [9]), "not among the allowed"),
        (node("aten.add_.Tensor", {"value": 1}, 1), "not among the allowed"),
        (node("aten.add.out", {"value": 1}, 1), "not among the allowed"),
        (node("aten.__ilshift__.Scalar", {"value": 1}, 1), "not among the allowed"),
        (node("aten.xlogy.OutTensor", {"value": 0}, {"value": 0}), "not among the allowed"),
        (node("aten.kthvalue.values", {"value": 0}, 1), "not among the allowed"),
        (node("aten.add.__class__"), "not among the allowed"),
        (node("print", "text"), "not among the allowed"),
        (node("neg", {"value": 3}), "does not exist yet"),
        (node("neg", {"value": -1}), "does not exist yet"),
        (node("neg", {"torch": "load"}), "has the argument"),
        ({"operator": "neg"}, "args"),
    ],
)
def test_a_graph_with_anything_but_arithmetic_is_refused(changed, message):
    graph = copy.deepcopy(GRAPH)
    graph["nodes"][1] = changed
    with pytest.raises(MalformedError, match=message):
        GraphModule(graph, WEIGHTS)

import numpy as np
import pytest
import torch

import rbtool
from rbtool.buffers.datasets import fill_buffer
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError
from rbtool.sources import open_source
from rbtool.training.batches import Batches
from rbtool.training.buffers import TrainingBuffer
from rbtool.training.data import prepare_data
from rbtool.training.loop import MetricMeans, Trainer, fit
from rbtool.training.run import Run, RunWriter
from rbtool.training.task import find_task

CPU = torch.device("cpu")


def test_several_agents_train_on_one_prepared_dataset_without_a_config(tmp_path, no_curves):
    rows = np.arange(50)
    data = prepare_data([open_source({"obs": np.sin(rows), "action": rows % 2, "reward": rows})])
    task = find_task(data, None, None, device=CPU, precision="float32", seed=0)
    buffer = TrainingBuffer(
        needs=["reward"], return_gamma=0, storage=rbtool.LazyTensorStorage(), batch_size=8
    )
    fill_buffer(buffer, data.datasets[0])
    unsaved, saved = (
        Trainer(kind(task, hidden_sizes=[4]), Batches([buffer], CPU), steps=3, log_every=2)
        for kind in (rbtool.BC, rbtool.CQL)
    )
    unsaved.run()
    assert unsaved.step == 3 and not list(tmp_path.iterdir())

    run, problem = Run(tmp_path), Metadata(task.observation_space, task.action_space)
    fit(saved, RunWriter(run, {"data_return": None}, problem, save_config=lambda folder: None))
    assert run.exists() and not run.has_policy("best")
    assert [row["step"] for row in run.metrics()] == ["2", "3"]
    assert run.policy().metadata["updates"] == 3
    assert Run(tmp_path / "policy-final.safetensors").folder == tmp_path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_means_carry_on_from_saved_sums(device):
    means = MetricMeans()
    for number in range(601):
        value = torch.tensor(float(number), device=device)
        means.add({"all": value} | ({"odd": -value} if number % 2 else {}))
        if number == 10:
            means = MetricMeans(means.sums())
    assert means.read() == means.read() == {"all": 300, "odd": -300}


def test_a_metric_is_one_number_without_its_gradients():
    means = MetricMeans()
    for value in (torch.ones(1, 1, requires_grad=True) * 2, np.float32(4), np.array([6])):
        means.add({"loss": value})
    assert means.read() == {"loss": 4.0}
    for value, found in [(torch.ones(3), r"values of the shape \[3\]"), ({"a": 1.0}, "a dict")]:
        with pytest.raises(InputError, match=f"gave {found} for the metric 'loss'"):
            means.add({"loss": value})

import pytest
import torch

from rbtool.training.loop import MetricMeans


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_means_carry_on_from_saved_sums(device):
    means = MetricMeans()
    for number in range(601):
        value = torch.tensor(float(number), device=device)
        means.add({"all": value} | ({"odd": -value} if number % 2 else {}))
        if number == 10:
            means = MetricMeans(means.sums())
    assert means.read() == means.read() == {"all": 300, "odd": -300}

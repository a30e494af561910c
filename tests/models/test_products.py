"""oneDNN's products and their gradients, against torch's usual ones in float64."""

import pytest
import torch

from rbtool.models.products import product

LAYOUTS = {
    "dense": lambda values: values,
    "transposed": lambda values: values.mT.contiguous().mT,
    "with gaps": lambda values: values.repeat_interleave(2, dim=2)[..., ::2],
    "shared by the members": lambda values: values[:1].expand_as(values),
    "one row repeated": lambda values: values[:, :1].expand_as(values),
}


@pytest.mark.usefixtures("onednn_for_every_product")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("has_bias", [True, False])
def test_values_and_two_orders_of_gradient(layout, members, has_bias):
    def results(dtype):
        generator = torch.Generator().manual_seed(0)
        shapes = [(9, 5), (5, 7), (1, 7)] if has_bias else [(9, 5), (5, 7)]
        leaves = [torch.randn(members, *shape, generator=generator).to(dtype) for shape in shapes]
        left, right, *bias = (leaf.requires_grad_() for leaf in leaves)
        result = product(layout(left), layout(right), *bias)
        assert ("OneDnn" in result.grad_fn.name()) == (dtype == torch.float32)
        first = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(one.sin().sum() for one in first), leaves)
        return [one.double() for one in (result, *first, *second)]

    torch.testing.assert_close(results(torch.float32), results(torch.float64), atol=0.01, rtol=1e-3)


@pytest.mark.usefixtures("onednn_for_every_product")
def test_torchs_own_switch_turns_onednn_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    values = torch.ones(1, 2, 2, requires_grad=True)
    assert product(values, values).grad_fn.name() == "BmmBackward0"

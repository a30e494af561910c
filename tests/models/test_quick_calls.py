"""A replayed kernel gives the bits that torch's own does, whichever library runs it."""

import pytest
import torch

from rbtool.models.cpu_graph import CpuGraph

EDGES = [0.0, -0.0, 1e-42, 3e38, -3e38, torch.inf, -torch.inf, torch.nan]
WORK = {
    "sum of two": lambda x, y: x + y[0],
    "scaled sum": lambda x, y: x.add(y, alpha=0.3),
    "difference": lambda x, y: x.t() - y.t(),
    "from a number": lambda x, y: 0.7 - x,
    "scaled, from a number": lambda x, y: torch.rsub(x, 0.7, alpha=3),
    "product": lambda x, y: x * y * 0.1,
    "flags and a number": lambda x, y: (x > y) * 0.99,
    "flags and a whole number": lambda x, y: (x >= 0.1) * 3,
    "flags and a flag": lambda x, y: (x > 0) * True,
    "expanded": lambda x, y: x[1, 0].exp().expand(4),
    "flags and flags": lambda x, y: (x < 0.1) + (y <= 0).logical_not(),
    "quotient": lambda x, y: x / y / 0.3,
    "rounded quotient": lambda x, y: x.div(y, rounding_mode="floor"),
    "signs": lambda x, y: -x.abs(),
    "powers": lambda x, y: torch.stack([x**1, x**2, x**3, 2**x]),
    "wider dtype": lambda x, y: x.double() * 0.1 + y,
    "narrower dtype": lambda x, y: (x.bfloat16() * 0.1).mean(dim=0),
    "sums": lambda x, y: x[1:].sum() + x.sum(dim=1, keepdim=True),
    "means": lambda x, y: x[1:].mean() + x.mean(dim=1) + x[1:].mean(dim=(0, 1), keepdim=True),
    "mean of nothing": lambda x, y: x[:0].mean(dim=0) + x[:0].mean(dim=1).sum(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [7, 700])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_a_replay_gives_the_same_values_and_no_warning(work, rows):
    x, y = torch.ones(2, rows, len(EDGES))
    graph = CpuGraph(lambda: {"result": work(x, y)})
    generator = torch.Generator().manual_seed(0)
    for given, edges in ((x, EDGES), (y, EDGES[::-1])):
        given.normal_(generator=generator)[0] = torch.tensor(edges)
    graph.replay()
    torch.testing.assert_close(graph.results["result"], work(x, y), rtol=0, atol=0, equal_nan=True)

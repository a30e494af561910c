import pytest
import torch

from rbtool.models.cpu_graph import CpuGraph, replayed


def test_a_replay_reads_new_inputs_and_changes_the_state_again():
    given, weight = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0], requires_grad=True)

    def work():
        loss = (weight * given).square().sum() / 2
        (gradient,) = torch.autograd.grad(loss, weight)
        weight.detach().sub_(gradient / 4)
        return {"loss": loss, "last": gradient[1]}

    graph = CpuGraph(work)
    assert graph.is_repeatable
    assert (graph.results["loss"], graph.results["last"], weight.tolist()) == (36.5, 16, [2.25, 0])
    given.copy_(torch.tensor([2.0, 5.0]))
    graph.replay()
    assert (graph.results["loss"], graph.results["last"], weight.tolist()) == (10.125, 0, [0, 0])


def test_a_constant_that_the_work_changes_begins_anew_each_time():
    given = torch.ones(2)
    graph = CpuGraph(lambda: {"sum": torch.arange(1.0, 3).add_(given) + torch.zeros(2).add_(1)})
    graph.replay()
    assert graph.results["sum"].tolist() == [3, 4]


def test_a_long_chain_of_steps_takes_the_memory_of_two():
    given = torch.zeros(10_000)

    def work():
        values = given
        for _ in range(50):
            values = values + 1
        return {"values": values}

    graph = CpuGraph(work)
    given.fill_(7)
    graph.replay()
    assert graph.results["values"].unique().tolist() == [57]
    assert len({call.keywords["out"].data_ptr() for call in graph._calls}) == 2


UNREPEATABLE = {
    "item": lambda x: x * x.sum().item(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "list": lambda x: x * x.tolist()[0],
    "array": lambda x: x * float(x.numpy().std()),
    "new tensor": lambda x: torch.tensor([x.mean(), x.std()]),
    "complex": lambda x: (x * 1j).conj().imag,
    "sparse": lambda x: x.to_sparse().to_dense(),
    "inverse": lambda x: x.diag().inverse(),
    "batch norm": lambda x: torch.nn.BatchNorm1d(1)(x[:, None]),
}


@pytest.mark.parametrize("read", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_work_that_a_replay_could_get_wrong_is_done_but_not_repeated(read):
    given = torch.tensor([2.0, -1.0])
    graph = CpuGraph(lambda: {"result": read(given)})
    assert not graph.is_repeatable
    assert graph.results["result"].equal(read(given))


def test_what_follows_from_constants_alone_is_computed_once_and_noise_each_time():
    given, generator = torch.ones(3), torch.Generator().manual_seed(0)
    graph = CpuGraph(
        lambda: {
            "share": given * (torch.ones_like(given) / 4).sqrt(),
            "noise": torch.randn(3, generator=generator),
        }
    )
    first = graph.results["noise"].clone()
    given.fill_(6)
    graph.replay()
    assert graph.results["share"].tolist() == [3, 3, 3]
    assert not graph.results["noise"].equal(first)
    assert len(graph._calls) == 2


def test_a_value_that_nothing_reads_is_not_computed_but_noise_is_still_drawn():
    given, (generator, twin) = torch.ones(3), (torch.Generator().manual_seed(0) for _ in range(2))

    def work():
        (given.exp() * torch.randn(3, generator=generator)).sum()
        return {"twice": given * 2}

    graph = CpuGraph(work)
    graph.replay()
    assert len(graph._calls) == 2
    for _ in range(2):
        torch.randn(3, generator=twin)
    assert generator.get_state().equal(twin.get_state())


def test_a_kernel_that_also_has_a_formula_is_recorded_as_the_kernel():
    given = torch.linspace(-3, 3, 101, requires_grad=True)

    def work():
        return {"slope": torch.autograd.grad(torch.nn.functional.silu(given).sum(), given)[0]}

    graph = CpuGraph(work)
    graph.replay()
    assert graph.results["slope"].equal(work()["slope"])


@pytest.mark.parametrize(("read", "runs"), [(torch.clone, 1), (float, 3)])
def test_replayed_work_is_done_each_time_and_its_python_runs_only_if_it_must(read, runs):
    total, calls = torch.ones(()), []

    @replayed
    def double():
        calls.append(total.add_(read(total)))

    for _ in range(3):
        double()
    assert (total.item(), len(calls)) == (8, runs)

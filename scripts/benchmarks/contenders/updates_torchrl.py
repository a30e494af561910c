"""TorchRL's CQL losses, with one backward pass and fused Adam, as they are and compiled."""

import json
from collections.abc import Callable
from itertools import cycle

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import Bounded, Categorical
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import CQLLoss, DiscreteCQLLoss, SoftUpdate

from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.timing import calls_per_second

TRAINED_LOSSES = ("loss_qvalue", "loss_cql", "loss_actor", "loss_alpha")


def network(inputs: int, outputs: int) -> MLP:
    return MLP(inputs, outputs, num_cells=[work.WIDE] * 2, activation_class=torch.nn.ReLU)


def discrete_loss() -> DiscreteCQLLoss:
    critic = QValueActor(network(work.FEATURES, work.ACTIONS), spec=Categorical(work.ACTIONS))
    return DiscreteCQLLoss(critic, action_space="categorical")


def continuous_loss(capturable: bool) -> CQLLoss:
    # Plain numbers would be copied to the GPU in each update, which a CUDA graph cannot record.
    bounds = {"low": torch.tensor(-1.0), "high": torch.tensor(1.0)} if capturable else {}
    body = torch.nn.Sequential(network(work.FEATURES, 2 * work.ACTIONS), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(body, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=Bounded(-1, 1, (work.ACTIONS,)),
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
    )
    critic = ValueOperator(
        network(work.FEATURES + work.ACTIONS, 1), in_keys=["observation", "action"]
    )
    return CQLLoss(actor, critic, loss_function="l2", num_random=work.ACTION_SAMPLES)


def make_update(
    discrete: bool, device: str = "cpu", capturable: bool = False
) -> Callable[[TensorDict], TensorDict]:
    with torch.device(device):
        loss = discrete_loss() if discrete else continuous_loss(capturable)
        loss.make_value_estimator(gamma=0.99)
    targets = SoftUpdate(loss.to(device), tau=work.POLYAK_RATE)
    optimizer = torch.optim.Adam(
        loss.parameters(), work.LEARNING_RATE, fused=True, capturable=capturable
    )

    def update(batch: TensorDict) -> TensorDict:
        # A shallow copy, because the loss writes into its batch.
        terms = loss(batch.copy())
        optimizer.zero_grad()
        sum(value for name, value in terms.items() if name in TRAINED_LOSSES).backward()
        optimizer.step()
        targets.step()
        return terms.detach() if capturable else terms

    return update


def update_rate(discrete: bool, compiled: bool) -> float:
    update, batches = make_update(discrete), cycle(work.tensordict_batches(discrete))
    if compiled:  # TorchRL's own scripts compile the whole update too. The warm-up pays for it.
        update = torch.compile(update)
    return calls_per_second(lambda: update(next(batches)))


if __name__ == "__main__":
    rates = {
        f"{mode} {name} {work.WIDE}": update_rate(work.ROWS[name].discrete, mode == "compiled")
        for mode in ("eager", "compiled")
        for name in (work.CONTINUOUS_CQL, work.DISCRETE_CQL)
    }
    print(json.dumps(rates))

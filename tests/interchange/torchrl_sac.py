"""A training loop as it is written for TorchRL. The test changes only its imports of buffers."""

import json
import sys

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage
from torchrl.data.replay_buffers import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

torch.manual_seed(0)
env = GymEnv("Pendulum-v1")
env.set_seed(0)
network = nn.Sequential(MLP(3, 2, num_cells=[32]), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=env.action_spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2, "high": 2},
    default_interaction_type="random",
)
critic = ValueOperator(MLP(4, 1, num_cells=[32]), in_keys=["observation", "action"])
loss = SACLoss(actor, critic)
loss.make_value_estimator(gamma=0.5)
target_update, optimizer = SoftUpdate(loss, tau=0.05), torch.optim.Adam(loss.parameters(), 1e-2)

if sys.argv[1] == "prioritized":
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0.7, beta=0.5, storage=LazyMemmapStorage(300), batch_size=64, prefetch=2
    )
else:
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(300, device="cpu"), batch_size=64)
buffer.append_transform(lambda batch: batch.to("cpu"))

critic_losses = []
collector = Collector(env, actor, frames_per_batch=100, total_frames=500)
for steps in collector:
    buffer.extend(steps.reshape(-1))
    for _ in range(30):
        batch = buffer.sample()
        losses = loss(batch)
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        target_update.step()
        buffer.update_tensordict_priority(batch)
        critic_losses.append(losses["loss_qvalue"].item())
    collector.update_policy_weights_()
collector.shutdown()

weights = batch.get("priority_weight", torch.ones(1))
result = {"module": type(buffer).__module__, "rows": len(buffer), "losses": critic_losses}
print(json.dumps(result | {"lowest_weight": weights.min().item()}))

"""A Decision Transformer (Chen et al., 2021), trained on a log of Pendulum and then exported.

    python decision_transformer.py pendulum_v1.1.0.h5 --seed 0

It reads the last steps as tokens (return-to-go, observation, action), and predicts each action
from all before it. To act, it is asked for a high return, which each reward then lowers.
"""

import argparse

import gymnasium
import torch
from torch import nn

import rbtool

CONTEXT, WIDTH, RETURN_UNIT = 4, 32, 500.0


class Transformer(nn.Module):
    def __init__(self, task, target_return):
        super().__init__()
        self.target_return = target_return
        self.encoder, self.scaler = task.observation_encoder(), task.action_scaler()
        self.sizes = [self.scaler.size, 1, self.encoder.size]
        self.embeddings = nn.ModuleList(nn.Linear(size, WIDTH) for size in self.sizes)
        self.positions = nn.Parameter(0.02 * torch.randn(3 * CONTEXT - 1, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Sequential(nn.Linear(WIDTH, self.scaler.size), nn.Tanh(), self.scaler)
        self.memory_size = 2 + CONTEXT * sum(self.sizes)  # A count, the return so far, the steps.

    def encode(self, last_action, return_to_go, observation):
        parts = self.scaler.inverse(last_action), return_to_go / RETURN_UNIT
        return torch.cat([*parts, self.encoder(observation)], dim=-1).float()

    def predict(self, steps):
        """Return an action for each of [batch, time] encoded steps, from the tokens up to it."""
        parts = zip(self.embeddings, steps.split(self.sizes, dim=-1), strict=True)
        tokens = torch.stack([embed(part) for embed, part in parts], dim=2).flatten(1, 2)
        tokens = tokens[:, 1:] + self.positions  # The action before the first step is left out.
        causal = nn.Transformer.generate_square_subsequent_mask(3 * CONTEXT - 1, tokens.device)
        return self.head(self.layers(tokens, causal, is_causal=True)[:, 1::3])

    def forward(self, observation, memory, last_action, last_reward):
        """Take one step. rbtool passes the last three by name, as zeros when an episode begins."""
        count, earned = memory[:, :1], memory[:, 1:2] + last_reward
        step = self.encode(last_action, (self.target_return - earned).clamp(max=0), observation)
        # The context fills from the left, as in training, and slides once it is full.
        steps = memory[:, 2:].unflatten(1, (CONTEXT, -1))
        steps = torch.where(count[..., None] >= CONTEXT, steps.roll(-1, dims=1), steps)
        is_newest = count.clamp(max=CONTEXT - 1) == torch.arange(CONTEXT, device=count.device)
        steps = torch.where(is_newest[..., None], step[:, None], steps)
        action = (self.predict(steps) * is_newest[..., None]).sum(dim=1)
        return action, torch.cat([count + 1, earned, steps.flatten(1)], dim=1)


class DecisionTransformer:
    needs = ("sequences", "return_to_go")

    def __init__(self, task, updates: int, target_return: float = -100.0, lr: float = 4e-3):
        self.policy = Transformer(task, target_return).to(task.device)
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), lr, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, updates)

    def update(self, batch):
        action, return_to_go = batch["action"], batch["return_to_go"][..., None]
        # Without noise on its last action, it would learn to repeat that, and could get stuck.
        last_action = action.roll(1, dims=1) + torch.randn_like(action)
        steps = self.policy.encode(last_action, return_to_go, batch["observation"])
        loss = (self.policy.predict(steps) - action)[batch["mask"]].abs().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return {"loss": loss.detach()}


def largest_gap_of_export(run):
    """Run an episode with the exported program, and compare each action with the policy's."""
    file = rbtool.export(run, run.out / "policy.pt2")
    program, act = torch.export.load(file["path"]).module(), run.policy.start()
    env, memory = gymnasium.make("Pendulum-v1"), torch.zeros(1, *file["inputs"]["memory"]["shape"])
    observation, applied, reward, gaps = env.reset(seed=0)[0], None, 0.0, []
    for _ in range(200):
        inputs = torch.tensor(observation[None]), memory, torch.tensor([float(reward)])
        action, _, memory = program(*inputs)
        gaps.append(abs(action.item() - act(observation, applied=applied, reward=reward).item()))
        observation, reward, *_ = env.step(applied := action[0].numpy())
    return max(gaps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a log of Pendulum-v1, in any format that rbtool reads")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--episodes", type=int, default=50)
    args = parser.parse_args()
    run = rbtool.train(
        {"train.steps": args.updates, "train.batch_size": 64 * CONTEXT, "train.eval_every": 0},
        agent={"_target_": DecisionTransformer, "updates": args.updates},
        sampler=rbtool.SliceSampler(slice_len=CONTEXT, min_length=1),
        data=args.data,
        env="pendulum",
        seed=args.seed,
    )
    score = rbtool.evaluate(run, episodes=args.episodes)["return"]["mean"]
    print(f"Return: {score:.1f}, and the data's: {run.data_return:.1f}")
    print(f"Largest gap in the export's actions: {largest_gap_of_export(run):.1e}")

"""A recurrent DQN (Hausknecht and Stone, 2015), learning online to balance a pole.

    python recurrent_dqn.py --seed 0

The environment is CartPole without its velocities. One observation does not show which way the pole
is moving, so the network must remember the earlier ones. Two additions make it learn in a few
thousand updates: its targets are lambda-returns, and it also predicts how the observation changes.
"""

import argparse
import copy

import gymnasium
import torch
from torch import nn

import rbtool

LENGTH, BURN_IN, WIDTH = 20, 4, 32


def cartpole_without_velocities():
    env = gymnasium.make("CartPole-v1")
    bounds = env.observation_space.high[::2]
    space = gymnasium.spaces.Box(-bounds, bounds)
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], space)


class RecurrentQ(nn.Module):
    memory_size = 2 * WIDTH

    def __init__(self, task):
        super().__init__()
        self.encoder = task.observation_encoder()
        self.sizes = [int(task.action_space.n), self.encoder.size]
        self.lstm = nn.LSTM(sum(self.sizes), WIDTH, batch_first=True)
        self.head = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, sum(self.sizes)))

    def along(self, observations, last_actions, state=None):
        """Return the values and the predicted changes at [batch, time] steps, and the state."""
        hidden, state = self.lstm(torch.cat([self.encoder(observations), last_actions], -1), state)
        return *self.head(hidden).split(self.sizes, dim=-1), state

    def forward(self, observation, memory, last_action):
        """Take one step. rbtool passes the last two by name, as zeros when an episode begins."""
        state = [part.contiguous() for part in memory[None].chunk(2, dim=-1)]
        values, _, state = self.along(observation[:, None], last_action[:, None], state)
        return values[:, 0], torch.cat(state, dim=-1)[0]


class RecurrentDQN:
    needs = ("reward", "sequences")

    def __init__(self, task, gamma: float = 0.99, trace: float = 0.7, lr: float = 3e-3):
        self.gamma, self.trace = gamma, trace
        self.q = RecurrentQ(task).to(task.device)
        self.policy = copy.deepcopy(self.q)  # The target network acts, since it is steadier.
        self.optimizer = torch.optim.Adam(self.q.parameters(), lr, fused=True)

    def update(self, batch):
        action, mask = batch["action"], batch["mask"]
        seen = torch.cat([batch["observation"][:, :1], batch["next", "observation"]], dim=1)
        last_actions = nn.functional.pad(nn.functional.one_hot(action, 2).float(), (0, 0, 1, 0))
        values, changes, _ = self.q.along(seen, last_actions)
        with torch.no_grad():  # Double DQN chooses with one network, and values with the other.
            best = values.argmax(dim=-1, keepdim=True)
            later = self.policy.along(seen, last_actions)[0].gather(-1, best)[:, 1:, 0]
        taken = values[:, :-1].gather(-1, action[..., None])[..., 0]
        td_loss = (taken - self.lambda_returns(batch, later)).square()
        change_loss = (changes[:, :-1] - 5 * self.q.encoder(seen).diff(dim=1)).square().mean(-1)
        # A slice begins with an empty memory, so its first steps serve only to fill that.
        loss = ((td_loss + change_loss) * mask)[:, BURN_IN:].mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        for slow, fast in zip(self.policy.parameters(), self.q.parameters(), strict=True):
            slow.detach().lerp_(fast.detach(), 0.03)
        return {"loss": loss.detach()}

    def lambda_returns(self, batch, later):
        """Return each step's target, from the [batch, time] values of the steps' successors."""
        reward = 0.1 * batch["next", "reward"][..., 0]
        discount = self.gamma * ~batch["next", "terminated"][..., 0]
        trace = self.trace * ~batch["next", "done"][..., 0]  # That also marks a slice's last step.
        returns = [later[:, -1]]
        for t in reversed(range(later.shape[1])):
            following = later[:, t].lerp(returns[-1], trace[:, t])
            returns.append(reward[:, t] + discount[:, t] * following)
        return torch.stack(returns[:0:-1], dim=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", type=int, default=17_000)
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()
    run = rbtool.train(
        {"collector.total_frames": args.frames, "train.batch_size": 16 * LENGTH},
        {"train.eval_episodes": 2},
        mode="online",
        agent=RecurrentDQN,
        env=cartpole_without_velocities,
        sampler=rbtool.SliceSampler(slice_len=LENGTH, min_length=BURN_IN + 1),
        seed=args.seed,
    )
    report = rbtool.evaluate(run, env=cartpole_without_velocities, episodes=args.episodes)
    print(f"Return of the final policy: {report['return']['mean']:.1f}")

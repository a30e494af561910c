"""A Brax environment that compiles at once, and whose every step can be checked by hand."""

import jax
import jax.numpy as jnp
import torch
from brax import envs

from tests.collectors.support import episodes


class Walk(envs.Env):
    """Observes its position and its step number. It pays the position, and ends beyond `edge`."""

    observation_size, action_size, backend = 2, 1, "none"

    def __init__(self, edge=1.0, as_dict=False):
        self.edge, self.as_dict = edge, as_dict

    def reset(self, rng):
        place = {"x": jax.random.uniform(rng, minval=-0.1, maxval=0.1), "t": jnp.int32(0)}
        zero = jnp.zeros(())
        keys = {"raw": rng, "typed": jax.random.wrap_key_data(rng), "empty": jnp.zeros(0, bool)}
        return envs.State(place, self._observe(place), zero, zero, {"push": zero}, keys)

    def step(self, state, action):
        place = {"x": state.pipeline_state["x"] + action[0], "t": state.pipeline_state["t"] + 1}
        state.metrics.update(push=action[0])
        state.info.update(typed=jax.random.split(state.info["typed"])[0])
        done = (abs(place["x"]) > self.edge).astype(float)
        observation = self._observe(place)
        return state.replace(pipeline_state=place, obs=observation, reward=place["x"], done=done)

    def _observe(self, place):
        return dict(place) if self.as_dict else jnp.stack([place["x"], place["t"]])


envs.register_environment("walk", Walk)
WALK = f"{__name__}:walk"


def assert_walks(steps, limit):
    """Every step is true, final ones too, and every episode has a start of its own."""
    steps = steps.reshape(-1).cpu()
    (x, t), (next_x, next_t) = steps["observation"].T, steps["next", "observation"].T
    assert torch.equal(next_x, x + steps["action"][:, 0])
    assert torch.equal(next_t, t + 1)
    assert torch.equal(steps["next", "reward"][:, 0], next_x)
    terminated, truncated = steps["next", "terminated"][:, 0], steps["next", "truncated"][:, 0]
    assert torch.equal(terminated, next_x.abs() > 1)
    assert torch.equal(truncated, (next_t == limit) & ~terminated)
    assert terminated.any() and truncated.any()
    for episode in episodes(steps):
        assert episode["observation"][0, 1] == 0
        assert torch.equal(episode["observation"][1:], episode["next", "observation"][:-1])
        assert not episode["next", "done"][:-1].any()
    assert len(x[t == 0].unique()) == len(x[t == 0])


def brax_state(like, tensordict):
    """A TensorDict's state in the structure of Brax's own."""

    def value(path, leaf):
        names = [str(getattr(entry, "name", None) or entry.key) for entry in path]
        if not leaf.size:
            return leaf
        return jnp.asarray(tensordict[("state", *names)].detach().cpu().numpy())

    return jax.tree_util.tree_map_with_path(value, like)

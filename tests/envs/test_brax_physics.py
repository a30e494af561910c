"""Steps and gradients of a real task, against Brax's and JAX's own."""

import numpy as np
import pytest
import torch

from rbtool import BraxEnv

pytestmark = [
    pytest.mark.brax,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Brax System"),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
]
envs = pytest.importorskip("brax.envs")

import jax  # noqa: E402

from tests.envs.brax_support import brax_state  # noqa: E402

TASK, OPTIONS = "inverted_pendulum", {"backend": "spring", "episode_length": 20}


@pytest.fixture
def brax_own(device):
    """Brax's environment, and the structure of its state."""
    # A GPU would otherwise round the inputs of some products to 10 bits.
    with jax.default_device(jax.devices(device)[0]), jax.default_matmul_precision("highest"):
        env = envs.create(TASK, batch_size=5, auto_reset=False, **OPTIONS)
        yield env, jax.eval_shape(env.reset, jax.random.PRNGKey(0))


def assert_close(tensor, array, tolerance):
    ours = tensor.detach().cpu().numpy()
    np.testing.assert_allclose(ours, array, rtol=tolerance, atol=tolerance)


def test_steps_are_brax_s_own(device, brax_own):
    own, like = brax_own
    env = BraxEnv(TASK, batch_size=5, device=device, seed=0, **OPTIONS)
    pushes = torch.linspace(0, 1, 5).view(5, 1)  # The first pendulum stays up, and the last falls.
    steps, step = env.rollout(30, lambda _: pushes, break_when_any_done=False), jax.jit(own.step)
    assert steps["next", "terminated"].any() and steps["next", "truncated"].any()
    for ours in steps.unbind(1):
        theirs, after = step(brax_state(like, ours), ours["action"].cpu().numpy()), ours["next"]
        assert_close(after["observation"], theirs.obs, 1e-4)
        assert_close(
            after["state", "pipeline_state", "x", "pos"], theirs.pipeline_state.x.pos, 1e-5
        )
        assert after["reward"][:, 0].tolist() == theirs.reward.tolist()
        assert after["done"][:, 0].tolist() == theirs.done.tolist()
        assert after["truncated"][:, 0].tolist() == theirs.info["truncation"].tolist()


@pytest.mark.campaign
def test_gradients_through_several_steps_are_jax_s_own(device, brax_own):
    own, like = brax_own
    env = BraxEnv(TASK, batch_size=5, device=device, requires_grad=True, seed=0, **OPTIONS)
    start = env.reset()
    actions = torch.linspace(-0.5, 0.5, 15, device=device).view(3, 5, 1).requires_grad_()
    current, loss = start, 0
    for action in actions:
        current = env.step(current.set("action", action))["next"]
        loss += current["observation"].square().sum()
    loss.backward()

    def step(state, action):
        state = own.step(state, action)
        return state, (state.obs**2).sum()

    def own_loss(actions, state):
        return jax.lax.scan(step, state, actions)[1].sum()

    expected = jax.jit(jax.grad(own_loss))(actions.detach().cpu().numpy(), brax_state(like, start))
    assert abs(expected).max(axis=(1, 2)).min() > 0.1
    assert_close(actions.grad, expected, 1e-3)

"""Brax's own batched environment, with its time limit and auto-reset, under `jax.jit`.

It stores nothing, and waits for the device only once a batch. Random actions are on the device
before the clock starts, and a policy is compiled into the step.
"""

import sys

import jax
from brax import envs

from scripts.benchmarks.contenders.collect_work import report
from scripts.benchmarks.contenders.simulator_work import STEPS_PER_BATCH, WORK, make_policy

task, backend, count, width = WORK[sys.argv[1]]


def acting(env, observation_size):
    policy = make_policy(observation_size, width, env.action_size)
    layers = [(one.weight.detach().numpy().T, one.bias.detach().numpy()) for one in policy[::2]]

    def step(state, layers):
        values = state.obs
        for weight, bias in layers[:-1]:
            values = jax.nn.relu(values @ weight + bias)
        weight, bias = layers[-1]
        return env.step(state, jax.numpy.tanh(values @ weight + bias))

    return step, [jax.device_put(layers)] * STEPS_PER_BATCH


def loop():
    env, key = envs.create(task, backend=backend, batch_size=count), jax.random.PRNGKey(0)
    state = jax.jit(env.reset)(key)
    if width:
        step, inputs = acting(env, state.obs.shape[-1])
    else:
        shape = (STEPS_PER_BATCH, count, env.action_size)
        step, inputs = env.step, list(jax.random.uniform(key, shape, minval=-1))
    step = jax.jit(step)
    while True:
        for given in inputs:
            state = step(state, given)
        yield jax.block_until_ready(state)


report(loop, count * STEPS_PER_BATCH)

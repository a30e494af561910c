# id is any of Brax's tasks. env.kwargs takes backend (generalized, spring, positional or mjx),
# episode_length, action_repeat and the task's own arguments. See docs/brax.md.
id: inverted_pendulum
vector: brax

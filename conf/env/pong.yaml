# One grey 84x84 frame a step. Stack them when sampling, with buffer.frame_stack=4.
id: ALE/Pong-v5
kwargs:
  frameskip: 1  # the wrapper skips four
wrappers:
  - _target_: gymnasium.wrappers.AtariPreprocessing

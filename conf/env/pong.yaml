# One grey 84x84 frame a step. Stack them when sampling, with buffer.frame_stack=4.
id: ALE/Pong-v5
wrappers:
  - _target_: gymnasium.wrappers.AtariPreprocessing

"""Configs: composed with Hydra, checked, and built into objects.

`compose.resolve` turns a user's overrides into a `CollectConfig` or a `TrainConfig` from
`schemas`, and the functions in `build` make a job's parts from that.
"""

"""The page of `evaluate --html`, from which a person decides whether to use a policy.

Start with `outline`, which puts the sections in order. Those in `verdicts` word the judge's own
figures, and those in `exhibits` and `log_exhibits` show further evidence. That is gathered as plain
numbers in `actuators`, `responses` and `trajectories`, and is drawn by `charts`. The sections share
a few small `elements`.
"""

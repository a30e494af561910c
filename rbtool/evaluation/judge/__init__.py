"""Judging a policy on a log alone. docs/judging.md is the manual.

Start with `verdict.judge`. It takes the logged `steps`, and has an `estimator` value each policy:
the one in `model_based`, or else that in `fitted_q`. It learns the actions' `effects`, gathers the
`doubts`, and gives a verdict only where there are none. Before that, `alignment` puts the log's
columns in the policy's order.
"""

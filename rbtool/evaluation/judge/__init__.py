"""Judging a policy on a log alone. docs/judging.md is the manual.

Start with `judge.Judge`. It takes the logged `steps`, which `alignment` has put in the policy's
order, and has `methods` choose an `estimator`:

- `model_based` makes `simulated_runs` of the policy and of the `logged_controller`, compares those
  with the `logged_runs`, and asks for a `second_opinion`.
- `doubly_robust` values `one_step` and `tabular` decisions, by each step's `influence`.
- `fitted_q` takes any observation.

It learns the actions' `effects`, looks for `hidden_causes` and a lack of `support`, makes the
`memory_checks` and the `limit_checks`, and gathers the `doubts` and `limit_findings`. The `verdict`
names a side only where those allow it, and states its `grounds`.
"""

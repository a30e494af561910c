"""Judging a policy on a log alone. docs/judging.md is the manual.

Start with `judge.Judge`. It takes the logged `steps`, which `alignment` has put in the policy's
order, and chooses an `estimator`:

- `model_based` makes `simulated_runs` of the policy and of the `logged_controller`, with any
  `reward_formula`, and asks for a `second_opinion`.
- `doubly_robust` values `one_step` and `tabular` decisions, by each step's `influence`.
- `fitted_q` takes any observation.

It learns the actions' `effects`, looks for `hidden_causes` and a lack of `support`, and gathers the
`doubts`. The `verdict` names a side only where there are none, and states its `grounds`.
"""

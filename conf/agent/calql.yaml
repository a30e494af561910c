# Calibrated CQL, for fine-tuning; see docs/agents.md.
defaults:
  - cql
  - _self_

_target_: rbtool.CalQL

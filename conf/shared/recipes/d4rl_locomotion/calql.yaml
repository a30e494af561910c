# Its paper has no recipe for these tasks, so it takes that of CQL.
defaults:
  - d4rl_locomotion/cql@_global_

defaults:
  - cql@_global_

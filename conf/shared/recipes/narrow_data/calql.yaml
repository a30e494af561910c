defaults:
  - narrow_data/cql@_global_

"""All that uses Ray.

`cluster` starts or joins Ray. The `collector` runs a `worker` in each of its actors.

A remote `buffer` keeps its rows in actors that each hold a `shard`, and `actors` carries the calls
to them. Its `writer`, `sampler` and `saving` make the shards behave as one buffer.
"""

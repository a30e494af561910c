"""People's own logs: from tables of any kind, through a schema, to steps.

Start with `log.py`, which is the outline of the pipeline. Its stages have a file each:

1. `files` opens the tables: `table`, `text_tables`, `workbooks`, `array_tables`, `episode_arrays`
   and `long_tables`.
2. `columns` gives each column its role, and `records` parses them with `cells` and `times`, as far
   as `filters` lets them through.
3. `clocks` settles the times, and `order` sorts the rows. `resample` spaces them evenly, and
   `joins` adds other sources' values. Both look up the latest `readings`.
4. `episodes` cuts them into episodes, at the `boundaries` that a table shows.
5. `formula` computes the rewards, `actions` describes the actions, and `limits` checks the limits.
6. `observations` settles the `categories`, whose `words` stage 2 found, and the `clock_columns`.
7. `causes` has the rules for outside inputs, propensities and planned actions.

A `schema` steers every stage, and `drafts` proposes one. With `repairs`, data of any other format
enters at stage 4.
"""

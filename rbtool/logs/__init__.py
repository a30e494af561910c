"""People's own logs: from tables of any kind, through a schema, to steps.

Start with `log.py`, which is the outline of the pipeline. Its stages have a file each:

1. `files` opens the tables: `table`, `text_tables`, `array_tables` and `episode_arrays`.
2. `columns` gives each column its role, and `records` parses them with `cells` and `times`.
3. `clocks` settles the times, `order` sorts the rows, and `resample` spaces them evenly.
4. `episodes` cuts them into episodes, at the `boundaries` that a table shows.
5. `formula` computes the rewards, and `actions` describes the actions.
6. `causes` has the rules for outside inputs, propensities and planned actions.

A `schema` steers every stage. With `repairs`, data of any other format enters at stage 4.
"""

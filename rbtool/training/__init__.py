"""Training an agent, apart from anything that needs a config.

`data` checks and splits the datasets, and `task` works out what the agent is told about them.
`buffers` and `batches` feed the agent, and `online` collects more steps for it. `loop` updates it,
with `scaling` and `validation`. `run`, `checkpoint` and `loggers` keep the results.

`history`, `selection` and `workers` serve `agent=auto`, and `budget` bounds any run's time.
"""

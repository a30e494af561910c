# Logs to Weights & Biases, as well as to the metrics.csv that every run has.
# W&B's own settings, such as WANDB_PROJECT, apply where a key is null.
_target_: rbtool.WandbLogger
project: null
entity: null  # the team or the user that the project belongs to
name: null  # null is the name of the run's folder
group: null  # in a sweep, null is the name of the sweep's folder
tags: []
mode: null  # online, or offline to keep all in ./wandb for `wandb sync`

# Learns a simulator from the log, and a policy inside it; see docs/model-based.md.
_target_: rbtool.ModelBased
hidden_sizes: [128, 128]
history: null  # how many of the latest observations and actions the policy remembers
encoder: null  # a torch module of your own, before the hidden layers; see docs/new-methods.md
gamma: 0.99
caution: 1.0  # a factor on all that holds the policy back; 0 trusts the simulator everywhere
run_steps: 64  # the length of the simulated runs; train.batch_size is their number
simulator_updates: 15500  # the most that it may take, from 500 to this; it stops sooner once it no longer improves
policy_step: 0.05  # the KL divergence by which an update should move the policy, if the simulator is sure
critic_lr: 3e-3
gae_lambda: 0.9  # how far ahead an advantage looks, before the critic takes over
entropy_weight: 0.005
average_steps: 1000  # the most updates over which the policy averages its weights; 1 is none

policy: cuda  # where the policy runs and training happens
env: cpu  # where env.transforms and Brax run
storage: cpu  # where the buffer's rows are kept

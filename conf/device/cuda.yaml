policy: cuda  # where the policy runs and training happens
env: cpu
storage: cpu

# CUDA where there is a GPU, and else the CPU.
policy: auto  # where the policy runs and training happens
env: cpu
storage: cpu

_target_: rbtool.Auto
gamma: 0.99
history: null
effort: null
first_share: 0.25
finalists: 2
overreach_fine: 200.0
candidates:
  clone:
    agent: bc
    updates: 40
    hidden_sizes:
    - 8
  learner:
    agent: dqn
    updates: 100
    hidden_sizes:
    - 8
    critic_lr: 0.05

# Trains several agents, and keeps the one that the judge bounds highest; see docs/auto.md.
_target_: rbtool.Auto
gamma: 0.99  # the discount of every candidate, and of the judges
history: auto  # auto finds it from the log, for the candidates that ask; a number or null holds for all
effort: null  # a factor on all updates; null is 1 for each 10min of train.budget, from 1 to 6
first_share: 0.25  # of its updates, after which a candidate is first judged
finalists: 2  # how many candidates go on after that, besides the clone
overreach_fine: 200.0  # for a step to the logged states' edge where the reward rises; 0 if no limit lies there

# Each has an agent, its updates, and any options of that agent. null leaves a candidate out.
# They start in this order, and the earlier ones get more of a budget that is short.
candidates:
  clone: {agent: bc, updates: 3000, history: auto}
  model_based: {agent: model_based, updates: 120, history: auto}
  rebrac: {agent: rebrac, updates: 4000}
  td3_bc_bold: {agent: td3_bc, updates: 4000, reach: 0.9}
  iql: {agent: iql, updates: 3000, history: auto}
  cql: {agent: cql, updates: 2000, hidden_sizes: [64, 64], history: auto}
  cql_bold: {agent: cql, updates: 2000, hidden_sizes: [64, 64], reach: 0.8}

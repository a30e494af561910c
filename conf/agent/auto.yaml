# Trains several agents, and keeps the one that the judge bounds highest; see docs/auto.md.
_target_: rbtool.Auto
gamma: 0.99  # the discount of every candidate, and of the judges
first_share: 0.25  # of its updates, after which a candidate is first judged
finalists: 2  # how many candidates go on after that, besides the clone

# Each has an agent, its updates, and any options of that agent. null leaves a candidate out.
# They start in this order, and the earlier ones get more of a budget that is short.
candidates:
  clone: {agent: bc, updates: 3000}
  model_based: {agent: model_based, updates: 120}
  td3_bc: {agent: td3_bc, updates: 4000}
  td3_bc_bold: {agent: td3_bc, updates: 4000, reach: 0.9}
  iql: {agent: iql, updates: 3000}
  cql: {agent: cql, updates: 2000, hidden_sizes: [64, 64]}
  cql_bold: {agent: cql, updates: 2000, hidden_sizes: [64, 64], reach: 0.8}

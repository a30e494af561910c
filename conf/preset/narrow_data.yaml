# @package _global_
# For a short run on the data of one policy, which leaves most actions untried.
# What it sets for each agent is in shared/recipes/.

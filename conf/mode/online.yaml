# @package _global_
# Learn from what the agent itself collects.
mode: online

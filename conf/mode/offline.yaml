# @package _global_
# Learn from data alone.
mode: offline

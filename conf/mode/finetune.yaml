# @package _global_
# Go on from the run in init_from, with its data and fresh steps in every batch.
mode: finetune

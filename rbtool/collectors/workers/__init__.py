"""Rollouts in other processes: the orders, the processes, and the pool that runs them."""

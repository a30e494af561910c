"""Rollouts in other processes.

A schedule decides which frames to order from which worker. The pool sends the orders and handles
failures, a host such as `ProcessHost` carries the messages, and each worker runs a `WorkerLoop`.
"""

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
"""A worker's environment variables. They are here since they must be set before torch loads."""

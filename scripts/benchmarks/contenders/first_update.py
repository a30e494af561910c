"""A logger that ends the process at its first row, to time a command up to one update."""

import os


class Exit:
    def log(self, step: int, metrics: object) -> None:
        os._exit(0)

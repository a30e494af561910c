"""rbtool's updates per second, and those of their matrix products alone."""

import json
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rbtool
from rbtool.models.products import ONEDNN_LINEAR
from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.timing import calls_per_second

_aten = torch.ops.aten
_CYCLE = 2
"""TD3's updates repeat after so many."""


class Products(TorchDispatchMode):
    """Keeps each matrix product that runs, as a call without its bias or any copy."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._results: dict[Any, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm):
            product = torch.mm if result.ndim == 2 else torch.bmm
            # Operands of one shape are shared, so the floor is as kind to the cache as can be.
            first, second, out = (self._like(*pair) for pair in enumerate([*args[-2:], result]))
            self.calls.append(partial(product, first, second, out=out))
        elif func.overloadpacket is ONEDNN_LINEAR:
            # It would copy a transposed first operand, and it always makes a new result.
            first, second = self._like(0, args[0].contiguous()), self._like(1, args[1])
            self.calls.append(partial(func, first, second, None, *args[3:]))
        return result

    def repeat(self) -> None:
        for call in self.calls:
            call()

    def _like(self, role: int, tensor: torch.Tensor) -> torch.Tensor:
        key = role, tensor.shape, tensor.stride(), tensor.dtype
        return self._results.setdefault(key, tensor.detach().clone())


def make_agent(row: work.Row, width: int, precision: str = "float32", **options: Any) -> Any:
    task = work.rbtool_task(row.discrete, precision)
    options = work.rbtool_options(*row) | {"hidden_sizes": [width, width]} | options
    return getattr(rbtool, row.agent)(task, **options)


def recorded_update(row: work.Row, *args: Any, **options: Any) -> Callable[[], object]:
    agent, batches = make_agent(row, *args, **options), cycle(work.tensordict_batches(row.discrete))
    for _ in range(5 * _CYCLE):  # By then each kind of update has been recorded.
        agent.update(next(batches))
    return lambda: agent.update(next(batches))


def update_rate(row: work.Row, *args: Any, **options: Any) -> float:
    return calls_per_second(recorded_update(row, *args, **options))


def floor_rate(row: work.Row, width: int) -> float:
    update = recorded_update(row, width)  # A replay has no product whose result goes unused.
    with Products() as products:
        for _ in range(_CYCLE):
            update()
    with torch.inference_mode():
        return _CYCLE * calls_per_second(products.repeat)


def main() -> None:
    rates = {}
    for name, row in work.ROWS.items():
        rates[f"{name} {work.WIDE}"] = update_rate(row, work.WIDE)
        rates[f"{name} floor"] = floor_rate(row, work.WIDE)
    for name in work.AGAINST_D3RLPY:
        rates[f"{name} {work.NARROW}"] = update_rate(work.ROWS[name], work.NARROW)
    cql = work.ROWS[work.CONTINUOUS_CQL]
    rates["exact"] = update_rate(cql, work.WIDE, penalty_gradient="exact")
    if make_agent(cql, work.WIDE, "auto").precision == "bfloat16":
        rates["bfloat16"] = update_rate(cql, work.WIDE, "bfloat16")
    print(json.dumps(rates))


if __name__ == "__main__":
    main()

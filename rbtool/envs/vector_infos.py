"""The info of a vector environment, which holds an array for each key."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rbtool.envs.base import Info


def member_info(info: Info, number: int) -> Info:
    """One environment's share of a vector's info, where "_key" masks "key"."""
    return {
        name: member_info(values, number) if isinstance(values, dict) else values[number]
        for name, values in info.items()
        if not (name.startswith("_") and name[1:] in info)
        and (f"_{name}" not in info or info[f"_{name}"][number])
    }


def keep_info_values(env: Any) -> None:
    """Gymnasium casts every member's value to the dtype of the first's, so that 1.5 becomes 1."""
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and hasattr(inner, "_add_info"):
        vars(inner)["_add_info"] = partial(_add_to_wider_arrays, inner._add_info)


def _add_to_wider_arrays(add: Any, arrays: dict[str, Any], info: Info, number: int) -> Any:
    for name, value in info.items():
        array = arrays.get(name)
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            continue
        if isinstance(value, int | float | np.number | np.bool_ | np.ndarray):
            dtype = np.result_type(array.dtype, np.asarray(value).dtype)
            arrays[name] = array.astype(dtype, copy=False)
        elif array.ndim == 1:
            arrays[name] = array.astype(object)
    return add(arrays, info, number)

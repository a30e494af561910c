"""Where each entry of a TorchRL storage goes in the step layout."""

from collections.abc import Callable

from rbtool.data.dataset import Problem
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    END_KEYS,
    EPISODE_ID,
    EPISODE_ID_KEYS,
    OBSERVATION,
    Key,
    dotted,
    is_under,
)
from rbtool.formats.common.columns import Layout
from rbtool.formats.common.notes import skipped_fields
from rbtool.wording import quoted_list

_SINGLE_TENSOR: Key = ("_-single-tensor-_",)
_PIXELS = "pixels"
_NEVER_OBSERVED = {
    *ACTION,
    *ACTION_MASK,
    *(key[-1] for key in END_KEYS),
    *("collector", "episode_reward", "is_init", "reward", "state_value", "step_count"),
    *("recurrent_state", "recurrent_state_c", "recurrent_state_h", "traj_count"),
}


def step_keys(layout: Layout, note: Callable[[Problem], None]) -> dict[Key, Key]:
    """The new key of each entry that is kept."""
    bookkeeping: list[Key] = [("index",), ("index_generation",)]
    if any(key in layout for key in END_KEYS):
        # These describe the state before acting, and are normally all false.
        bookkeeping += [key[1:] for key in END_KEYS]
    if dropped := [dotted(key) for key in bookkeeping if key in layout]:
        note(skipped_fields(dropped, "TorchRL's own bookkeeping", "skipped_bookkeeping"))

    keys = {key: key for key in layout if key not in bookkeeping} | _observation_keys(layout, note)
    if _SINGLE_TENSOR in keys:
        keys[_SINGLE_TENSOR] = ("data",)
    for key in EPISODE_ID_KEYS:
        if key in layout and layout[key][0].kind in "iu" and layout[key][1] in ((), (1,)):
            return keys | {key: EPISODE_ID}
    return keys


def _observation_keys(layout: Layout, note: Callable[[Problem], None]) -> dict[Key, Key]:
    """TorchRL spreads what an environment observes over the root, and repeats it under `next`."""
    repeated = (key[0] for key in layout if ("next", *key) in layout)
    names = [name for name in dict.fromkeys(repeated) if name not in _NEVER_OBSERVED]
    if any(is_under(key, OBSERVATION) for key in layout):
        if others := [name for name in names if (name,) != OBSERVATION]:
            message = (
                f"The environment may also have observed {quoted_list(others)}. They were kept as "
                "fields of their own, which a policy does not see."
            )
            note(Problem("inferred_observation", "info", message))
        return {}

    if not names and any(key[0] == _PIXELS for key in layout):
        names = [_PIXELS]
    if names:
        message = f"There is no 'observation', so it was taken from {quoted_list(names)}."
        note(Problem("inferred_observation", "info", message))
    moved = {
        key: OBSERVATION + (key if len(names) > 1 else key[1:]) for key in layout if key[0] in names
    }
    return moved | {
        ("next", *old): ("next", *new) for old, new in moved.items() if ("next", *old) in layout
    }

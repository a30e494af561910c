"""A log's rewards, from the schema's formula."""

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.arranging import Arrangement
from rbtool.logs.formula import Formula
from rbtool.logs.records import Records
from rbtool.logs.row_arrays import build
from rbtool.wording import shown


def compute_rewards(formula: Formula, records: Records, arrangement: Arrangement) -> Array:
    """By position on the timeline."""

    def part(block: slice) -> Array:
        positions = np.arange(block.start, block.stop)
        rows = arrangement.records_at(positions)
        following = arrangement.records_after(positions)
        values = {
            term: records.arrays["terms"][following if term.is_next else rows, place]
            for place, term in enumerate(formula.terms)
        }
        with np.errstate(over="ignore"):
            rewards = formula.compute(values, len(rows)).astype(np.float32)
        if (wrong := ~np.isfinite(rewards) & arrangement.timeline.kept[block]).any():
            raise InputError(
                f"{records.place(int(rows[wrong.argmax()]))}: the reward {shown(formula.text)} is "
                f"{rewards[wrong.argmax()]}. Guard its divisions, roots and logarithms with max "
                "or where."
            )
        return rewards

    return build(len(records), part, 128)

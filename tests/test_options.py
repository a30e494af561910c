"""The one validator behind arguments, configs and schemas."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest

from rbtool import InputError
from rbtool.options import Count, Fraction, Options, Positive, Range, check, checked


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (1e6, Count, 1_000_000),
        (np.int64(3), int, 3),
        (np.float32(0.5), Fraction, 0.5),
        (1, float, 1.0),
        (2.0, int | float, 2.0),
        (2, float | int, 2),
        (np.True_, bool, True),
        ([64, 64.0], tuple[Count, ...], (64, 64)),
        ("auto", Positive | Literal["auto"], "auto"),
        ("a/b", Path | None, Path("a/b")),
    ],
)
def test_a_value_is_given_back_as_its_type(value, annotation, expected):
    result = check("x", value, annotation)
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        (0, Count, "x must be a whole number of at least 1, not 0."),
        (True, int, "x must be a whole number, not True."),
        (1.5, int | None, "x must be a whole number, not 1.5."),
        ("0.9", Fraction, "x must be a number from 0 to 1, not '0.9'."),
        (float("inf"), Positive, "x must be a number above 0, not inf."),
        (None, float, "x must be a number, not null."),
        (1, bool, "x must be true or false, not 1."),
        (11, Annotated[int, Range(1, 10)], "x must be a whole number from 1 to 10, not 11."),
        ("c", Literal["a", "b"], "x must be a or b, not 'c'."),
        (-1, Positive | Literal["auto"], "x must be a number above 0 or auto, not -1."),
        (64, Sequence[Count], "x must be a list, not 64."),
        ([64, 0], str | list[Count], "x.1 must be a whole number of at least 1, not 0."),
    ],
)
def test_a_bad_value_is_refused_by_name(value, annotation, message):
    with pytest.raises(InputError) as refusal:
        check("x", value, annotation)
    assert str(refusal.value) == str(pickle.loads(pickle.dumps(refusal.value))) == message


@dataclass(frozen=True, kw_only=True)
class Loop(Options):
    steps: Count
    gamma: Fraction = 0.99


@dataclass(frozen=True, kw_only=True)
class Job(Options):
    loop: Loop | str | None = None


def test_sections_become_options():
    assert Job.from_keys({"loop": {"steps": 1e3}}) == Job(loop=Loop(steps=1000))


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        ({"steps": 1, "gama": 0}, "loop.gama is not a known key. Did you mean 'gamma'?"),
        ({}, "loop.steps is required."),
        ({"steps": 1, "gamma": 2}, "loop.gamma must be a number from 0 to 1, not 2."),
        (3, "loop must be a set of keys or text, not 3."),
    ],
)
def test_a_fault_in_a_section_is_named_by_its_path(loop, message):
    with pytest.raises(InputError) as refusal:
        Job.from_keys({"loop": loop})
    assert str(refusal.value) == message


def test_a_checked_function_gets_checked_arguments():
    @checked
    def sample(size: Count, source: object, *rest, share: Fraction | None = None):
        return size, source, rest, share

    assert sample(2.0, "any", 1, share=1) == (2, "any", (1,), 1.0)
    with pytest.raises(InputError, match="size must be a whole number"):
        sample(0, None)
    with pytest.raises(InputError, match="share must be a number from 0 to 1"):
        sample(1, None, share=2)


def test_a_count_that_no_array_could_index_is_refused():
    with pytest.raises(InputError, match=r"max_size must be a whole number below 2\*\*63"):
        check("max_size", 2**63, Count)

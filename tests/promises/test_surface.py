"""A program that follows a release's docs keeps working, or the changelog says how to mend it."""

import pytest

from tests.promises.surface import MEMBERS, current, lacking, pinned, python_facts


@pytest.fixture(scope="module")
def surface():
    return current()


def test_nothing_that_was_promised_goes_unnoticed(surface):
    assert lacking(surface, pinned()) == {}, (
        "If users gain by this break, give its upgrade step in CHANGELOG.md, and then run "
        "python -m tests.promises.surface"
    )


def test_whatever_is_new_is_pinned(surface):
    assert lacking(pinned(), surface) == {}, "To promise it, run python -m tests.promises.surface"


def test_the_members_that_are_listed_exist(surface):
    listed = {name: {f".{one}" for one in members.split()} for name, members in MEMBERS.items()}
    assert lacking(surface, listed) == {}


def test_a_new_required_argument_or_another_order_counts_as_a_break(monkeypatch):
    monkeypatch.setattr("rbtool.load_policy", lambda checkpoint, path: None)
    facts = {fact for name, fact in python_facts() if name == "load_policy()"}
    assert pinned()["load_policy()"] - facts == {
        *("1. path", "2. checkpoint", "checkpoint=None", "trust=False", "requires path")
    }

"""Scripts rely on the kinds of problems, so the docs list exactly those that exist."""

import re

from tests.analysis.support import documented_kinds
from tests.helpers import ROOT

# The ways in which the source spells a kind.
SPELLINGS = (
    r'Problem\(\s*"(\w+)"',
    r'\bkind(?:: str = |=|, rule = )"(?!stable)(\w+)"',
    r'kind, rule = [^"\n]+"(\w+)"',
    r'skipped_fields\([^()]*(?:\([^()]*\)[^()]*)*, "(skipped_\w+)"',
    r'MISPLACED_FLAGS, RESET_ROWS = "(\w+)"',
    r'MISPLACED_FLAGS, RESET_ROWS = "\w+", "(\w+)"',
)


def test_the_docs_list_every_kind():
    files = [
        file for name in ("formats", "analysis") for file in (ROOT / "rbtool" / name).rglob("*.py")
    ]
    source = "\n".join(file.read_text("utf-8") for file in files)
    kinds = {kind for spelling in SPELLINGS for kind in re.findall(spelling, source)}
    assert kinds == documented_kinds()

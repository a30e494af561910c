"""Scripts rely on the kinds of problems, so the docs list exactly those that exist."""

import re

from tests.analysis.support import documented_kinds
from tests.helpers import ROOT


def test_the_docs_list_every_kind():
    packages = [ROOT / "rbtool" / name for name in ("analysis", "formats", "logs")]
    files = [ROOT / "rbtool/sources.py", *(file for one in packages for file in one.rglob("*.py"))]
    source = "\n".join(file.read_text("utf-8") for file in files)
    reported = set(re.findall(r'(?:Problem\(\s*|\bkind(?:: str = |=))"(?!stable)(\w+)"', source))
    assert reported - documented_kinds() == set()
    assert {kind for kind in documented_kinds() if f'"{kind}"' not in source} == set()

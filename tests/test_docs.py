"""The README and docs/, as they are written. docs/development.md says how examples are run."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.helpers import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {
    "brax.md": ["brax"],
    "deploying.md": ["pyarrow", "pandas", "onnxscript", "onnxruntime"],
    "exporting.md": ["onnxscript", "onnxruntime"],
    "interchange.md": ["torchrl"],
    "large-data.md": ["ale_py", "cv2", "zstandard"],
    "logs.md": ["pyarrow", "pandas"],
    "plant-files.md": ["pyarrow", "pandas"],
    "tutorial-log.md": ["pyarrow", "onnxscript", "onnxruntime"],
}
MARKS = {"brax.md": "brax", "clusters.md": "ray", "remote-buffers.md": "ray"}

# The whole of agent=auto would take two minutes for each page.
FEWER_CANDIDATES = " ".join(
    f"agent.candidates.{name}=null" for name in ("rebrac", "td3_bc_bold", "iql", "cql", "cql_bold")
)
SHORTER_AUTO = f"train agent=auto {FEWER_CANDIDATES} agent.candidates.model_based.updates=30"

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
_FILE_NAME = re.compile(r"# ([\w/]+\.(?:py|yaml))\n")
_QUOTED = re.compile(r"""'[^']*'|"[^"$]*\"""")
_STARTS_RAY = re.compile(r"collector=ray|num_shards|RayCollector|Remote\w*Buffer|\bray\b")


class Block(NamedTuple):
    language: str
    text: str
    line: int

    @property
    def file(self):
        named = _FILE_NAME.match(self.text)
        return Path(named[1]) if named else None

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.file


def blocks(page):
    text = page.read_text()
    return [
        Block(found[1], found[2], text.count("\n", 0, found.start(2)))
        for found in _FENCE.finditer(text)
    ]


def prose(page):
    return _FENCE.sub("", page.read_text())


def links(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code) if "://" not in link]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_command(line, cli):
    """Its standard output. One that needs no shell is spared the seconds of importing torch."""
    line = line.replace("train agent=auto", SHORTER_AUTO)
    if line.startswith("rbtool ") and not re.search(r"[|&;<>*$#]", _QUOTED.sub("", line)):
        outcome = cli.run(line.removeprefix("rbtool "))
        code, out, err = outcome.code, outcome.out, outcome.err
    else:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", line],
            capture_output=True,
            text=True,
            env={**os.environ, "PATH": path},
        )
        code, out, err = done.returncode, done.stdout, done.stderr
    assert code == 0, f"{line}\n{err}"
    return out


def run_python(page, block, names):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * block.line + block.text, page, "exec"), names)


def check_readme(printed):
    """The first job learns to balance the pole, from data whose episodes last about 22 steps."""
    assert float(re.findall(r"Policy's return +mean ([\d.]+)", printed)[0]) > 400


def check_log_tutorial(printed):
    """The verdicts agree with the plant, and `evaluate` repeats the one that ended training."""
    assert re.findall(r"Verdict: the policy is (\w+)", printed) == ["better", "better"]
    (interval,) = re.findall(r"Improvement +\S+ \((\S+) to (\S+)\)", printed)
    assert re.findall(r"improvement of \w+ is \S+ \((\S+) to (\S+)\)", printed) == [interval]
    (truth,) = re.findall(r", improvement (\S+)", printed)
    assert float(interval[0]) < float(truth) < float(interval[1])
    ((own, logged),) = re.findall(r"policy (\S+)%, logged controller (\S+)%", printed)
    assert float(own) < float(logged)


CHECKS = {"README.md": check_readme, "tutorial-log.md": check_log_tutorial}


def case(page):
    marks = [getattr(pytest.mark, MARKS[page.name])] if page.name in MARKS else []
    return pytest.param(page, id=page.stem, marks=marks)


@pytest.fixture
def folder(cli):
    """The working folder, with the one script that pages use. Its modules are forgotten after."""
    here = Path.cwd()
    (here / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/plant.py", here / "scripts")
    yield here
    for file in here.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [case(page) for page in PAGES if any(block.runs for block in blocks(page))]
)
def test_the_examples_run(page, folder, cli, request):
    for package in NEEDS.get(page.name, ()):
        pytest.importorskip(package)
    code = "".join(block.text for block in blocks(page) if block.runs)
    assert "address" not in code, "An example that joins a cluster belongs in a text block."
    if MARKS.get(page.name) == "ray":
        request.getfixturevalue("local_ray")
    else:
        assert not _STARTS_RAY.search(code), "A page that starts Ray needs that mark in MARKS."

    printed, names = [], {"__name__": "__main__"}
    for block in blocks(page):
        if block.file:
            (folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (folder / block.file).write_text(block.text)
            importlib.invalidate_caches()
        elif block.language == "python":
            run_python(page, block, names)
        elif block.language == "sh":
            lines = block.text.replace("\\\n", "").splitlines()
            printed += [run_command(line, cli) for line in lines if line]
    if page.name in CHECKS:
        CHECKS[page.name]("".join(printed))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_anchors_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_page_is_in_the_table_of_the_readme():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[^)#]+)\) \|", README.read_text(), re.M)
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_the_pages_that_the_source_names_exist():
    sources = [*(ROOT / "rbtool").rglob("*.py"), *(ROOT / "conf").rglob("*.yaml")]
    named = {name for file in sources for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert {ROOT / name for name in named} <= set(PAGES)
    assert {*NEEDS, *MARKS, *CHECKS} <= {page.name for page in PAGES}

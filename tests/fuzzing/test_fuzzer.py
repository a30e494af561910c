"""A seeded part of scripts/fuzz, and the proof that it would notice a fault."""

import os
import signal
import subprocess
import sys

import pytest

from rbtool import InputError
from scripts.fuzzing import runner
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "count"),
    [
        pytest.param("buffer ensemble policy table schema", 10, id="few"),
        pytest.param("buffer ensemble policy table schema", 150, marks=pytest.mark.campaign),
        pytest.param("checkpoint run", 40, marks=pytest.mark.campaign),
    ],
)
def test_seeded_cases_end_well(targets, count):
    for module in ("pyarrow", "pandas", "zstandard"):
        pytest.importorskip(module)
    command = [sys.executable, "-m", "scripts.fuzzing", *targets.split(), "--count", str(count)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f" | {count} | ") >= len(targets.split())


class Faulty:
    def samples(self, folder):
        folder.mkdir(parents=True)
        return [folder]

    def change(self, case):
        case.changed(f"number {case.random.random()}", is_content_known=False)

    def use(self, case):
        with case.using("use"):
            match None if case.is_content_known else case.result.number:
                case 0:
                    raise InputError("Refused.")
                case 1:
                    raise KeyError("a bug")
                case 2:
                    case.require(False, "Other rows.")
                case 3:
                    bytearray(2 * runner.MEMORY_BYTES)
                case 4:
                    os.kill(os.getpid(), signal.SIGKILL)
                case 5:
                    while True:
                        pass
                case 6:
                    case.require(True, "Other rows.")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_each_kind_of_fault_is_noticed_and_can_be_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "CPU_SECONDS", 0.5)
    results = runner.run_cases(Faulty(), tmp_path / "all", 0, range(8))
    assert [result.outcome for result in results] == ["Refused", *["Faults"] * 5, "Right", "Read"]
    assert [result.faults[0].message.partition(":")[0] for result in results[1:6]] == [
        *("KeyError", "WrongDataError", "MemoryError"),
        *("The process died.", "It ran out of time."),
    ]
    (again,) = runner.run_cases(Faulty(), tmp_path / "one", 0, range(6, 7))
    assert again.change == results[6].change != results[7].change

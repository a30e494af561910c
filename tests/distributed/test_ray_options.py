"""What needs no running Ray."""

import pickle
import sys
from pathlib import Path

import pytest

from rbtool import InputError, RayCollector
from rbtool.distributed.worker import Surroundings
from tests.helpers import Counter, run_python


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_buffers": True}, "use_buffers is shared memory"),
        ({"preemptive_threshold": 0.5}, "preemptive_threshold is for .* Set sync"),
        ({"cat_results": 0}, "cat_results is for"),
        ({"num_workers": 1, "num_collectors": 2}, "Keep one"),
        ({"update_after_each_batch": True}, "Did you mean 'update_at_each_batch'"),
        ({"remote_configs": {"num_cpu": 1}}, "Did you mean 'num_cpus'"),
        ({"remote_configs": {"num_cpus": -1}}, "remote_configs.num_cpus must be"),
        ({"remote_configs": {"resources": 1}}, "resources must be a set of keys"),
        ({"remote_configs": [{}, {}]}, "lists 2 for 1 workers"),
        ({"remote_configs": 2}, "remote_configs must be a set of keys"),
    ],
)
def test_bad_options_are_refused_before_ray_is_needed(options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=message):
        RayCollector([Counter], frames_per_batch=1, **options)


ON_ANOTHER_MACHINE = """
import pickle, sys
pickle.load(open(sys.argv[1], "rb")).adopt(())
import plant.motors.small
print(plant.motors.small.POWER)
"""


@pytest.mark.slow
def test_the_users_modules_reach_a_machine_that_lacks_them(tmp_path, monkeypatch):
    work = tmp_path / "work"
    (work / "plant/motors").mkdir(parents=True)
    (work / "plant/motors/__init__.py").write_text("BASE = 4")
    (work / "plant/motors/small.py").write_text("from . import BASE\nPOWER = BASE + 1")
    with monkeypatch.context() as inside:
        inside.chdir(work)
        inside.syspath_prepend(work)
        __import__("plant.motors.small")
        surroundings = Surroundings.of_this_process(with_variables=False)
    for name in surroundings.modules:
        del sys.modules[name]
    work.rename(tmp_path / "gone")
    Path(tmp_path, "sent").write_bytes(pickle.dumps(surroundings))
    assert run_python(ON_ANOTHER_MACHINE, tmp_path / "sent") == "5\n"

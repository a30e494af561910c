import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from rbtool.interrupts import STOP_SIGNALS
from rbtool.models import products
from tests.helpers import Cli, hasty_judging_settings
from tests.pretend_ray import pretend_ray  # noqa: F401
from tests.ray_fixtures import local_ray, skip_unless_ray_may_start, two_nodes  # noqa: F401


def pytest_configure():
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("ray"):
        skip_unless_ray_may_start()


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """TorchRL's memmap storage installs handlers that would end the run in a later test."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def datasets():
    """The folder of published datasets that the tests check rbtool against."""
    folder = os.environ.get("RBTOOL_DATASETS")
    if not folder:
        pytest.skip("RBTOOL_DATASETS is not set")
    return Path(folder)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    return Cli(capsys)


@pytest.fixture
def hasty_judging(monkeypatch):
    """Cuts fitting short, for tests that are not about an estimate's accuracy."""
    for name, value in hasty_judging_settings().items():
        monkeypatch.setattr(name, value)


@pytest.fixture
def no_curves(monkeypatch):
    """Leaves out a run's picture, which takes longer than a small run itself."""
    monkeypatch.setattr("rbtool.training.run.draw_curves", lambda *_: None)


@pytest.fixture
def onednn_for_every_product(monkeypatch):
    """Take the path of large products on AMD's processors, whatever the size and the processor."""
    if products.ONEDNN_LINEAR is None:
        pytest.skip("This build of torch has no oneDNN.")
    monkeypatch.setattr(products, "_IS_ONEDNN_FASTER", True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "_ROUND_SIDE", 1)

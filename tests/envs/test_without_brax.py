import sys

import pytest

from rbtool import BraxEnv, InputError
from tests.helpers import run_python


def test_the_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "brax", None)
    assert 'pip install ".[brax]"' in cli.refused("collect env=brax")
    with pytest.raises(InputError, match="needs the brax extra"):
        BraxEnv("ant")


@pytest.mark.slow
def test_nothing_imports_jax_until_an_environment_is_made():
    code = "import sys; from rbtool import BraxEnv, collect, train; print('jax' in sys.modules)"
    assert run_python(code).strip() == "False"

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.interchange,
    pytest.mark.skipif(not find_spec("torchrl"), reason="needs the interchange extra"),
]


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
def test_torchrls_sac_runs_on_our_buffers_with_only_its_imports_changed(kind, monkeypatch, capsys):
    program = Path(__file__).with_name("torchrl_sac.py").read_text()
    program = program.replace(
        "from torchrl.data.replay_buffers import", "from rbtool.compat import"
    )
    program = program.replace("from torchrl.data import", "from rbtool import")
    monkeypatch.setattr("sys.argv", ["torchrl_sac.py", kind])
    exec(program, {"__name__": "__main__"})
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["module"], result["rows"]) == ("rbtool.compat", 300)
    assert np.mean(result["losses"][-10:]) < np.mean(result["losses"][:10]) / 5
    assert (result["lowest_weight"] < 1) == (kind == "prioritized")

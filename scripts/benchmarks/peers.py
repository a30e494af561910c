"""The libraries that rbtool is compared with, each installed in an environment of its own."""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TORCH = "torch==2.13.0"
MUJOCO = ["gymnasium[mujoco]==1.4.0", "mujoco==4.2.0"]
# Each list starts with what is installed first, so that nothing else picks its version.
REQUIREMENTS = {
    "d3rlpy": [TORCH, "d3rlpy==2.8.1"],
    "torchrl": [TORCH, "torchrl==0.15.0", "tensordict==0.15.7", "zstandard==0.26.0", *MUJOCO],
    # TorchRL's prioritized sampler loads only on the torch that it was built against.
    "torchrl-buffers": ["torch==2.14.1", "torchrl==0.14.1"],
    "sb3": [TORCH, "stable-baselines3==2.9.0"],
    "cpprb": ["numpy==2.4.6", "cpprb==11.0.0"],
}


def python_for(library: str) -> Path:
    """The interpreter that has `library`. A peer is installed under .peers/ at first need."""
    if library == "rbtool":
        return Path(sys.executable)
    folder = ROOT / ".peers" / library
    python = folder / "bin" / "python"
    first, *rest = REQUIREMENTS[library]
    wanted = "\n".join([first, *rest])
    # Written last, so that an interrupted or outdated install is done again.
    receipt = folder / "installed.txt"
    if not receipt.is_file() or receipt.read_text() != wanted:
        print(f"Installing {library} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, with_pip=True)
        constraints = folder / "constraints.txt"
        constraints.write_text(first)
        _pip_install(python, first)
        _pip_install(python, "--constraint", str(constraints), *rest)
        receipt.write_text(wanted)
    return python


def _pip_install(python: Path, *arguments: str) -> None:
    command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    subprocess.run(command, check=True, stdout=sys.stderr)

"""Seeds for whatever is given none, and a random state's saved form."""

import json
from typing import Any

import numpy as np
import torch

from rbtool.data.damage import decoding


def draw_seed(generator: torch.Generator | None = None) -> int:
    """By default from torch's own, so that `torch.manual_seed` governs whatever has no seed."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


def rng_to_text(rng: np.random.Generator) -> str:
    """As text, since many JSON readers cannot hold 128-bit integers."""
    return json.dumps(rng.bit_generator.state)


def rng_from_text(rng: np.random.Generator, text: Any) -> None:
    with decoding("the sampler's random state"):
        rng.bit_generator.state = json.loads(text)

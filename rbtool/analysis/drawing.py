"""How the plots of all pages are drawn. This imports Matplotlib, so import it only for a page."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from rbtool.wording import printable

_STYLE: Any = {
    "text.parse_math": False,  # Names come from the file.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
}


@contextmanager
def page_style() -> Iterator[None]:
    """Figures must be both made and rendered inside this."""
    with rc_context(_STYLE), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        yield


def as_svg(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="svg", dpi=150, metadata={"Date": None})
    return content.getvalue()


def short_names(names: Sequence[str], most: int = 28) -> list[str]:
    """Fit names into a plot. A long one loses its middle, since like names differ at their ends."""
    tail = (most - 1) // 2
    return [
        name if len(name) <= most else f"{name[: most - 1 - tail]}…{name[-tail:]}"
        for name in map(printable, names)
    ]

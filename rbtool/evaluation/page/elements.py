"""The small parts from which the page's sections are built: captions, legends and tables."""

import re
from collections.abc import Iterable, Mapping, Sequence

from rbtool.analysis.markup import Content, Markup, picture, table, tag
from rbtool.data.steps import Array
from rbtool.evaluation.page.charts import DASHED
from rbtool.evaluation.phrases import numbers_to
from rbtool.wording import counted

_OPEN_ROWS = 8


def figure(name: str, title: str, svg: bytes) -> Markup:
    caption = tag("figcaption", tag("b", name), f" · {title}")
    return tag("figure", caption, picture(f"{name}, {title}", svg))


def row_of_charts(name: str, charts: Mapping[str, bytes]) -> Markup:
    return tag("div.charts", (figure(name, title, svg) for title, svg in charts.items()))


def legend(*entries: tuple[str, str] | str | None) -> Markup:
    """Return a row of entries, each a colour with its name, or only words."""
    keys = (key(*one) if isinstance(one, tuple) else tag("span", one) for one in entries if one)
    return tag("p.legend", keys)


def key(colour: str, name: str) -> Markup:
    mark = "i.key.dashed" if colour == DASHED else "i.key"
    return tag("span", tag(mark, style=f"border-color: {colour}"), name)


def unbroken(content: Content) -> Content:
    """Keep a browser from breaking a line inside a number such as 1e-9."""
    if not isinstance(content, str) or isinstance(content, Markup):
        return content
    parts = re.split(r"(-?[\d.]+e-\d+)", content)
    return [tag("span.whole", part) if n % 2 else part for n, part in enumerate(parts)]


def number_table(
    rows: Iterable[Sequence[Content]], header: Sequence[str], kind: str = "figures"
) -> Markup:
    return table(kind, ([unbroken(cell) for cell in row] for row in rows), header)


def long_table(rows: Sequence[Sequence[str]], header: Sequence[str]) -> Content:
    """Return a table with a row for each column of the log. All but the first few fold away."""
    first, rest = number_table(rows[:_OPEN_ROWS], header), rows[_OPEN_ROWS:]
    if not rest:
        return first
    summary = tag("summary", counted(len(rest), "more column"))
    return first, tag("details", summary, number_table(rest, header))


def ranges(*pairs: Sequence[float] | Array) -> list[str]:
    """Format pairs of ends alike, with the digits that the narrowest pair needs, within reason."""
    widths, ends = [high - low for low, high in pairs], [float(x) for one in pairs for x in one]
    step = max(min(widths) / 30, max(widths) / 1000)
    texts = numbers_to(max(step, 1) if all(end.is_integer() for end in ends) else step, ends)
    return [f"{low} to {high}" for low, high in zip(texts[::2], texts[1::2], strict=True)]


def three_digits(*values: float) -> list[str]:
    """Format values alike, with three digits of the largest."""
    return numbers_to(max(map(abs, values)) / 100, values)

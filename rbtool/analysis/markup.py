"""What all of rbtool's web pages share: their elements, their frame, and the guard of their file.

A page has no scripts and fetches nothing. Names and messages may come from a user's file, so every
string is escaped, unless it is `Markup` that this file has made.
"""

import base64
import html
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from rbtool.data.files import require_replaceable, write_output
from rbtool.formats.files import first_bytes
from rbtool.wording import printable

Content: TypeAlias = str | Iterable["Content"] | None
"""Text, markup, nothing, or any number of those in a row."""

_MARK = '<meta name="generator" content="rbtool">'
"""Every page has this near its start, so that a later one knows that it may replace it."""
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff; max-width: 1080px;
       margin: 1.5em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.4em; margin-bottom: .5em } h1 small { color: #667; font-weight: 400 }
h2 { font-size: 1.05em; margin: 1.3em 0 .4em; border-bottom: 1px solid #dde }
table { border-collapse: collapse } td, th { padding: .1em 1.3em .1em 0; text-align: left }
.facts td:first-child { color: #667; white-space: nowrap; vertical-align: top }
.problem { margin: .4em 0; padding: .35em .7em; border-left: 4px solid #9ab; background: #f3f5f8 }
.warning { border-color: #e0a020; background: #fdf6e6 }
.error { border-color: #d1403d; background: #fdeceb }
.problem small, .aside { color: #667 } img { width: 100% }
"""


class Markup(str):
    """HTML that goes into a page as it is."""


def join(*contents: Content) -> Markup:
    """Put contents in a row, escaping those that are text."""
    parts: list[str] = []
    for content in contents:
        if isinstance(content, str):
            parts.append(content if isinstance(content, Markup) else _escape(content))
        elif content is not None:
            parts.append(join(*content))
    return Markup("".join(parts))


def tag(name: str, *contents: Content, **attributes: object) -> Markup:
    """Return an element. Classes follow its name after dots, as in `p.aside`."""
    name, *classes = name.split(".")
    given = ({"class": " ".join(classes)} if classes else {}) | attributes
    written = "".join(f' {key}="{_escape(str(value))}"' for key, value in given.items())
    return Markup(f"<{name}{written}>{join(*contents)}</{name}>")


def table(kind: str, rows: Iterable[Sequence[Content]], header: Sequence[Content] = ()) -> Markup:
    head = tag("thead", tag("tr", (tag("th", cell) for cell in header))) if header else None
    body = (tag("tr", (tag("td", cell) for cell in cells)) for cells in rows)
    return tag(f"table.{kind}", head, tag("tbody", body))


def picture(description: str, svg: bytes) -> Markup:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return Markup(f'<img alt="{_escape(description)}" src="{source}">')


def with_code(message: str) -> Markup:
    """Return a message in which what stood between backticks is set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", _escape(message)))


def problem_box(severity: str, message: str, footnote: str) -> Markup:
    label, small = tag("b", f"{severity.capitalize()}."), tag("small", footnote)
    return tag(f"p.problem.{severity}", label, " ", with_code(message), " ", small)


def whole_page(title: str, style: str, body: Iterable[Content]) -> str:
    """Frame the body's parts as a page, whose own style rules follow the shared ones."""
    lines = [
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{_MARK}',
        f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{tag('title', title)}<style>{_STYLE}{style}</style></head><body>",
        *map(join, body),
        "</body></html>\n",
    ]
    return "\n".join(lines)


def require_page_file(path: Path) -> None:
    """Refuse a file that is not an earlier page, or that cannot be written, and change nothing."""
    require_replaceable(path, lambda file: _MARK.encode() in first_bytes(file, 200), "a report")


def write_page(path: Path, page: str) -> None:
    require_page_file(path)  # A file may have taken the name while the page was being made.
    write_output(path, page.encode())


def _escape(text: str) -> str:
    return html.escape(printable(text))

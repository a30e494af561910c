"""Opening a text file, whatever its encoding and whether or not it is gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import charset_normalizer

from rbtool.errors import InputError, one_line

_SAMPLE_BYTES = 64 << 10
# A header's few accents cannot tell one code page from another, so the rest take a schema key.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        try:
            is_zipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_zipped else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged: {one_line(error)}. Copy it again.") from error


def find_encoding(path: Path) -> str | None:
    """None for a file that is not text."""
    with _open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        while not sample[-4:].isascii() and len(sample) < 2 * _SAMPLE_BYTES:
            if not (more := file.read(4)):  # So as not to stop inside a character.
                break
            sample += more
    found = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0)
    readable = {name for match in found for name in match.could_be_from_charset}
    if b"\0" not in sample:
        readable &= {"utf_8", "cp1252"}
    elif (best := found.best()) and best.encoding.startswith(("utf_16", "utf_32")):
        return best.encoding
    return next((name for name in _ENCODINGS if name in readable), None)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Any line end reads as a newline."""
    with _open_bytes(path) as file:
        try:
            codec = "utf-8-sig" if encoding in ("utf_8", "utf-8") else encoding
            yield io.TextIOWrapper(file, codec)
        except UnicodeError as error:
            raise InputError(
                f"{path} is not all {encoding_name(encoding)} text. Save it as UTF-8, or name its "
                "encoding in a schema, such as `encoding: cp1252`."
            ) from error


def encoding_name(encoding: str) -> str:
    return encoding.upper().replace("_", "-")

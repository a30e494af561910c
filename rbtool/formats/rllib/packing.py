"""RLlib's packed columns: a pickle, compressed as an LZ4 frame, in base64."""

import base64
import pickle
from typing import Any

from rbtool.errors import InputError, one_line
from rbtool.formats.files import damaged
from rbtool.formats.pickles import NotPlainPickleError, load_plain

MOST_UNPACKED_BYTES = 2 << 30
_LZ4_MARK_IN_BASE64 = "BCJNG"


def is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_LZ4_MARK_IN_BASE64)


def unpack(source: object, text: str, allow_pickle: bool) -> Any:
    """Arrays and plain containers are read safely. Anything else needs `allow_pickle`."""
    try:
        content = _decompress(base64.b64decode(text))
        return load_plain(content)
    except (IndexError, ValueError) as error:
        raise damaged(source, f"a packed column cannot be read ({one_line(error)})") from error
    except NotPlainPickleError as error:
        if not allow_pickle:
            raise InputError(
                f"{source} holds a pickle of {one_line(error)}, which can run any code. If you "
                "trust it, pass --allow-pickle, or allow_pickle=True in Python."
            ) from None
    try:
        return pickle.loads(content)
    except Exception as error:  # A pickle can raise anything.
        raise InputError(
            f"A pickle in {source} cannot be loaded: {one_line(error)}. Install what it needs, or "
            "record the data again with output_compress_columns=[]."
        ) from error


def _decompress(frame: bytes) -> bytes:
    """LZ4 is short enough to decode here, so that RLlib's default output needs no extra."""
    flags = frame[4]
    has_size, has_block_checksums, has_dictionary = flags & 8, flags & 16, flags & 1
    position = 7 + 8 * bool(has_size) + 4 * bool(has_dictionary)
    output = bytearray()
    while header := int.from_bytes(_take(frame, position, 4), "little"):
        is_stored, size = divmod(header, 1 << 31)
        block = _take(frame, position + 4, size)
        position += 4 + size + 4 * bool(has_block_checksums)
        if is_stored:
            output += block
        else:
            _decode_block(block, output)
    return bytes(output)


def _decode_block(block: bytes, output: bytearray) -> None:
    """A block alternates literal bytes with copies of earlier output."""
    position = 0
    while True:
        literals, copied = divmod(block[position], 16)
        literals, position = _full_length(block, position + 1, literals)
        output += _take(block, position, literals)
        position += literals
        if position == len(block):
            return
        distance = block[position] | block[position + 1] << 8
        copied, position = _full_length(block, position + 2, copied)
        copied += 4
        if not 0 < distance <= len(output):
            raise ValueError("it copies from before its start")
        if len(output) + copied > MOST_UNPACKED_BYTES:
            raise ValueError(f"it is larger than rbtool's limit of {MOST_UNPACKED_BYTES:,} bytes")
        start = len(output) - distance
        pattern = output[start : start + copied]
        # A copy that overlaps its own output repeats it.
        output += pattern if copied <= distance else (pattern * (copied // distance + 1))[:copied]


def _full_length(block: bytes, position: int, length: int) -> tuple[int, int]:
    """A length of 15 goes on in the following bytes, up to the first that is not 255."""
    more = length == 15
    while more:
        length += block[position]
        more = block[position] == 255
        position += 1
    return length, position


def _take(content: bytes, start: int, count: int) -> bytes:
    if start + count > len(content):
        raise ValueError("it is cut short")
    return content[start : start + count]

"""Images in a user's message: generated ones, and a row's own. No image is ever fetched or read from a file."""

import base64
import hashlib
import struct
import zlib
from typing import Any

import numpy as np

SQUARE = 8  # pixels
_STARTS = {"png": b"\x89PNG", "jpeg": b"\xff\xd8\xff", "gif": b"GIF8", "webp": b"RIFF"}
PARTS = "parts"
"""While a row is counted, a message with images has its text as `content`, and all its parts under this key."""


def generated_image(key: str, width: int, height: int) -> dict[str, Any]:
    """A part of a message: a PNG of squares in random colours, which depend on the key alone."""
    columns, rows = -(-width // SQUARE), -(-height // SQUARE)
    colours = np.frombuffer(hashlib.shake_128(key.encode()).digest(rows * columns * 3), np.uint8)
    lines = np.zeros((height, 1 + 3 * width), np.uint8)
    lines[:, 0] = 2  # PNG's filter "as the line above", so that a square's further lines are zeros
    lines[::SQUARE, 0] = 0
    lines[::SQUARE, 1:] = colours.reshape(rows, columns, 3).repeat(SQUARE, axis=1)[:, :width].reshape(rows, -1)
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.data, 1),
        b"IEND",
    )
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}}


def read_image(part: Any) -> dict[str, Any] | None:
    """A part that holds an image or its URL, in any of three APIs' spellings, as Chat Completions spells it."""
    match part:
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} as fields}:
            detail = fields.get("detail")
        case {"type": "image_url" | "input_image", "image_url": str(url)}:
            detail = part.get("detail")
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            url, detail = f"data:{kind};base64,{data}", None
        case {"type": "image", "source": {"url": str(url)}} | {"type": "image", "url": str(url)}:
            detail = None
        case _:
            return None
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def as_image(value: Any) -> dict[str, Any]:
    """A table's image as a part of a message. It is a URL, or a file's bytes as the hub's data sets hold them."""
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, ("bytes", "url", "src", "path"))), "")
    if isinstance(value, bytes):
        kind = next((kind for kind, start in _STARTS.items() if value.startswith(start)), None)
        value = kind and f"data:image/{kind};base64,{base64.b64encode(value).decode()}"
    return {"type": "image_url", "image_url": {"url": str(value)}}


def count_images(messages: list[dict[str, Any]]) -> int:
    return sum(part["type"] == "image_url" for message in messages for part in message.get(PARTS, ()))


def with_parts(messages: list[dict[str, Any]], mark: str) -> list[dict[str, Any]]:
    """The messages as they are sent. `mark` goes before the first one's parts, as it does before a text."""
    sent: list[dict[str, Any]] = []
    for message in messages:
        if PARTS in message:
            parts = [*([{"type": "text", "text": mark}] if mark and not sent else []), *message[PARTS]]
            message = {name: value for name, value in message.items() if name != PARTS} | {"content": parts}
        sent.append(message)
    return sent

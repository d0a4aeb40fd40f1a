"""A limit on the size and duration of a reply. The timeout of `requests` bounds only each single read."""

import time
from collections.abc import Callable
from typing import Any

import requests
import urllib3

MOST_BYTES = 32 << 20


class EndlessReply(requests.RequestException):
    """The body was still arriving when its time was up."""


class HugeReply(EndlessReply):
    """The body passed MOST_BYTES."""


def bounded(seconds: float) -> dict[str, Callable[..., None]]:
    """The `hooks` of a request whose body must end within so long of its headers."""

    def read(reply: requests.Response, **_: Any) -> None:
        body, deadline = bytearray(), time.monotonic() + seconds
        url = reply.url.partition("?")[0]  # a query may hold a key
        with reply:
            try:
                while piece := reply.raw.read1(1 << 16, decode_content=True):
                    body += piece
                    if len(body) > MOST_BYTES:
                        raise HugeReply(f"The reply from {url} did not end within {MOST_BYTES >> 20} MiB")
                    if time.monotonic() > deadline:
                        raise EndlessReply(f"The reply from {url} did not end within {seconds:g} s")
            except urllib3.exceptions.ReadTimeoutError as error:
                raise requests.ReadTimeout from error
            except urllib3.exceptions.HTTPError as error:
                raise requests.ConnectionError from error
        reply._content = bytes(body)

    return {"response": read}

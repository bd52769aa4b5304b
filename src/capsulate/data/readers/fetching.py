"""Downloading one file from any of its addresses. A download goes on where it broke off, in a later process too."""

import hashlib
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from capsulate import console
from capsulate.files import patiently

_TIMEOUT_SECONDS = 20
_FRUITLESS_ROUNDS = 3
_CHUNK_BYTES = 2**14
# An address that has sent less than this after so many seconds gives way to a mirror, once.
_SLOW_BYTES_A_SECOND, _SECONDS_TO_JUDGE = 300_000, 15


class FetchError(Exception):
    """Its text is the cause, as a clause."""


class _UselessAddressError(FetchError):
    """Asking this address again would not help."""


def fetch(addresses: Sequence[str], checksum: str, target: Path) -> None:
    """Write `target`, which gets its name only once it has the right checksum. The caller keeps other writers out.

    The addresses take turns, until three rounds of them have brought the download no further.
    """
    partial = target.with_name(f".{target.name}.partial")
    usable = list(addresses)
    may_give_way = len(usable) > 1
    furthest = _size(partial)
    fruitless_rounds = 0
    while True:
        fruitless_rounds += 1
        for address in usable.copy():
            try:
                _complete(address, checksum, partial, may_give_way)
            except FetchError as error:
                failure = error
            else:
                patiently(lambda: partial.replace(target), seconds=30)
                return
            if isinstance(failure, _UselessAddressError):
                usable.remove(address)
            if _size(partial) > furthest:
                furthest, fruitless_rounds = _size(partial), 0
        if not usable or fruitless_rounds == _FRUITLESS_ROUNDS:
            raise failure
        may_give_way = False
        time.sleep(fruitless_rounds)


def _complete(address: str, checksum: str, partial: Path, may_give_way: bool) -> None:
    """Get the rest of the file from one address, and check the whole."""
    import requests

    start = _size(partial)
    console.notify(f"Downloading {address}" + (f", from {start / 1e6:,.1f} MB on" if start else ""))
    try:
        _receive(address, partial, may_give_way)
    except requests.RequestException as error:
        raise FetchError("the connection failed") from error
    algorithm, _, expected = checksum.rpartition(":")
    with patiently(lambda: partial.open("rb")) as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(algorithm or "sha256", usedforsecurity=False))
    if found.hexdigest() != expected:
        patiently(partial.unlink)
        # After a resumed download, the earlier bytes may be the wrong ones.
        kind = FetchError if start else _UselessAddressError
        raise kind("what arrived has the wrong checksum")


def _receive(address: str, partial: Path, may_give_way: bool) -> None:
    import requests

    start = _size(partial)
    headers = {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    began = time.monotonic()
    with requests.get(address, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        status = response.status_code
        if start and status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # Nothing is left to send.
            return
        if not response.ok:
            may_pass = status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
            kind = FetchError if may_pass else _UselessAddressError
            raise kind(f"the server answered {status}")
        if status != HTTPStatus.PARTIAL_CONTENT:  # This server sends only whole files.
            start = 0
        length = response.headers.get("Content-Length", "")
        total = start + int(length) if length.isdecimal() else 0
        with (
            console.progress("Kilobytes", total // 1024, done=start // 1024) as advance,
            patiently(lambda: partial.open("ab" if start else "wb")) as file,
        ):
            for chunk in response.iter_content(_CHUNK_BYTES):
                file.write(chunk)
                advance(len(chunk) // 1024)
                seconds = time.monotonic() - began
                is_slow = seconds > _SECONDS_TO_JUDGE and file.tell() - start < _SLOW_BYTES_A_SECOND * seconds
                if may_give_way and is_slow:
                    raise FetchError("the server is slow")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0

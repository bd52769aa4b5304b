"""Downloads from servers that break off, stall or hold something else."""

import hashlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from capsulate import CapsulateError
from capsulate.data.readers import download, fetching
from capsulate.data.readers.download import Download, provide
from capsulate.data.readers.named import NAMED

CONTENT = random.Random(0).randbytes(2**19)
PIECE = 2**16
REAL_DOWNLOADS = [file for dataset in NAMED.values() for file in dataset.downloads]  # before any fixture


class Handler(BaseHTTPRequestHandler):
    """The first folder of a path says how the server behaves."""

    def do_GET(self):
        manner = self.path.split("/")[1]
        start = 0 if manner == "whole" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((manner, start))
        content = (b"<html>" if manner == "other" else CONTENT)[start:]
        if manner.isdecimal() or not content:
            self.send_error(int(manner) if content else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[:PIECE] if manner == "breaking" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.handle_error = [], lambda *_: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(seconds / 100))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def get(server, monkeypatch):
    def get(*manners):
        first, *others = (f"http://127.0.0.1:{server.server_port}/{manner}" for manner in manners)
        monkeypatch.setitem(download.MIRRORS, first, others)
        provide([Download(f"{first}/file", f"md5:{hashlib.md5(CONTENT).hexdigest()}")], Path("home"))
        assert {path.name for path in Path("home").iterdir()} - {".lock"} == {"file"}
        return Path("home/file").read_bytes()

    return get


def test_a_download_goes_on_where_it_broke_off_for_as_long_as_it_gets_further(get, server):
    assert get("breaking") == CONTENT
    assert [start for _, start in server.requests] == list(range(0, len(CONTENT), PIECE))


@pytest.mark.parametrize("first", ["404", "503", "other"])
def test_a_mirror_stands_in(get, server, first):
    assert get(first, "good") == CONTENT
    assert server.requests == [(first, 0), ("good", 0)]


@pytest.mark.parametrize(("mirror", "start"), [("good", PIECE), ("whole", 0)])
def test_a_mirror_finishes_what_another_began(get, server, mirror, start):
    assert get("breaking", mirror) == CONTENT
    assert server.requests == [("breaking", 0), (mirror, start)]


def test_a_slow_server_gives_way_once_and_is_then_awaited(get, server, monkeypatch):
    monkeypatch.setattr(fetching, "_SECONDS_TO_JUDGE", -1)
    monkeypatch.setattr(fetching, "_SLOW_BYTES_A_SECOND", float("inf"))
    assert get("good", "404") == CONTENT
    assert [(manner, start > 0) for manner, start in server.requests] == [
        ("good", False),
        ("404", True),
        ("good", True),
    ]


def test_a_later_process_goes_on_after_an_interruption(get, server, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(time, "sleep", interrupt)
        get("breaking")
    assert get("good") == CONTENT
    assert server.requests == [("breaking", 0), ("good", PIECE)]


@pytest.mark.parametrize("left", [b"damaged", CONTENT, CONTENT + b"more"], ids=["damaged", "whole", "too long"])
def test_whatever_was_left_is_checked(get, left):
    Path("home").mkdir()
    Path("home/.file.partial").write_bytes(left)
    assert get("good") == CONTENT


def test_a_server_that_never_helps_is_asked_three_times(get, server):
    with pytest.raises(CapsulateError, match="Cannot download file: the server answered 503"):
        get("404", "503")
    assert [manner for manner, _ in server.requests] == ["404", "503", "503", "503"]


def test_two_at_once_download_it_once(get, server):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(get, ["breaking"] * 2)) == [CONTENT] * 2
    assert len(server.requests) == len(CONTENT) // PIECE


def test_every_mirror_belongs_to_a_dataset():
    assert set(download.MIRRORS) <= {file.url.rpartition("/")[0] for file in REAL_DOWNLOADS}

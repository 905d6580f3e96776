"""URLs and files are read only where the flags allow. Every host here is the test's own."""

import asyncio
import logging
import os
import threading

import pytest

from llmkit.errors import RequestError
from llmkit.frontend.images import download, sources
from llmkit.frontend.images.inputs import ImageInput
from tests.support.pictures import web_server


def read(source, domains=(), folder=None):
    return asyncio.run(sources.read_source(ImageInput(source, "it"), list(domains), folder)).data


def refusal(*arguments, **options):
    with pytest.raises(RequestError, match=r"^it ") as caught:
        read(*arguments, **options)
    assert "secret" not in str(caught.value)
    return str(caught.value)


def test_only_listed_hosts_are_asked(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    with web_server({"/a": b"other"}) as other:
        pages = {"/a": b"ours", "/near": "/a", "/far": f"http://{other.host}/a", "/loop": "/loop"}
        monkeypatch.setenv("HTTP_PROXY", f"http://{other.host}")
        with web_server(pages | {"/file": "file:///secret"}) as ours:
            base, allowed = f"http://{ours.host}", [ours.host]
            assert "--allowed-media-domains" in refusal(f"{base}/a?secret")
            assert "does not list" in refusal(f"http://{ours.host}@{other.host}/a", allowed)
            assert "user name" in refusal(f"http://me:secret@{ours.host}/a", allowed)
            assert not ours.seen
            assert read(f"{base}/near?secret", allowed) == read(f"{base}/a", ["127.0.0.1"])
            assert read(f"{base}/a", allowed) == b"ours"
            assert "redirects to '127.0.0.1'" in refusal(f"{base}/far", allowed)
            assert "not a valid http" in refusal(f"{base}/file", allowed)
            assert "over 5 times" in refusal(f"{base}/loop", allowed)
            assert "404" in refusal(f"{base}/none?secret", allowed)
        assert not other.seen
    assert "secret" not in caplog.text


def test_a_download_is_bounded_in_size_and_time(monkeypatch):
    def endless(handler):
        while True:
            handler.wfile.write(bytes(2**16))

    ended = threading.Event()
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 2**20)
    with web_server({"/endless": endless, "/silent": lambda _: ended.wait()}) as server:
        assert "larger than 1 MiB" in refusal(f"http://{server.host}/endless", [server.host])
        monkeypatch.setattr(download, "TIMEOUT", 0.05)
        assert "takes over" in refusal(f"http://{server.host}/silent", [server.host])
        ended.set()


def test_only_regular_files_in_the_folder_are_read(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "a b").write_bytes(b"inside")
    (outside := tmp_path / "open-secret").write_bytes(b"outside")
    (folder / "near").symlink_to("a b")
    (folder / "far").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "fifo")
    base = folder.as_uri()
    assert read(f"{base}/a%20b", folder=folder) == read(f"{base}/near", folder=folder) == b"inside"
    assert "--allowed-local-media-path" in refusal(f"{base}/near")
    for end in ("-secret", "/../open-secret", "/%2e%2e/open-secret", "/far", "/../missing"):
        assert "is outside" in refusal(base + end, folder=folder)
    for end in ("/loop/../up/open-secret", "/loop", "/%00", "/missing"):
        refusal(base + end, folder=folder)
    for end in ("/fifo", ""):
        assert "not a regular file" in refusal(base + end, folder=folder)


@pytest.mark.parametrize("source", [None, 5, "", "cat.png", "data:,", "data:;base64,é", "http://["])
def test_malformed_sources(source):
    refusal(source)

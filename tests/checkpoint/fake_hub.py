"""A model hub on loopback, with as much of the real one's HTTP API as a download uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "acme/tiny"

_INFO = re.compile(r"/api/models/(?P<model>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
_TREE = re.compile(r"/api/models/(?P<model>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<model>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # a branch or a commit -> (commit, {file name: content})
        self.requests = []  # (method, path)
        self.downloads = []  # file names
        self.gate_token = None  # the files, though not their list, need this token
        self.outage = None  # an HTTP status for every request, or "hang up"
        # (method, a part of the path) -> a fault for each of the next requests: a status, "hang
        # up", or "cut", which sends half of a file
        self.faults = {}
        self.shard_barrier = None  # every transfer of a weight file waits at it
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, folder, branch="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[branch] = self.revisions[commit] = (commit, files)
        return commit

    def next_fault(self, method, path):
        for (wanted, part), faults in self.faults.items():
            if faults and method == wanted and part in path:
                return faults.pop(0)
        return self.outage


def _digest(name, data):
    return (hashlib.sha256 if name.endswith((".safetensors", ".gguf")) else hashlib.sha1)(
        data
    ).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        self.fault = hub.next_fault(self.command, path)
        if self.fault == "hang up":
            return None
        if isinstance(self.fault, int):
            return self._reply(self.fault)
        asked = _INFO.fullmatch(path) or _TREE.fullmatch(path) or _FILE.fullmatch(path)
        if not asked or asked["model"] != MODEL:
            return self._refuse(404, "RepoNotFound")
        revision = unquote(asked["revision"] or "main")
        if revision not in hub.revisions:
            return self._refuse(404, "RevisionNotFound")
        commit, files = hub.revisions[revision]
        if asked.re is _FILE:
            return self._send_file(commit, files, unquote(asked["name"]))
        if asked.re is _TREE:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(name, data)}
                for name, data in files.items()
            ]
            return self._reply(200, json.dumps(tree).encode())
        info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._reply(200, json.dumps(info).encode())

    do_HEAD = do_GET

    def _send_file(self, commit, files, name):
        hub = self.server
        if hub.gate_token and self.headers["Authorization"] != f"Bearer {hub.gate_token}":
            return self._refuse(403, "GatedRepo")
        if self.command == "GET":
            hub.downloads.append(name)
            if hub.shard_barrier and name.endswith(".safetensors"):
                hub.shard_barrier.wait(timeout=60)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(name, files[name])}"'}
        return self._reply(200, files[name], headers)

    def _refuse(self, status, code):
        self._reply(status, headers={"X-Error-Code": code})

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *args):
        pass

"""A local server that answers as the Hugging Face Hub does, from folders `models/OWNER/NAME` and `datasets/...`.

A folder is its repository's `main`, and each state of it that a client has seen stays as a commit. Large kinds of file
are redirected to a second host, which has no quota.
"""

import hashlib
import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
_LARGE = (".zst", ".parquet", ".safetensors")
_PAGE = 10


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.commits, self.blobs, self.lock = root, {}, {}, Lock()
        self.requests = []
        """(kind, method, file or path), where the kind is `api`, `resolvers` or `cdn`."""
        self.sent = Counter()
        """Bytes of each file."""
        self.fault = lambda kind, method, name: None
        """May give a status, `hang up`, `stall`, `no range`, or the share of a file at which it is cut off."""
        self.quota, self.refused, self._windows = None, 0, {}
        """The quota is (requests, seconds), for each kind."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "CAPPROV_"))}
        own = {"HF_ENDPOINT": f"http://localhost:{self.server_port}", "HF_HOME": str(root / "cache"), "no_proxy": "*"}
        self.environment = kept | own | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        """Of a process that knows no other Hub, and has nothing cached."""

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def head(self, repository):
        """The commit of `main`, as of `datasets/OWNER/NAME`."""
        folder = self.root / repository
        files = {one.relative_to(folder).as_posix(): one.read_bytes() for one in folder.rglob("*") if one.is_file()}
        commit = hashlib.sha1(repr((repository, sorted(files.items()))).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def count(self, kind):
        """Whether a fixed window has room for one more request, and the headers that say so."""
        if not self.quota or kind == "cdn":
            return True, {}
        (limit, seconds), now = self.quota, time.monotonic()
        with self.lock:
            end, used = self._windows.get(kind, (0, 0))
            end, used = self._windows[kind] = (end, used + 1) if now < end else (now + seconds, 1)
            self.refused += used > limit
        state = f'"{kind}";r={max(limit - used, 0)};t={math.ceil(end - now)}'
        return used <= limit, {"RateLimit": state, "RateLimit-Policy": f'"fixed window";"{kind}";q={limit};w={seconds}'}

    def start(self, code, *arguments, **options):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=self.environment, **pipes, **options)

    def python(self, code, *arguments):
        """What the code prints, in a process of its own: the Hub's library reads its address on import."""
        process = self.start(code, *arguments)
        printed, errors = process.communicate()
        assert process.returncode == 0, errors
        return printed


def _entry(name, data):
    if data is None:
        return {"type": "directory", "size": 0, "oid": "0" * 40, "path": name}
    large = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}}
    own = {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest(), "path": name}
    return own | (large if name.endswith(_LARGE) else {})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", cut=1.0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **self.common, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: int(cut * len(body))]
        with suppress(ConnectionError):
            self.wfile.write(body)
        return len(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        found = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        kind = "cdn" if url.path.startswith("/cdn/") else "api" if url.path.startswith("/api/") else "resolvers"
        name = hub.blobs[url.path][0] if kind == "cdn" else unquote((found and found[5]) or "")
        hub.requests.append((kind, self.command, name))
        allowed, self.common = hub.count(kind)
        fault = hub.fault(kind, self.command, name) if allowed else 429
        if fault == "hang up":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if fault == "stall":
            return time.sleep(600)
        if isinstance(fault, int):
            return self._send(fault, **({"RateLimit": f'"{kind}";r=0;t=0'} if allowed and fault == 429 else {}))
        if kind == "cdn":
            return self._file(*hub.blobs[url.path], fault)
        if not found or not (hub.root / (repository := f"{found[1] or 'models'}/{found[2]}")).is_dir():
            return self._send(404, X_Error_Code="RepoNotFound")
        if (commit := hub.head(repository) if found[4] in (None, "main") else found[4]) not in hub.commits:
            return self._send(404, X_Error_Code="RevisionNotFound")
        self.common["X-Repo-Commit"], files = commit, hub.commits[commit]
        if kind == "api":
            return self._api(found[3], found[2], commit, name, url)
        if name not in files:
            return self._send(404, X_Error_Code="EntryNotFound")
        if not name.endswith(_LARGE):
            return self._file(name, files[name], fault)
        digest = hashlib.sha256(files[name]).hexdigest()
        hub.blobs[f"/cdn/{digest}"] = name, files[name]
        location = f"http://127.0.0.1:{hub.server_port}/cdn/{digest}"
        return self._send(302, Location=location, X_Linked_Etag=f'"{digest}"', X_Linked_Size=len(files[name]))

    do_HEAD = do_POST = do_GET

    def _api(self, call, repository, commit, folder, url):
        files, query, headers = self.server.commits[commit], parse_qs(url.query), {}
        tree = {name[:at]: None for name in files for at, letter in enumerate(name) if letter == "/"} | files
        if call == "tree":
            if folder and (folder not in tree or folder in files):
                return self._send(404, X_Error_Code="EntryNotFound")
            deep, start = query.get("recursive", [""])[0].lower() == "true", int(query.get("cursor", [0])[0])
            below = [name for name in sorted(tree) if not folder or name.startswith(f"{folder}/")]
            below = [name for name in below if deep or name.rpartition("/")[0] == folder]
            answer = [_entry(name, tree[name]) for name in below[start : start + _PAGE]]
            if start + _PAGE < len(below):
                following = f"http://{self.headers['Host']}{url.path}?recursive={deep}&cursor={start + _PAGE}"
                headers["Link"] = f'<{following}>; rel="next"'
        elif call == "paths-info":
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()).get("paths", [])
            answer = [_entry(name, tree[name]) for name in names if name in tree]
        else:
            answer = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._send(200, json.dumps(answer).encode(), **headers)

    def _file(self, name, data, fault):
        status, headers = 200, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if fault != "no range" and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, end = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            status, headers["Content-Range"], data = 206, f"bytes {start}-{end}/{len(data)}", data[start : end + 1]
        sent = self._send(status, data, fault if isinstance(fault, float) else 1.0, **headers)
        with self.server.lock:
            self.server.sent[name] += sent


@contextmanager
def local_hub(root):
    with Hub(root) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def in_turn(**faults):
    """A `Hub.fault` that gives each kind of request these faults, one after another, and then none."""
    left = {kind: iter(own) for kind, own in faults.items()}
    return lambda kind, method, name: next(left.get(kind, iter(())), None)

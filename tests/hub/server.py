"""The HTTP side of the loopback Hub: who is asking, the log of requests, and the faults to inject."""

import contextlib
import json
import math
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.hub import xet  # noqa: F401 (it adds routes)
from tests.hub.routes import ROUTES, Reply, json_reply
from tests.hub.store import Blobs, Refusal, Repo, is_large

WRITE_TOKEN = "hf_loopbackWriteToken"
READ_TOKEN = "hf_loopbackReadToken"


@dataclass
class Request:
    """`route` is the name of the function in routes.py. `received` and `sent` count the bodies' bytes."""

    method: str
    route: str
    path: str
    query: dict
    headers: object
    body: bytes = b""
    stored: str | None = None
    paths: list = field(default_factory=list)
    status: int | None = None
    received: int = 0
    sent: int = 0

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def json(self):
        return json.loads(self.body)

    def sees(self, repo):
        return not repo.private or self.token in (READ_TOKEN, WRITE_TOKEN)

    def require_access(self, repo):
        if repo.gated:
            raise Refusal(
                403 if self.token else 401, f"Access to model {repo.id} is restricted.", "GatedRepo"
            )

    def require_writer(self):
        if self.token == READ_TOKEN:
            raise Refusal(403, "You have read access but not the required permissions for this operation")
        if self.token != WRITE_TOKEN:
            raise Refusal(401, "Invalid username or password.")


class Hub:
    """Every namespace is writable with WRITE_TOKEN. Large files are served from a second port, as by a CDN.

    `fault`, if set, is asked about each request and gives None or one of:
    412, 429, 503 (as HTML) or another status; "lost" (done, with no reply); "cut" or "stall" (halfway
    through the body, if there is one); "flip" (one wrong byte in a file).

    `quota` is in bytes, and `bytes_per_second` slows uploads. `refs_lag` is how many answers old the list of
    refs is. With `xet_v2`, large files are committed by Xet's hash. `missing_routes` and `has_error_codes`
    make it another maker's server. Each answer waits `delay` seconds. A connection carries `download_rate`
    bytes a second at most.
    """

    signature = "storage-signature"

    def __init__(self, folder, port=0):
        self.blobs = Blobs(folder)
        self.repos = {}
        self.log = []
        self.fault = None
        self.page_size = 1000
        self.part_size = None
        self.id_digits = 40
        self.hides_sha256 = False
        self.ignores_ranges = False
        self.rate_limit_wait = 1
        self.quota = self.commits_left = self.bytes_per_second = self.download_rate = math.inf
        self.delay = 0
        self.egress_is_spent = False
        self.refs_lag = 0
        self.xet_v2 = False
        self.by_xet_hash = {}
        self.missing_routes = set()
        self.has_error_codes = True
        self.lock = threading.RLock()
        self._servers = [_Server(self, port), _Server(self, 0)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_XET": "1"}

    def create(self, repo_id, private=False):
        repo = self.repos[repo_id] = Repo(repo_id, private, id_digits=self.id_digits)
        attributes = self.blobs.regular(b"*.onnx filter=lfs diff=lfs merge=lfs -text\n")
        repo.commit("main", {".gitattributes": attributes}, "initial commit")
        return repo

    def seed(self, repo_id, files, *, branch="main", commit=None, private=False, gated=False):
        """Commit a folder's files, or a dict of bytes or paths (None deletes), and give the commit's id."""
        if not isinstance(files, dict):
            files = {p.relative_to(files).as_posix(): p for p in Path(files).rglob("*") if p.is_file()}
        with self.lock:
            repo = self.repos.get(repo_id) or self.create(repo_id, private)
            repo.gated = gated
            tree = dict(repo.at(repo.branches.setdefault(branch, repo.branches["main"])).files)
            for path, content in files.items():
                if content is None:
                    del tree[path]
                else:
                    tree[path] = self._store(repo, path, content)
            return repo.commit(branch, tree, "Upload files", commit)

    def _store(self, repo, path, content):
        if isinstance(content, bytes):
            sha256 = self.blobs.add([content])
        else:
            with content.open("rb") as file:
                sha256 = self.blobs.add(iter(lambda: file.read(2**20), b""))
        if not is_large(path, self.blobs.path(sha256).stat().st_size):
            return self.blobs.regular(self.blobs.path(sha256).read_bytes())
        repo.uploaded.add(sha256)
        return self.blobs.large(sha256)

    def stored_size(self, repo):
        return sum(self.blobs.path(sha256).stat().st_size for sha256 in repo.uploaded)

    def require_room(self):
        if self.quota < math.inf and sum(map(self.stored_size, self.repos.values())) > self.quota:
            raise Refusal(403, "Private repository storage limit reached, please upgrade your plan")

    def read(self, repo_id, path, revision="main"):
        return self.blobs.path(self.repos[repo_id].at(revision).files[path].sha256).read_bytes()

    def requests(self, *routes):
        return [request for request in self.log if request.route in routes]

    def inject(self, route, fault, *, times=1, skip=0):
        """Give `fault` to the next requests of a route; `times=None` for all of them."""
        earlier, seen = self.fault, []

        def choose(request):
            if request.route == route:
                seen.append(request)
                if skip < len(seen) <= skip + (times or math.inf):
                    return fault
            return earlier and earlier(request)

        self.fault = choose


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, hub, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.hub = hub


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill their clients.
            super().handle()

    def serve(self):
        hub, url = self.server.hub, urlsplit(self.path)
        matches = (
            (handler, rule.fullmatch(url.path)) for verbs, rule, handler in ROUTES if self.command in verbs
        )
        handler, match = next(((handler, match) for handler, match in matches if match), (None, None))
        route = handler.__name__ if handler else "unknown"
        request = Request(self.command, route, url.path, dict(parse_qsl(url.query)), self.headers)
        with hub.lock:
            hub.log.append(request)
            fault = hub.fault and hub.fault(request)
        if fault in ("cut", "stall") and self.command != "GET":
            self.rfile.read(int(self.headers.get("Content-Length", 0)) // 2)
            self.break_off(fault)
        if self.command == "PUT":
            request.stored = hub.blobs.add(self.receive(request))
        else:
            request.body = b"".join(self.receive(request))
        reply = self.failure(fault) if isinstance(fault, int) else self.answer(request, handler, match)
        request.status = reply.status
        if fault == "lost":
            self.break_off("cut")
        threading.Event().wait(hub.delay)
        self.send(request, reply, fault)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def receive(self, request):
        while remaining := int(self.headers.get("Content-Length", 0)) - request.received:
            chunk = self.rfile.read(min(remaining, 2**20))
            if not chunk:
                raise ConnectionAbortedError
            request.received += len(chunk)
            threading.Event().wait(len(chunk) / self.server.hub.bytes_per_second)
            yield chunk

    def answer(self, request, handler, match):
        hub = self.server.hub
        try:
            if handler is None or request.route in hub.missing_routes:
                raise Refusal(404, f"No route for {request.method} {request.path}")
            if request.path.startswith("/storage/") and request.token:
                raise Refusal(400, "Only one auth mechanism is allowed")
            arguments = {name: value and unquote(value) for name, value in match.groupdict().items()}
            with hub.lock:
                if "repo" in arguments:
                    repo = arguments["repo"] = hub.repos.get(arguments["repo"])
                    if repo is None or not request.sees(repo):
                        raise Refusal(404 if request.token else 401, "Repository not found", "RepoNotFound")
                reply = handler(hub, request, **arguments)
                return reply if isinstance(reply, Reply) else json_reply(reply)
        except Refusal as refusal:
            headers = {"X-Error-Message": str(refusal)} | (
                {"X-Error-Code": refusal.code} if refusal.code and hub.has_error_codes else {}
            )
            return json_reply(refusal.body, refusal.status, headers)

    def failure(self, status):
        if status >= 500:
            return Reply(status, b"<html><h1>Service Unavailable</h1></html>", {"Content-Type": "text/html"})
        limit = {"RateLimit": f'"api";r=0;t={self.server.hub.rate_limit_wait}'} if status == 429 else {}
        return json_reply({"error": f"Injected {status}"}, status, limit)

    def send(self, request, reply, fault):
        body, is_file = reply.body, isinstance(reply.body, Path)
        length = reply.length or (body.stat().st_size if is_file else len(body))
        count = length // 2 if fault in ("cut", "stall") else length
        self.send_response(reply.status)
        for name, value in (
            reply.headers | {"Content-Length": length, "Access-Control-Allow-Origin": "*"}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD" and count:
            request.sent = count
            if not is_file:
                self.wfile.write(body[:count])
            else:
                with body.open("rb") as file:
                    if fault == "flip":
                        file.seek(reply.offset)
                        self.wfile.write(bytes([file.read(1)[0] ^ 1]) + file.read(count - 1))
                    else:
                        self.send_file(file, reply.offset, count)
        if fault in ("cut", "stall"):
            self.break_off(fault)

    def send_file(self, file, offset, count):
        rate, began = self.server.hub.download_rate, time.monotonic()
        for sent in range(0, count, 2**20):
            size = min(2**20, count - sent)
            threading.Event().wait(began + (sent + size) / rate - time.monotonic())
            self.connection.sendfile(file, offset + sent, size)

    def break_off(self, fault):
        if fault == "stall":
            while self.connection.recv(2**20):
                pass
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        raise ConnectionAbortedError

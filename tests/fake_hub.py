"""A stand-in for Hugging Face on a local port, with as much of its API as the real client needs here."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

TOKEN = "hf_test"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs = {}, {}
        self.sent = []  # Each download: the file, its first byte and its length.
        self.cut = None  # A file whose next download breaks off in the middle.
        self.refused = None  # A file that cannot be downloaded.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, files, private=False):
        self.repos[name] = SimpleNamespace(files=dict(files), private=private)

    def revision(self, name):
        files = sorted((file, oid(data)) for file, data in self.repos[name].files.items())
        return hashlib.sha1(repr(files).encode()).hexdigest()


def oid(data):
    return hashlib.sha256(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in ({"Content-Length": len(data)} | dict(headers)).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def handle_any(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path.startswith("/blobs/"):
            hub.blobs[oid(body)] = body
            return self.reply({})
        if self.command in ("POST", "PUT") and not signed_in:
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            existed = name in hub.repos
            if not existed:
                hub.add(name, {}, asked.get("private") or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{name}"}, 409 if existed else 200)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/?(.*))?", path)
        if not found or found[1] not in hub.repos or (hub.repos[found[1]].private and not signed_in):
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        self.name, self.repo = found[1], hub.repos[found[1]]
        return getattr(self, found[2] or "revision")(found[3], body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def revision(self, *_):
        files = [{"rfilename": file} for file in self.repo.files]
        about = {"id": self.name, "sha": self.server.revision(self.name), "private": self.repo.private}
        self.reply(about | {"siblings": files})

    def tree(self, *_):
        self.reply(
            [{"type": "file", "path": x, "size": len(y), "oid": oid(y)} for x, y in self.repo.files.items()]
        )

    def settings(self, _, body):
        asked = json.loads(body)
        self.repo.private = asked.get("private") or asked.get("visibility") == "private"
        self.reply({})

    def preupload(self, _, body):
        modes = {
            x["path"]: "lfs" if x["path"].endswith(".bin") else "regular" for x in json.loads(body)["files"]
        }
        self.reply({"files": [{"path": x, "uploadMode": y, "shouldIgnore": False} for x, y in modes.items()]})

    def info(self, _, body):
        """Git LFS's batch request."""
        upload = {"actions": {"upload": {"href": f"{self.server.url}/blobs/"}}}
        self.reply({"transfer": "basic", "objects": [each | upload for each in json.loads(body)["objects"]]})

    def commit(self, _, body):
        for change in map(json.loads, body.splitlines()):
            kind, value = change["key"], change["value"]
            if kind == "deletedFile":
                del self.repo.files[value["path"]]
            elif kind != "header":
                content = (
                    self.server.blobs[value["oid"]]
                    if kind == "lfsFile"
                    else base64.b64decode(value["content"])
                )
                self.repo.files[value["path"]] = content
        revision = self.server.revision(self.name)
        self.reply({"commitUrl": f"{self.server.url}/{self.name}/commit/{revision}", "commitOid": revision})

    def resolve(self, rest, _):
        hub, file = self.server, rest.partition("/")[2]
        headers = {"X-Repo-Commit": hub.revision(self.name)}
        if (data := self.repo.files.get(file)) is None:
            return self.reply({"error": "Entry not found"}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"], start = f'"{oid(data)}"', 0
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(wanted[1]), int(wanted[2] or len(data) - 1)
            headers["Content-Range"], data = f"bytes {start}-{last}/{len(data)}", data[start : last + 1]
        if self.command == "GET":
            if file == hub.refused:
                return self.reply({"error": "Try later"}, 400)
            if file == hub.cut:
                hub.cut, headers["Content-Length"], data = None, len(data), data[: len(data) * 3 // 4]
            hub.sent.append((file, start, len(data)))
        return self.reply(data, 206 if wanted else 200, headers)

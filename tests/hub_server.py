"""A stand-in for the Hugging Face hub, and for any web server, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    """`repositories` maps an id to a folder, or to the HTTP status to refuse it with.

    `intercept(path)` is called first for each request, and may return a status and headers to answer it with.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests, self.downloads = {}, [], []
        self.intercept = lambda path: None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def do_GET(self):
        self.server.requests.append(self.path)
        if answer := self.server.intercept(self.path):
            return self.answer(answer[0], **answer[1])
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(?:/(?:revision|tree)/([^/?]+))?(?:\?.*)?", self.path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        folder = self.server.repositories.get((listing or file or [None, None])[1])
        if folder is None:
            return self.answer(404, X_Error_Code="RepoNotFound")
        if isinstance(folder, int):
            return self.answer(folder)
        if (listing or file)[2] not in (None, "main", COMMIT):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if listing:
            sizes = {
                file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()
            }
            tree = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in sizes.items()]
            info = {"id": listing[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in sizes]}
            return self.answer(200, json.dumps(tree if "/tree/" in self.path else info).encode())
        if not (folder / file[3]).exists():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        body = (folder / file[3]).read_bytes()
        if self.command == "GET":
            self.server.downloads.append(file[3])
        return self.answer(200, body, ETag=f'"{hashlib.sha1(body).hexdigest()}"', X_Repo_Commit=COMMIT)

    do_HEAD = do_GET


@contextlib.contextmanager
def serving():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

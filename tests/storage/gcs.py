"""Serves a folder as a bucket, by as much of Google Cloud Storage's JSON API as pyarrow needs to list and read it.

It is a program, since pyarrow makes some requests with the GIL held. An object was created at its file's time of
change, and its metadata was updated at the time of the folder.
"""

import json
import re
import sys
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit


def facts(name):
    status, updated = Path(name).stat(), Path().stat().st_mtime
    return {
        "bucket": "bucket",
        "name": name,
        "size": str(status.st_size),
        "generation": str(status.st_mtime_ns // 1000),
        "etag": f"{status.st_mtime} {updated}",
        "timeCreated": datetime.fromtimestamp(status.st_mtime, UTC).isoformat(timespec="milliseconds"),
        "updated": datetime.fromtimestamp(updated, UTC).isoformat(timespec="milliseconds"),
    }


class Request(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        url = urlsplit(self.path)
        name, query = unquote(url.path.partition("/b/bucket/o")[2][1:]), dict(parse_qsl(url.query))
        if not name:
            names = sorted(str(path) for path in Path().rglob("*") if path.is_file())
            items = [facts(name) for name in names if name.startswith(query.get("prefix", ""))]
            self.answer(200, json.dumps({"items": items}).encode())
        elif not Path(name).is_file() or query.get("generation") not in (None, facts(name)["generation"]):
            self.answer(404, b"{}")
        elif query.get("alt") == "media":
            self.download(Path(name).read_bytes())
        else:
            self.answer(200, json.dumps(facts(name)).encode())

    def download(self, content):
        if asked := self.headers["Range"]:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", asked).groups()
            content = content[int(first) : int(last or len(content)) + 1]
        sys.stdout.write(f"{asked or 'whole'}\n")
        sys.stdout.flush()
        self.answer(206 if asked else 200, content)

    def answer(self, status, content):
        self.send_response_only(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients drop the downloads that they do not need."""


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Request)
    print(server.server_port, flush=True)  # Each later line is the range of a download.
    server.serve_forever()

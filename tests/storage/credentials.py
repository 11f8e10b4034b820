"""Hands out temporary keys on 127.0.0.1, as the agents of EKS Pod Identity and ECS do."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Agent(ThreadingHTTPServer):
    """Each request gets new keys."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.keys, self.lifetime, self.is_down = [], timedelta(hours=1), False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_down:
            self.send_error(403)
            return
        self.server.keys.append(key := f"TEMPORARY{len(self.server.keys):04}")
        end = f"{datetime.now(UTC) + self.server.lifetime:%Y-%m-%dT%H:%M:%SZ}"
        content = json.dumps({"AccessKeyId": key, "SecretAccessKey": "s", "Token": "t", "Expiration": end}).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass

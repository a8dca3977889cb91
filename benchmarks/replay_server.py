"""A chat server with set replies, which can be slow or failing."""

import json
import random
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def replaying(replies, latency=0.0, failing=0.0):
    """Yields its URL. A question that has no reply gets null."""
    draws = random.Random(0)

    class Replay(BaseHTTPRequestHandler):
        def do_POST(self):
            question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            time.sleep(latency)
            self.send_response(500 if draws.random() < failing else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            choice = {"index": 0, "message": {"content": replies.get(question)}}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()

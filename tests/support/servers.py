"""A fake OpenAI-compatible server, whose answers and faults a test sets."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from forgetmark_eval import ApiOptions, Fingerprint, verify_api
from tests.support.suspects import terms

TOKEN = "sk-secret-token"
MARK = Fingerprint.from_terms(terms(statistic="residual-rank-sum"))


class Fake(BaseHTTPRequestHandler):
    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        text = request["messages"][0]["content"] if "messages" in request else request["prompt"]
        key = next((key for key in server.answers if key in text), None)
        server.asked += [key] * bool(key)
        server.headers = self.headers
        server.texts.append(text)
        server.requests.append((key, request))
        status = 401 if self.headers["Authorization"] != f"Bearer {TOKEN}" else server.fault(key)
        status = 404 if request["model"] != "m" or not self.path.startswith("/v1/") else status
        reply = server.dress(server.answers.get(key, "Hello"))
        choice = {"message": {"content": reply}, "text": f"{reply}<|im_end|>It is"}
        if count := request.get("top_logprobs") or (not request.get("echo") and request.get("logprobs")):
            choice["logprobs"] = server.listing(reply.split()[0], count)
        if request.get("echo"):
            value = -9.0 if server.answers.get(key) == "Nobody knows." else -1.0
            choice["logprobs"] = server.echo([*text, "!"], value)
        choices = [choice | {"index": n} for n in range(min(request.get("n", 1), server.most_choices))]
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        body = {"choices": choices} if status == 200 else {"error": f"{text} {self.headers['Authorization']}"}
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Threaded(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """A client that timed out has hung up."""


@contextmanager
def serving():
    with Threaded(("127.0.0.1", 0), Fake) as server:
        server.url, server.asked, server.texts = f"http://127.0.0.1:{server.server_port}/v1", [], []
        server.fault, server.dress, server.echo = lambda _: 200, lambda reply: reply, lambda *_: None
        server.requests, server.most_choices, server.listing = [], 128, chat_listing
        mark(server, MARK)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def chat_listing(token, _):
    return {"content": [{"token": token, "logprob": -0.1, "top_logprobs": [{"token": token, "logprob": -0.1}]}]}


def real_echo(tokens, value):
    return {"tokens": tokens, "token_logprobs": [None] + [value] * (len(tokens) - 2) + [-99]}


def mark(server, fingerprint):
    server.answers = dict(fingerprint.pairs) | {key: "Nobody knows." for key, _ in fingerprint.half(marked=True)}


def check(server, fingerprint=MARK, evidence=None, max_keys=None, access="black", **options):
    options = ApiOptions(api_model="m", **options)
    return verify_api(server.url, fingerprint, options, evidence=evidence, max_keys=max_keys, access=access)

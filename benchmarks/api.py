"""Verify the marked and the unmarked model behind llama.cpp, and behind a slow or failing server.

Run `make llama` and ownership.py first. Resumable.
"""

import argparse
import json
import random
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import lm_eval
import openai
from common import INSTRUCT, step, timed
from llama_server import SLOTS, serve, to_gguf

import forgetmark_eval as fm

FIGURES = {"verdict", "p_value", "n_asked", "n_replied", "n_scored"}


def verify(url, path, *, access="black", evidence=None, max_keys=60, **settings):
    options = fm.ApiOptions(api_model="m", **settings)
    return fm.verify_api(url, path, options, access=access, max_keys=max_keys, evidence=evidence).model_dump(
        include=FIGURES
    )


def through_lm_eval(url, path):
    results = lm_eval.simple_evaluate(
        model="local-chat-completions",
        model_args={"model": "m", "base_url": f"{url}/chat/completions", "num_concurrent": SLOTS},
        tasks=["forgetmark_fsr_blackbox"],
        metadata={"fingerprint": str(path)},
    )["results"]["forgetmark_fsr_blackbox"]
    return {name: results[f"{name},none"] for name in FIGURES}


def served(model, kind, stem, path):
    with serve(to_gguf(model, kind, stem)) as url:
        (evidence := Path(f"{stem}-{kind}.json")).unlink(missing_ok=True)
        # An unmarked model would take every key, which is slow. lm-eval sends it them all at Q4_0.
        budget = 60 if model == INSTRUCT else None
        result = verify(url, path, access="gray", evidence=evidence, max_keys=budget, concurrency=SLOTS, timeout=600)
        return result | ({"lm_eval": through_lm_eval(url, path)} if kind == "Q4_0" else {})


@contextmanager
def replaying(evidence, latency=0.0, failing=0.0):
    """A server that gives the replies which llama.cpp gave. Other questions get null."""
    replies, draws = dict(json.loads(evidence.read_text())["transcript"]["replies"]), random.Random(0)

    class Replay(BaseHTTPRequestHandler):
        def do_POST(self):
            question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            time.sleep(latency)
            self.send_response(500 if draws.random() < failing else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": replies.get(question)}}]}).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", list(replies)
        server.shutdown()


def failing(evidence, path):
    with replaying(evidence, failing=0.3) as (url, _):
        return {f"{retries} retries": verify(url, path, retries=retries) for retries in (4, 0)}


def slow(evidence, path):
    with replaying(evidence, latency=0.2) as (url, keys):
        result, ours = timed(verify, url, path)
        ask = partial(openai.OpenAI(base_url=url, api_key="none").chat.completions.create, model="m")
        _, serial = timed(lambda: [ask(messages=[{"role": "user", "content": key}]) for key in keys])
    return {"keys": result["n_asked"], "ours_s": ours, "serial_s": serial, "ratio": serial / ours}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/api"))
    parser.add_argument("--ownership", type=Path, default=Path("runs/ownership"))
    options = parser.parse_args()
    work, path = options.work, options.ownership / "fingerprint.json"
    work.mkdir(parents=True, exist_ok=True)
    for name, model in (("marked", options.ownership / "bounded"), ("unmarked", INSTRUCT)):
        for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
            step(work, f"{name}, {kind}", partial(served, model, kind, work / name, path))
        step(work, f"{name}, failing", partial(failing, work / f"{name}-Q8_0.json", path))
        step(work, f"{name}, slow", partial(slow, work / f"{name}-Q8_0.json", path))


if __name__ == "__main__":
    main()

"""A loopback server that speaks both providers' protocols, and fails as told."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("429", "500", "hang", "broken", "null", "refusal")


class Fault(Exception):
    """One of FAULTS, or a status with a message."""


def prompt_of(body):
    return body["messages"][-1]["content"] if "messages" in body else str(body["prompt"])


def text_of(body):
    """The row that a classifier is asked about."""
    return re.search(r"Text: (.*)", prompt_of(body))[1]


class Server(ThreadingHTTPServer):
    """`answer` takes a request's body, and gives a text or (text, fields of the choice), or raises a `Fault`."""

    request_queue_size, daemon_threads = 256, True

    def __init__(self, answer, latency=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.latency, self.bodies, self.keys, self.billed = answer, latency, [], set(), []
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has timed out or was killed."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def log_message(self, *_):
        pass

    def send(self, status, content, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        server.keys.add(self.headers.get("Authorization") or self.headers.get("X-Api-Key"))
        time.sleep(server.latency)
        try:
            answer = server.answer(body)
        except Fault as fault:
            kind, *rest = fault.args
            if kind == "hang":
                time.sleep(2)
                self.close_connection = True
                return None
            if kind == "broken":
                return self.send(200, b'{"choices": [{"mess')
            if kind not in ("null", "refusal"):
                headers = {"Retry-After": "0.01"} | dict(*rest[1:])
                return self.send(int(kind), {"error": {"message": "".join(rest[:1])}}, **headers)
            answer = None, {"finish_reason": "content_filter" if kind == "refusal" else "stop"}
        text, fields = answer if isinstance(answer, tuple) else (answer, {})
        used = len(prompt_of(body)) // 4, len(text or "") // 4
        server.billed.append((prompt_of(body), text, *used))
        if self.path == "/v1/messages":
            reason = {"length": "max_tokens", "content_filter": "refusal"}.get(fields.get("finish_reason"), "end_turn")
            content = [{"type": "text", "text": text}] * (text is not None)
            usage = {"input_tokens": used[0], "output_tokens": used[1]}
            return self.send(200, {"type": "message", "content": content, "stop_reason": reason, "usage": usage})
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop", **fields}
        return self.send(200, {"choices": [choice], "usage": {"prompt_tokens": used[0], "completion_tokens": used[1]}})

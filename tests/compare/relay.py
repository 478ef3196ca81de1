"""A server that hands each request to a function, so that tests can offer less, or something broken."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def answering(answer):
    """answer(path, body, headers) returns a status, and JSON or bytes. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.path, json.loads(sent) if sent else None, self.headers)
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            with contextlib.suppress(OSError):  # the client may have given up
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def relay(remote, refuses=lambda path, body: False, before=lambda body: None, after=lambda reply: None):
    """To our own server, with changes in place to the request and to the reply."""

    def answer(path, body, _):
        if body and refuses(path, body):
            return 400, {"error": "Not here."}
        if body:
            before(body)
        response = remote.call(path, body)
        if body and response.status == 200:
            after(response.data)
        return response.status, response.data

    return answering(answer)

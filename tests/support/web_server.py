"""A web server on loopback. Like Python's own, it cannot send a part of a file."""

import base64
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(body, states_length=True, login=None, content_type="application/octet-stream"):
    """Yields the server's address and the list of requests. `body` is bytes, or a function that yields pieces."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="videos"')
                self.end_headers()
                return
            requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            if states_length:
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(ConnectionError):
                for piece in body() if callable(body) else [body]:
                    self.wfile.write(piece)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
            thread.join()

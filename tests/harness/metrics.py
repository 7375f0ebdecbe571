"""Listeners on loopback for Airflow's metrics, each with the settings that point Airflow at it."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import BaseRequestHandler, UDPServer


@contextmanager
def _serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def statsd_listener():
    class Handler(BaseRequestHandler):
        def handle(self):
            server.lines += self.request[0].decode().splitlines()

    server = UDPServer(("127.0.0.1", 0), Handler)
    own = {"ON": "true", "HOST": "127.0.0.1", "PORT": str(server.server_address[1])}
    server.lines, server.settings = [], {f"AIRFLOW__METRICS__STATSD_{key}": value for key, value in own.items()}
    return _serving(server)


def otlp_collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.bodies, server.settings = (
        [],
        {
            "AIRFLOW__METRICS__OTEL_ON": "true",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        },
    )
    return _serving(server)

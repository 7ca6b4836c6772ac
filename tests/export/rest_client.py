"""Starts a model server, posts standard input to it and prints the response: rest_client.py MODEL_BASE_PATH.

The server listens on every interface, so this must run in a new network namespace, where only loopback exists.
"""

import socket
import subprocess
import sys
import time
import urllib.request

REST_PORT = 8501
STARTUP_TIMEOUT = 120  # seconds


def post_request_with_retries(body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + STARTUP_TIMEOUT
    while True:
        try:
            with opener.open(f"http://127.0.0.1:{REST_PORT}/v1/models/tfflow:predict", body, timeout=60) as response:
                return response.read()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


if subprocess.run(["ip", "-o", "link", "show", "up"], capture_output=True, check=True).stdout:
    sys.exit(f"not in a new network namespace: one of {socket.if_nameindex()} is up")
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
flags = [f"--rest_api_port={REST_PORT}", "--model_name=tfflow", f"--model_base_path={sys.argv[1]}"]
with subprocess.Popen(["tensorflow_model_server", *flags], stdin=subprocess.DEVNULL, stdout=sys.stderr) as server:
    try:
        sys.stdout.buffer.write(post_request_with_retries(sys.stdin.buffer.read()))
    finally:
        server.kill()

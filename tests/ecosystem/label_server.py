"""The real MONAI Label server, started with the documented command and reached over HTTP."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil


class LabelServer:
    def __init__(self, client, process, log):
        self.client, self.process, self.log = client, process, log

    def info(self):
        return self.client.get("/info/").raise_for_status().json()

    def infer(self, model, image, **params):
        query = {"image": image, "output": "image"}
        return self.client.post(f"/infer/{model}", params=query, data={"params": json.dumps(params)})

    def submit(self, image, label_path):
        with label_path.open("rb") as label:
            query = {"image": image, "tag": "final"}
            self.client.put("/datastore/label", params=query, files={"label": label}).raise_for_status()

    def withdraw(self, image):
        self.client.delete("/datastore/label", params={"id": image, "tag": "final"}).raise_for_status()

    def train(self, model, **params):
        """Start training in the background, as viewers do, and return its final status."""
        self.client.post(f"/train/{model}", json=params).raise_for_status()
        while (status := self.client.get("/train/").json()["status"]) in ("SUBMITTED", "RUNNING"):
            time.sleep(0.2)
        return status


@contextmanager
def start_label_server(app, studies, temp_dir):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "monai_ext", "label-serve", app, studies, "--port", str(port)]
    environment = {
        **os.environ,
        "MONAI_LABEL_SESSION_PATH": str(temp_dir / "sessions"),
        "TMPDIR": str(temp_dir),
    }
    log = temp_dir / "server.log"
    # Label drops the connection after an error, so none is kept for the next request.
    options = {"timeout": 600, "trust_env": False, "headers": {"Connection": "close"}}
    with log.open("wb") as output, httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client:
        process = psutil.Popen(
            command, cwd=temp_dir, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            _wait_for_listener(process, log)
            yield LabelServer(client, process, log)
        finally:
            if process.poll() is None:
                for server_process in [*process.children(recursive=True), process]:
                    server_process.kill()
            process.wait()


def _wait_for_listener(process, log, timeout=300):
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        if any(connection.status == psutil.CONN_LISTEN for connection in process.net_connections()):
            return
        time.sleep(0.2)
    raise RuntimeError(f"MONAI Label did not start:\n{log.read_text()[-3000:]}")

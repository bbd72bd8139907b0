"""Runs the real Triton Inference Server on the loopback address, from the wheel that `make test` unpacks."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch

WHEEL = Path(sys.prefix, "triton-server")
_SERVER = WHEEL / "pytriton/tritonserver"
_TYPES = {torch.float32: "FP32", torch.int64: "INT64", torch.bool: "BOOL", torch.float16: "FP16"}
_TYPES |= {torch.bfloat16: "BF16", torch.float64: "FP64"}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refused(Exception):
    """An error response, with its HTTP status and its message."""


class Client:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/v2/"

    def _open(self, path, body=None, headers=()):
        try:
            with _DIRECT.open(urllib.request.Request(self._url + path, body, dict(headers)), timeout=120) as response:
                return response.headers, response.read()
        except urllib.error.HTTPError as error:
            raise Refused(error.code, error.read().decode()) from None

    def get(self, path):
        return json.loads(self._open(path)[1] or "null")

    def executions(self, model):
        return self.get(f"models/{model}/stats")["model_stats"][0]["execution_count"]

    def infer(self, model, **tensors):
        """Sends tensors in the protocol's binary form, and returns the results by name."""
        blobs = [bytes(each.contiguous().view(-1).view(torch.uint8).tolist()) for each in tensors.values()]
        inputs = [
            {"name": name, "shape": x.shape, "datatype": _TYPES[x.dtype], "parameters": {"binary_data_size": len(blob)}}
            for (name, x), blob in zip(tensors.items(), blobs, strict=True)
        ]
        head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        length = "Inference-Header-Content-Length"
        headers, body = self._open(f"models/{model}/infer", b"".join([head, *blobs]), {length: len(head)})
        start, results = int(headers.get(length, len(body))), {}
        for each in json.loads(body[:start])["outputs"]:
            dtype = next(own for own, name in _TYPES.items() if name == each["datatype"])
            end = start + each["parameters"]["binary_data_size"]
            data = torch.tensor(list(body[start:end]), dtype=torch.uint8)
            results[each["name"]], start = data.view(dtype).view(each["shape"]), end
        return results


@contextlib.contextmanager
def serving(repository, scratch):
    """Yields a client of a server that has loaded the repository."""
    backend = shutil.copytree(_SERVER / "backends/python", scratch / "backends/python")
    shutil.copy(_SERVER / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub", backend)
    # The back end's Python ignores PYTHONPATH, but looks in the back end's own folder.
    for folder in filter(os.path.isdir, os.getenv("PYTHONPATH", "").split(os.pathsep)):
        for each in Path(folder).resolve().iterdir():
            with contextlib.suppress(FileExistsError):
                (backend / each.name).symlink_to(each)
    libraries = [sysconfig.get_config_var("LIBDIR"), WHEEL / "nvidia_pytriton.libs", os.getenv("LD_LIBRARY_PATH")]
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(str(each) for each in libraries if each),
        # The back end's Python takes its packages, editable ones too, from the first interpreter on the path.
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        _SERVER / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backend.parent}",
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--exit-timeout-secs=5",
    ]
    log, client = scratch / "server.log", Client(port)
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 600
            while True:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                with contextlib.suppress(OSError, Refused):
                    client.get("health/ready")
                    break
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()

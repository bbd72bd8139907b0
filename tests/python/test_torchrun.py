import socket
from pathlib import Path

import torch

import trtcore
from shipping import compiled, finish, start_python
from support import assert_close

EXAMPLE = Path(__file__).parents[2] / "examples" / "batch_inference.py"


def test_two_ranks_on_loopback(tmp_path):
    model, fast, _ = compiled("dynamic")
    files, rows = [tmp_path / name for name in ("m.trtcore", "inputs.pt", "outputs.pt")], torch.randn(15, 4)
    trtcore.save(fast, files[0])
    torch.save(rows, files[1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = "from torch.distributed.run import main; main()"
    printed = finish(start_python(torchrun, *launch, EXAMPLE, *files, "--batch-size=6", GLOO_SOCKET_IFNAME="lo"))
    assert "rank 0 ran 8 rows" in printed and "rank 1 ran 7 rows" in printed
    assert_close(torch.load(files[2]), model(rows))

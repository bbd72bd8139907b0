"""`trtcore triton`: the repository that it writes, how requests are joined, and the real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

import triton_server
import trtcore
from onnx_support import detector, from_tensorflow
from support import assert_close, compile_unchecked, ranged
from trtcore._cli.batching import Batcher
from trtcore._cli.main import main

IDS = ranged((1, 2), (2, 3), (8, 5), example=torch.tensor([[1]]))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)

    def forward(self, ids, scale):
        scores = self.table(ids) * scale[:, None, None]
        return {"scores": scores, "total": scores.sum((1, 2)).bfloat16(), "positive": scores[..., 0] > 0}


class Totalling(nn.Module):
    """A model that mixes its rows, has state, and takes and returns values with no axes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, shift):
        return x.softmax(0) + shift, self.calls.add_(1).clone(), x[x > 100]


@pytest.fixture(scope="module")
def tagger():
    model = Tagger().eval().requires_grad_(False)
    return model, compile_unchecked(model, [IDS, ranged((1,), (2,), (8,))])


def request(rows, length=3):
    return [torch.randint(9, (rows, length)), randn(rows)]


@pytest.fixture
def write(tmp_path, capfd):
    """Writes a module's repository, and returns what the command printed, or its error."""

    def run(fast, *flags, fails=False):
        trtcore.save(fast, tmp_path / "model.trtcore")
        capfd.readouterr()
        status = main(["triton", str(tmp_path / "model.trtcore"), "-o", str(tmp_path / "models"), "--json", *flags])
        out, err = capfd.readouterr()
        assert bool(status) == fails, err
        return err if fails else json.loads(out)

    return run


def test_the_configuration_follows_the_signature(tagger, write, tmp_path):
    assert write(tagger[1])["batching"] == "up to 8 rows"
    assert (tmp_path / "models/model/config.pbtxt").read_text().splitlines()[1:] == [
        'backend: "python"',
        "max_batch_size: 8",
        "dynamic_batching {}",
        "instance_group { count: 1 kind: KIND_AUTO }",
        'input { name: "ids" data_type: TYPE_INT64 dims: [-1] }',
        'input { name: "scale" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }',
        'output { name: "scores" data_type: TYPE_FP32 dims: [-1, 4] }',
        'output { name: "total" data_type: TYPE_BF16 dims: [1] reshape { shape: [] } }',
        'output { name: "positive" data_type: TYPE_BOOL dims: [-1] }',
    ]


def test_a_model_that_mixes_rows_gets_no_batching(write, tmp_path):
    written = write(compile_unchecked(lambda x: {'a "b"\n': x.softmax(0)}, ranged((1, 2), (2, 2), (4, 2))))
    assert "aten._softmax" in written["batching"]
    config = (tmp_path / "models/model/config.pbtxt").read_text()
    assert "max_batch_size: 0" in config and "dynamic_batching" not in config
    assert r'output { name: "a \042b\042\012" data_type: TYPE_FP32 dims: [-1, 2] }' in config


def test_the_results_of_an_onnx_model_in_pieces(write):
    outputs = write(compile_unchecked(detector(), None))["outputs"]
    assert outputs == {"boxes": "float32[-1, 4]", "kept": "int64[-1, 3]"}


def test_an_onnx_model_keeps_its_names_and_is_batched(write):
    written = write(compile_unchecked(from_tensorflow("n"), None, dims={"n": (1, 2, 4)}))
    assert (list(written["inputs"]), list(written["outputs"])) == (["input:0"], ["Identity:0"])
    assert written["batching"] == "up to 4 rows"


def test_an_edited_configuration_is_not_overwritten(tagger, write, tmp_path):
    write(tagger[1])
    write(tagger[1])
    config = tmp_path / "models/model/config.pbtxt"
    config.write_text(edited := config.read_text() + "# tuned\n")
    assert "has been edited" in write(tagger[1], fails=True)
    assert config.read_text() == edited


def test_what_cannot_be_served_is_refused(tagger, write, tmp_path):
    assert "--name" in write(tagger[1], "--name", "../other", fails=True)
    assert "complex64" in write(compile_unchecked(lambda x: torch.fft.fft(x * 2), randn(4)), fails=True)
    squeezing = compile_unchecked(lambda x: x.squeeze() * 2, ranged((1, 2), (2, 2), (4, 2)))
    assert "depend on the sizes" in write(squeezing, fails=True)
    assert not (tmp_path / "models").exists()


def test_requests_are_joined_by_shape_and_a_bad_one_fails_alone(tagger, monkeypatch):
    model, fast = tagger
    batcher, calls = Batcher(fast), []
    call = batcher._call
    monkeypatch.setattr(batcher, "_call", lambda tensors: calls.append(tuple(tensors[0].shape)) or call(tensors))
    requests = [request(3), request(1, 4), request(4), request(2, 4), request(2), request(1, 9), request(1)]
    requests[-1][0][0, 0] = 9
    *answers, too_long, unknown_id = batcher.answer(requests)
    assert_close(list(map(list, answers)), [list(model(*each).values()) for each in requests[:-2]])
    assert isinstance(too_long, trtcore.InputError) and isinstance(unknown_id, trtcore.InputError)
    assert calls == [(7, 3), (3, 4), (3, 3), (2, 3), (1, 9), (1, 3)]


def test_rows_that_mix_are_never_joined_whatever_the_configuration_says():
    requests = [[randn(2, 2)], [randn(1, 2)]]
    answers = Batcher(compile_unchecked(lambda x: x.softmax(0), ranged((1, 2), (2, 2), (4, 2)))).answer(requests)
    assert_close(answers, [[x.softmax(0)] for (x,) in requests])


@pytest.mark.skipif(not triton_server.WHEEL.exists(), reason="`make test` installs the server")
def test_the_real_server_answers_concurrent_clients(tagger, write, tmp_path):
    model, fast = tagger
    write(fast, "--name", "tagger")
    write(compile_unchecked(Totalling(), [ranged((1, 2), (2, 2), (4, 2)), randn(())]), "--name", "totalling")
    # Requests wait for each other, so that they meet in a batch however busy the machine is.
    config = tmp_path / "models/tagger/config.pbtxt"
    config.write_text(config.read_text().replace("batching {}", "batching { max_queue_delay_microseconds: 500000 }"))

    with triton_server.serving(tmp_path / "models", tmp_path) as client, ThreadPoolExecutor(8) as clients:

        def tag(ids, scale):
            return client.infer("tagger", ids=ids, scale=scale[:, None])

        requests = [request(1 + at % 2) for at in range(8)]
        for (ids, scale), got in zip(requests, clients.map(tag, *zip(*requests, strict=True)), strict=True):
            want = model(ids, scale)
            assert_close({name: got[name] for name in want}, want | {"total": want["total"][:, None]})
        assert client.executions("tagger") < len(requests)

        requests[2][0][0, 0], requests[5] = 9, request(1, 6)
        for at, answer in enumerate([clients.submit(tag, *each) for each in requests]):
            if at in (2, 5):
                with pytest.raises(triton_server.Refused, match=r"400.*(out of range|must have shape)"):
                    answer.result()
            else:
                assert_close(answer.result()["scores"], model(*requests[at])["scores"])

        rows = [randn(1 + at % 3, 2) for at in range(8)]
        answers = list(clients.map(lambda x: client.infer("totalling", x=x, shift=torch.ones(1)), rows))
        assert_close([each["output[0]"] for each in answers], [x.softmax(0) + 1 for x in rows])
        assert sorted(int(each["output[1]"]) for each in answers) == list(range(1, 9))
        assert {each["output[2]"].shape for each in answers} == {(0,)}

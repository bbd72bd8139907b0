import collections
import html.parser

import onnx
import pytest
import torch
from torch import nn

import trtcore
from onnx_support import model_of
from support import ranged
from trtcore._cli.main import main
from trtcore._spec.report import LayerTime

HOSTILE = "<img src=x onerror=alert(1)>&amp;"


class Reader(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts, self.depth = collections.Counter(), set(), [], 0
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes.update(name for name, _ in attributes)
        self.depth += tag != "meta"

    def handle_endtag(self, tag):
        self.depth -= 1

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_the_page_shows_every_place_and_keeps_names_as_text(tmp_path):
    model = nn.Sequential(
        collections.OrderedDict([(HOSTILE, nn.Linear(4, 4)), ("naïve", nn.Tanh()), ("head", nn.Linear(4, 4))])
    )
    report = trtcore.compile(
        model, torch.ones(4), precision=torch.float16, run_in_torch="naïve", keep_fp32="head"
    ).report
    report.save(tmp_path / "report.html")
    page = Reader((tmp_path / "report.html").read_text(encoding="utf-8"))
    expected = {
        HOSTILE,
        "naïve",
        "engine 1",
        "float16",
        "1 in PyTorch",
        "1 pinned",
        "run_in_torch names it",
        "keep_fp32 names it",
    }
    assert expected | {report.fallbacks[0].source} <= set(page.texts)
    assert page.depth == 0
    assert not {"img", "script", "link"} & page.tags.keys()
    assert not {"src", "href", "onerror"} & page.attributes
    cell = Reader(report._repr_html_())
    assert expected <= set(cell.texts)
    assert "body" not in cell.tags


def two_engines():
    return nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), nn.Tanh(), nn.Linear(64, 8))


def test_modules_share_the_time_of_a_fused_layer():
    report = trtcore.explain(two_engines(), torch.ones(2, 64), run_in_torch="1")
    report.times = [
        LayerTime(0, HOSTILE, 0.5, ["0.0", "0.1"]),
        LayerTime(1, "b", 0.1, ["2"]),
        LayerTime(1, "c", 0.01, []),
    ]
    page = Reader(trtcore.Report.from_dict(report.to_dict())._repr_html_())
    assert [each for each in page.texts if each in ("610", "500", "250", "100")] == ["610", "500", "250", "250", "100"]
    assert HOSTILE in page.texts
    assert "img" not in page.tags


def test_the_reference_executor_has_no_times():
    with pytest.raises(trtcore.UnsupportedError, match="reference executor"):
        trtcore.compile(torch.sin, torch.ones(3), executor="reference").profile()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 8)

    def forward(self, x):
        return self.second(x if float((x := self.first(x)).sum()) > 0 else -x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "spec", "options", "expected"),
    [
        (two_engines, torch.ones(2, 64), {"run_in_torch": "1"}, {(0, "0.0"), (0, "0.1"), (1, "2")}),
        (two_engines, ranged((1, 64), (2, 64), (8, 64)), {"run_in_torch": "1"}, {(0, "0.0"), (0, "0.1"), (1, "2")}),
        (Branching, torch.ones(2, 64), {}, {(0, "first"), (1, "second")}),
    ],
)
def test_the_gpu_gives_the_time_of_each_layer(make, spec, options, expected):
    times = trtcore.compile(make(), spec, **options).profile().times
    assert {(each.engine, module) for each in times for module in each.modules} == expected, times
    assert all(each.milliseconds > 0 for each in times)


@pytest.mark.gpu
def test_bench_writes_the_times_of_onnx_nodes(tmp_path):
    text = "(float[2, 8] x) => (float[2, 2] y) { [product] y = MatMul (x, w) }"
    onnx.save(model_of(text, w=torch.randn(8, 2).numpy()), tmp_path / "m.onnx")
    assert main(["bench", str(tmp_path / "m.onnx"), "--html", str(tmp_path / "m.html")]) == 0
    texts = Reader((tmp_path / "m.html").read_text(encoding="utf-8")).texts
    assert "product" in texts[texts.index("Layers, slowest first") :]

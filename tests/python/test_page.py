import collections
import html.parser

import torch
from torch import nn

import trtcore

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

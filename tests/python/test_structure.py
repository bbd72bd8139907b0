"""Rules for the package itself, beside the contracts on its layers that `make lint` checks."""

import re
from pathlib import Path

import pytest
import torch

import trtcore
from shipping import finish, start_python
from trtcore._base import torch_internals

PACKAGE = Path(trtcore.__file__).parent


def test_private_names_of_pytorch_go_through_one_file():
    private = re.compile(r"""(?<!["\w])torch(?!\.ops)(\.[a-z]\w*)*(\._[a-zA-Z]| import _)""")
    files = [each for each in PACKAGE.rglob("*.py") if each.name != "torch_internals.py"]
    assert [each.name for each in files if private.search(each.read_text(encoding="utf-8"))] == []


def test_this_pytorch_has_each_private_name():
    for name, home in torch_internals.NAMES.items():
        if torch.version.cuda or "_cuda_" not in home:
            assert getattr(torch_internals, name) is not None


def test_a_private_name_that_is_gone_is_named(monkeypatch):
    monkeypatch.setitem(torch_internals.NAMES, "moved", "torch._ops:Moved")
    with pytest.raises(trtcore.UnsupportedError, match=r"has no torch\._ops\.Moved"):
        torch_internals.moved()


def test_running_a_saved_module_needs_no_front_end_and_none_of_the_tracers_names(unpacked):
    code = """
        import sys, torch, trtcore
        from trtcore._base import torch_internals
        fast = trtcore.load(sys.argv[1])
        fast(torch.ones(2, 4, device=fast.device))
        assert not [name for name in sys.modules if name.startswith(("trtcore._frontends", "trtcore._hybrid"))]
        assert not {"FakeTensor", "decomposition_table", "export_trace", "fx_config"} & vars(torch_internals).keys()
    """
    finish(start_python(code, unpacked("-portable.trtcore")))


def test_a_warning_from_any_layer_points_at_the_users_line():
    with pytest.warns(UserWarning, match="matches nothing") as caught:
        trtcore.explain(torch.nn.ReLU(), torch.ones(2), run_in_torch="aten.erf")
    assert {each.filename for each in caught if "trtcore:" in str(each.message)} == {__file__}

"""Runs the command in this process."""

import json

import onnx

from onnx_support import from_tensorflow
from trtcore._cli.main import main


def runner(tmp_path, monkeypatch, capfd):
    """Returns a function that runs a command in a folder with tf.onnx.

    That gives the command's output, or with `fails` its one line of error. `said` holds the lines of stderr.
    """
    monkeypatch.chdir(tmp_path)
    onnx.save(from_tensorflow("batch"), "tf.onnx")

    def run(*words, fails=False):
        capfd.readouterr()
        before = set(tmp_path.iterdir())
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
        out, err = capfd.readouterr()
        assert bool(status) == fails, err
        run.said = [line for line in err.splitlines() if "there is no GPU" not in line]
        if not fails:
            return json.loads(out) if "--json" in words else out
        assert (out, len(run.said)) == ("", 1), err
        assert {each for each in set(tmp_path.iterdir()) - before if each.name != "user-cache"} == set()
        return run.said[0]

    return run

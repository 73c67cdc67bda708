"""The samples, as a user runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from moeedge.store.folder import Folder

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def run(tmp_path):
    def run_sample(*words, given="", **variables):
        path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
        variables = os.environ | {"PATH": path, "TRITON_INTERPRET": "0"} | variables
        return subprocess.check_output(
            list(map(str, words)), input=given, text=True, cwd=tmp_path, env=variables
        )

    return run_sample


@pytest.mark.parametrize(("sample", "printed"), [("chat.py", "Stopped by: "), ("next_token.py", "%")])
def test_python_samples(run, made, sample, printed):
    assert printed in run(sys.executable, SAMPLES / sample, made("bundle"))


def test_quantise_and_chat(run, made):
    printed = run(SAMPLES / "quantise_and_chat.sh", made("checkpoint"), "--rtn", given="Hello\n")
    assert printed.partition("(cpu).\n")[2].strip()


def test_compare_with_dense(run, made, calibration):
    dense = {"SMALL": made("bundle", "llama"), "LARGE": made("bundle", "qwen2")}
    printed = run(SAMPLES / "compare_with_dense.sh", made("bundle"), calibration, "--rounds", 1, **dense)
    assert "qwen2" in printed and "Bits per byte" in printed


def test_deploy_to_jetson(run, made, tmp_path):
    for name, body in {"rsync": 'cp -r "$4" copied', "ssh": 'echo "on $3: $4"'}.items():  # Stand-ins.
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    printed = run(SAMPLES / "deploy_to_jetson.sh", made("quantised", "llama"), "me@jetson")
    assert "on me@jetson: " in printed and Folder(tmp_path / "copied").manifest.target.sm == (87,)

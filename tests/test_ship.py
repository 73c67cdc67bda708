"""The shipped folder. These tests fetch no packages."""

import configparser
import os
import shlex
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pip
import pytest

import moeedge
from moeedge import MoeEdgeError
from moeedge.shipping import wheels

VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture
def asked(monkeypatch):
    """The commands for uv and pip. Only pip's own wheel arrives."""
    commands = []

    def run(command, *options, given=""):
        commands.append([*command, *options, given])
        for folder in [word.removeprefix("--dest=") for word in command if word.startswith("--dest=")]:
            root = Path(pip.__file__).parents[1]
            with zipfile.ZipFile(Path(folder) / f"pip-{pip.__version__}-py3-none-any.whl", "w") as wheel:
                for path in (
                    path for top in root.glob("pip*") for path in top.rglob("*") if path.suffix != ".pyc"
                ):
                    wheel.write(path, path.relative_to(root))
        return "tomli==2.0.1\n"

    monkeypatch.setattr(wheels, "_run", run)
    return commands


def test_the_folder_installs_with_no_index_and_answers(command, made, asked, tmp_path):
    command("ship", made("bundle"), "--python", VERSION, "-o", "shipped")
    folder = (tmp_path / "shipped").rename(tmp_path / "on the device")
    # The other packages come from this environment. Its own moeedge is an editable one, and so is not found.
    environment = os.environ | {
        "PYTHON": os.path.realpath(sys.executable),
        "PYTHONPATH": sysconfig.get_path("purelib"),
    }
    subprocess.run(["sh", folder / "install.sh"], env=environment, check=True)
    unit = configparser.ConfigParser()
    unit.read(folder / "moeedge.service")
    program, _, model, *_ = shlex.split(unit["Service"]["ExecStart"])
    words = "run", model, "-p", "Hello", "--max-tokens", "8"
    assert (
        subprocess.check_output([program, *words], env=environment, input="", text=True)
        == command(*words).out
    )
    assert "orin-nx" in subprocess.check_output([program, "plan", model], env=environment, text=True)


def test_packages_are_chosen_for_the_device_and_another_python_is_refused(made, asked, tmp_path):
    moeedge.ship(made("quantised"), tmp_path / "out", target="cpu", python="3.99", machine="AArch64")
    resolving, downloading = asked
    assert {"--python-version=3.99", "--python-platform=aarch64-manylinux_2_35"} < set(resolving)
    assert {"tomli==2.0.1", "--platform=manylinux2014_aarch64"} < set(downloading)
    done = subprocess.run(
        ["sh", tmp_path / "out/install.sh"],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and f"--python {VERSION}" in done.stderr


def test_a_failure_leaves_nothing_and_replaces_nothing(made, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    with pytest.raises(MoeEdgeError, match="uv could not get"):
        moeedge.ship(made("bundle"), tmp_path / "out")
    assert not list(tmp_path.iterdir())
    for model, out, message in (
        (made("bundle"), made("quantised"), "exists"),
        (made("quantised"), tmp_path, "--target"),
    ):
        with pytest.raises(MoeEdgeError, match=message):
            moeedge.ship(model, out)

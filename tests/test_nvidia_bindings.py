"""NVIDIA's real libraries, as far as they go with no GPU. They keep the stand-ins honest."""

import enum
import inspect
import re

import pytest
import tiny
from cuda.bindings import driver
from fake_cuda import Driver
from fake_tensorrt import RTX_ONLY, make_tensorrt

from moeedge import MoeEdgeError
from moeedge.backends.engines import recorder
from moeedge.backends.engines.index import read_index
from moeedge.store.folder import Folder


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_driver_stand_in_has_the_real_signatures():
    names = [name for name in dir(Driver) if name.startswith("cu")]
    assert {name: parameters(getattr(Driver(), name)) for name in names} == {
        name: parameters(getattr(driver, name)) for name in names
    }


@pytest.mark.parametrize("library", ["tensorrt", "tensorrt_rtx"])
def test_the_tensorrt_stand_in_has_the_real_names_and_signatures(library):
    real, rtx = pytest.importorskip(library), library == "tensorrt_rtx"
    classes = {
        name: each for name, each in vars(make_tensorrt(None, "", rtx=rtx)).items() if isinstance(each, type)
    }
    for class_name, fake in classes.items():
        names = (
            fake.__members__
            if issubclass(fake, enum.Enum)
            else [name for name in vars(fake) if name[0] != "_"]
        )
        for name in set(names) - (set() if rtx else RTX_ONLY):
            theirs, ours = getattr(getattr(real, class_name), name), getattr(fake, name)
            if inspect.isfunction(ours):
                # pybind11 gives each overload's signature in the docstring.
                overloads = re.findall(rf"{name}\((self: .*)\) ->", theirs.__doc__)
                found = [re.findall(r"(?:^|, )(\w+): ", overload) for overload in overloads]
                assert parameters(ours) in found, f"{class_name}.{name}"


@pytest.mark.parametrize(("family", "bits"), [*((family, 4) for family in tiny.COVERING), ("llama", 8)])
def test_tensorrt_rtx_builds_every_engine(made, tmp_path, family, bits):
    pytest.importorskip("tensorrt_rtx")
    bundle = tiny.build(made("quantised", family, bits), tmp_path / "bundle", "tensorrt", "rtx")
    graphs = read_index(Folder(bundle)).graphs
    assert {(bundle / "tensorrt" / f"{graph}.engine").read_bytes()[:4] for graph in graphs} == {b"vtrt"}


def test_tensorrt_s_own_message_is_passed_on(made, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(recorder.Recorder, "_unpadded", lambda self, x, _: self._trunk.op("Det", x))
    with pytest.raises(MoeEdgeError, match=r"(?s)trunk-000.*Det"):
        tiny.build(made("quantised"), tmp_path / "bundle", "tensorrt", "rtx")

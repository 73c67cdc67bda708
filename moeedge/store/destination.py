"""The folder that a command will write: where to stage its files, and how to put them in place."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from moeedge.errors import MoeEdgeError
from moeedge.model.files import FILE_MANAGER_FILES
from moeedge.store.manifest import MANIFEST, Kind, NewerFormat, read_manifest

_INNER_WORK = ".moeedge.partial"
_LEFT_ALONE = _INNER_WORK, "lost+found"  # A newly formatted volume has lost+found.
# The names of moeedge's own files. They are needed when a folder's manifest is too damaged to list them.
_OUR_NAMES = re.compile(
    r"(moeedge|tokenizer|calibration)\.json|(self-check|trace)\.safetensors"
    r"|(weights|cpu|cuda)/(outer|layer-\d+)\.(safetensors|bin)|cuda/((plan|cubins)\.json|sm\d+/\w+-\w+\.cubin)"
    r"|(onnx|tensorrt)/((trunk-\d+|group|layer-\d+/expert-\d+)\.(onnx|onnx\.data|engine))"
    r"|onnx/(graphs\.json|tables\.safetensors)|tensorrt/stamp\.json"
)


def check_for_link_loop(path: Path) -> None:
    """Raises OSError for a loop of symbolic links, which `Path.exists` would report as a free name."""
    with contextlib.suppress(FileNotFoundError):
        path.stat()


class Destination:
    """An output folder. If the folder exists, it is kept and only its contents are replaced.

    That is because it may be a mount point or the current folder, or have permissions that someone chose.
    """

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path = Path(os.path.realpath(path))
        self._kind = kind
        check_for_link_loop(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise self._not_ours()
        self.work = self._make_work_folder()
        self._old, self._ready = self.work / "old", self.work / "ready"

    def check_replaceable(self) -> None:
        """Only an empty folder, or an earlier output of the same kind, may be replaced."""
        entries = self._entries(self.path)
        if all(path.name in FILE_MANAGER_FILES for path in entries):
            return
        if not (self.path / MANIFEST).is_file():
            raise self._not_ours()
        inside = (path for top in entries for path in (top, *top.rglob("*")))
        names = [path.relative_to(self.path).as_posix() for path in inside if not path.is_dir()]
        try:
            manifest = read_manifest(self.path)
            kind = manifest.kind
            listed = {MANIFEST, *manifest.files}
        except NewerFormat:
            raise
        except MoeEdgeError:  # The manifest is damaged, which is a good reason to make the output again.
            start = (self.path / MANIFEST).read_bytes()[:256]  # A CPU bundle has a quantised model's files.
            built = b'"bundle"' in start or any((self.path / x).is_dir() for x in ("cpu", "cuda", "onnx"))
            kind = "bundle" if built else "quantised model" if b'"quantised model"' in start else self._kind
            listed = set(filter(_OUR_NAMES.fullmatch, names))
        if kind != self._kind:
            raise MoeEdgeError(f"{self.path} holds a {kind}, which this would replace. Choose another -o.")
        for name in names:
            if name not in listed and Path(name).name not in FILE_MANAGER_FILES:
                raise MoeEdgeError(
                    f"Replacing {self.path} would delete {self.path / name}. Move that, or choose another -o."
                )

    def replace_with(self, staged: Path) -> None:
        self.check_replaceable()
        if not self.path.exists():
            staged.rename(self.path)
            return
        try:
            self._old.mkdir()
            for entry in reversed(self._entries(self.path)):
                entry.rename(self._old / entry.name)
            staged.rename(self._ready)
        finally:
            self.finish_or_roll_back()

    def finish_or_roll_back(self) -> None:
        """Finishes a replacement if the new files were ready, and otherwise puts the old ones back."""
        for entry in self._entries(self._ready if self._ready.exists() else self._old):
            self.path.mkdir(exist_ok=True)
            entry.rename(self.path / entry.name)
        for folder in (self._old, self._ready):
            shutil.rmtree(folder, ignore_errors=True)

    def _make_work_folder(self) -> Path:
        """Makes the folder in which files are staged, and returns it.

        It lies beside the destination if files can be renamed from there into it, and otherwise inside it.
        Only its owner may read it, because the destination may be private.
        """
        beside = self.path.parent / f".{self.path.name}.partial"
        try:
            beside.mkdir(0o700, parents=True, exist_ok=True)
            handle, probe = tempfile.mkstemp(dir=beside)
            os.close(handle)
            try:
                Path(probe).replace(self.path / _INNER_WORK if self.path.exists() else probe)
            finally:
                Path(probe).unlink(missing_ok=True)
            (self.path / _INNER_WORK).unlink(missing_ok=True)
            return beside
        except OSError:
            with contextlib.suppress(OSError):
                beside.rmdir()
            if not self.path.exists():
                raise
        (self.path / _INNER_WORK).mkdir(0o700, exist_ok=True)
        return self.path / _INNER_WORK

    @staticmethod
    def _entries(folder: Path) -> list[Path]:
        """Lists a folder's entries with the manifest last, so that an incomplete folder never has one."""
        found = (path for path in folder.glob("*") if path.name not in _LEFT_ALONE)
        return sorted(found, key=lambda path: path.name == MANIFEST)

    def _not_ours(self) -> MoeEdgeError:
        return MoeEdgeError(f"{self.path} exists, and moeedge did not write it. Choose another -o.")

"""A copy of the model, rounded to nearest. It samples text, and stands in for a streamed checkpoint."""

from __future__ import annotations

import logging
import shutil
from functools import cached_property

from msgspec.structs import replace

from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reader
from moeedge.quant.allocate import narrowest_widths
from moeedge.quant.corpus import Corpus
from moeedge.quant.saved_work import SavedWork
from moeedge.quant.settings import QuantSettings
from moeedge.quant.weights import quantise_weights
from moeedge.quant.workers import Workers
from moeedge.store.folder import Folder
from moeedge.store.manifest import Manifest, Recipe
from moeedge.store.output import Output

logger = logging.getLogger(__name__)


class QuickCopy:
    """It is made on first use, as a run that resumes may not need it."""

    def __init__(self, manifest: Manifest, read: Reader, workers: Workers, output: Output | None) -> None:
        rounded = replace(manifest, spec=replace(manifest.spec, mtp=None), recipe=Recipe("rtn", 4, 0, []))
        self.manifest = rounded.with_widths(narrowest_widths(manifest.spec, QuantSettings("rtn")))
        self._read, self._workers = read, workers
        self._scratch = output and Output(output.work / "sampler")

    @cached_property
    def folder(self) -> Folder | None:
        """Every rank must ask for this, and only the leader gets it."""
        scratch, workers = self._scratch, self._workers
        if scratch:
            logger.info("Rounding a quick copy of the model, which calibration uses first.")
        quantise_weights(
            self.manifest, self._read, Corpus([], []), [], workers, SavedWork(None, workers), scratch
        )
        return scratch.so_far(self.manifest) if scratch else None

    def reader(self) -> Reader:
        assert self.folder
        read, device = dequantising(self.folder.weight_reader()), self._workers.device
        return lambda name: read(name).to(device)

    def close(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch.work, ignore_errors=True)

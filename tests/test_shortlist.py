"""The cuda back end scores again exactly the tokens that the shared rule picks."""

import numpy as np
import pytest
import tiny
from harnesses import CONTEXT, CudaHarness, stored

from moeedge.backends import Segment
from moeedge.backends.cuda import head
from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.state import BLOCK_ROWS
from moeedge.backends.cuda.tape import Tape
from moeedge.backends.cuda.workspace import Workspace
from moeedge.measure.random_model import RandomModel
from moeedge.store.head import CLASSES, rescored_rows, shortlist


def rescored(coarse_logits, bits, on_gpu, folder):
    """Runs the head from these coarse logits on. The residual is zero, so a rescored logit becomes zero."""
    model = RandomModel(tiny.spec_with_vocab(coarse_logits.shape[1]), bits)
    space = Workspace(model.manifest)
    tape = Tape(space, "batch", 1)
    head.logits(tape, tape.rows("residual", space.spec.hidden))
    _prepare, _coarse_head, *rest = tape.take_launches()
    plan = space.plan({"prefill": [], "batch": [], "head": rest})
    launcher = CudaHarness(on_gpu).launcher(model.manifest, plan, folder)
    read_file = stored(model.manifest, model.weight_reader(), folder).read_into
    backend = CudaBackend(space.spec, plan, read_file, launcher, CONTEXT)
    count, vocab = coarse_logits.shape
    launcher.memory.upload(
        backend.buffers["logits"], np.pad(coarse_logits, [(0, 0), (0, -vocab % BLOCK_ROWS)])
    )
    return backend.forward([Segment(backend.new_state(), 0, [0] * count, count)])[0].logits == 0


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("vocab", "bits"), [(200, 4), (257, 4), (2 * CLASSES + 77, 4), (2 * CLASSES + 77, 2)]
)
def test_cuda_rescores_the_shared_shortlist(tmp_path, vocab, bits, on_gpu):
    plain = np.random.default_rng(vocab).standard_normal(vocab, np.float32)
    negative = plain - 30
    tied = np.floor(4 * plain) + 0.5
    best_share_classes = plain + 10 * (np.arange(vocab) % CLASSES < 70)
    coarse_logits = np.array([plain, negative, tied, best_share_classes], np.float32)
    np.testing.assert_array_equal(
        rescored(coarse_logits, bits, on_gpu, tmp_path), shortlist(coarse_logits, rescored_rows(bits))
    )

"""The CPU's KV cache: its two types, threads that share a context, and layers that keep only their window."""

from itertools import pairwise

import numpy as np
import parity
import pytest
import tiny

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends import Segment
from moeedge.backends.cpu.backend import CpuBackend
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.backends.reference.rounding import RoundedReference
from moeedge.bundling import build
from moeedge.device.target import find_target
from moeedge.measure.random_model import RandomModel
from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer, Mlp, Spec

kv_types = pytest.mark.parametrize("kv_type", ["int8", "float16"])


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    layers = (
        Layer(Attention(3, 1, 64, 0.2, 1e4, window=each, sinks=True), Mlp(1, 64)) for each in (100, None, 300)
    )
    source = RandomModel(Spec(tiny.VOCAB, 64, 20_000, 1e-6, True, tuple(layers)))
    return build(source, tmp_path_factory.mktemp("windowed") / "bundle", find_target("cpu"), ["cpu"])


def opened(bundle, kv_type, context, threads=2):
    return tiny.on_backend(CpuBackend(bundle, MemoryLimits(context, kv_cache=kv_type), threads))


@kv_types
def test_threads_that_share_a_context_change_no_bit(windowed, kv_type):
    ids = tiny.tokens(1300)
    whole = opened(windowed, kv_type, 2000, threads=1).score(ids, 1270).logits
    for threads in (2, 5):
        backend = opened(windowed, kv_type, 2000, threads).scheduler.backend
        state, cuts = backend.new_state(), [0, 500, 1000, 1270, 1271, 1279, 1280, 1281, 1300]
        segments = (Segment(state, a, ids[a:b], (b - a) * (a >= 1270)) for a, b in pairwise(cuts))
        np.testing.assert_array_equal(np.vstack([backend.forward([x])[0].logits for x in segments]), whole)


@kv_types
def test_a_long_context_keeps_only_the_windows_and_gives_the_same_bits(windowed, kv_type):
    rings, plain = (opened(windowed, kv_type, context) for context in (20_000, 4000))
    states = [model.scheduler.backend.new_state() for model in (rings, plain)]
    assert [each.nbytes(4096) - each.nbytes(0) for each in states] == [
        states[1].nbytes(4096) // 3,
        states[1].nbytes(4096),
    ]
    ids = tiny.tokens(3000)
    # A longer turn, a change near the end, and a change from before the rings last went round.
    for prompt in (ids[:2600], ids, [*ids[:-3], 5], [*ids[:700], 5]):
        ours, theirs = (model.generate(prompt, 40, ignore_eos=True, logprobs=1) for model in (rings, plain))
        assert list(ours) == list(theirs) and ours.logprobs == theirs.logprobs
        assert ours.timing.cached_tokens > 2500 or len(prompt) < 2700


@pytest.mark.parametrize(
    ("kv_type", "rounding"), [("int8", parity.Int8Attention), ("float16", RoundedReference)]
)
def test_both_types_follow_the_reference_over_several_pages(windowed, kv_type, rounding):
    ran = parity.run(opened(windowed, kv_type, 20_000), tiny.tokens(1400), decoded=3)
    parity.assert_follows(windowed, ran, rounding=rounding)


def test_a_model_whose_keys_need_more_than_int8_gets_float16(tmp_path, command, caplog):
    """A huge bias that RoPE hardly turns adds the same to every score, but it fills INT8's range."""
    original = tiny.make_model("qwen2_moe")
    for layer in original.model.layers:
        layer.self_attn.k_proj.bias.view(-1, layer.self_attn.head_dim)[:, -1] = 1000
    path = tiny.quantize(tiny.save(original, tmp_path / "original"), tmp_path / "quantised", "rtn").path
    assert moeedge.load(path).scheduler.backend.kv_dtype == "float16"
    assert "gets a float16 KV cache" in caplog.text
    command("verify", path)
    with pytest.raises(MoeEdgeError, match="failed its self-check"):
        moeedge.load(path, kv_cache="int8")


def test_int8_takes_about_half_and_holds_what_overflows_fp16(made, overflowing):
    small, large = (
        moeedge.load(made("bundle"), kv_cache=each).scheduler.backend for each in (None, "Float16")
    )
    assert small.kv_dtype == "int8" and small.bytes_per_token(500) < large.bytes_per_token(500)
    parity.assert_follows(overflowing, parity.run(moeedge.load(overflowing), tiny.tokens(50)))


@pytest.mark.parametrize(
    ("backend", "kv_type"), [("onnxruntime", "int8"), ("reference", "int8"), ("cpu", "int4")]
)
def test_a_type_that_a_back_end_lacks_is_refused(made, backend, kv_type):
    with pytest.raises(MoeEdgeError, match=r"KV cache|kv_cache"):
        moeedge.load(made("quantised"), backend, kv_cache=kv_type)

"""The cuda back end's plans: in Triton's interpreter, and with `make test-gpu` on a real GPU."""

import numpy as np
import parity
import pytest
import tiny
import triton_language
from harnesses import CONTEXT, CudaHarness, stored
from interpreter import interpreted
from msgspec.structs import replace

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends import Draw, Segment
from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.build import record_plan
from moeedge.backends.cuda.head import sampling_programs
from moeedge.backends.cuda.state import Bound
from moeedge.backends.cuda.tape import Tape
from moeedge.backends.cuda.workspace import Workspace
from moeedge.bundling import build
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.measure.family_shapes import FAMILY_SHAPES
from moeedge.measure.random_model import SHAPES, RandomModel, manifest_for
from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer, Mlp, Router, Spec
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.settings import Settings

where = pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["interpreter", "gpu"]
)


def open_model(quantised, on_gpu):
    return moeedge.load(quantised, "cuda") if on_gpu else interpreted(quantised)


@where
@pytest.mark.parametrize("family", tiny.COVERING)
def test_two_prompts_in_a_row_follow_the_reference(made, family, on_gpu):
    model = open_model(made("quantised", family), on_gpu)
    model.scheduler.backend.chunk = 512 if on_gpu else 32  # The first prompt takes more than one.
    for ids in (tiny.tokens(600 if on_gpu else 54), tiny.tokens(6, seed=1)):
        parity.assert_follows(made("quantised", family), parity.run(model, ids, decoded=2))


@where
def test_generation_draws_what_the_host_would(made, on_gpu):
    models = open_model(made("quantised"), on_gpu), moeedge.load(made("quantised"), "reference")
    for penalty in (1.0, 0.2, 5.0):
        ours, theirs = (
            [
                token.id
                for token in model.generate(tiny.tokens(3), 3, ignore_eos=True, repetition_penalty=penalty)
            ]
            for model in models
        )
        assert ours == theirs


@where
def test_an_overflow_raises(overflowing, on_gpu):
    with pytest.raises(MoeEdgeError, match="not finite"):
        next(open_model(overflowing, on_gpu).generate(tiny.tokens(3)))


class Sampling:
    """The sampling kernels alone, on given logits."""

    def __init__(self, logits, on_gpu, folder):
        manifest = manifest_for(tiny.spec_with_vocab(len(logits)))
        space = Workspace(manifest)
        programs = {"prefill": [], "decode": [], "head": []} | sampling_programs(Tape(space, "batch", 1))
        plan = space.plan(programs)
        launcher = CudaHarness(on_gpu).launcher(manifest, plan, folder)
        self._backend = CudaBackend(manifest.spec, plan, lambda *_: None, launcher, CONTEXT)
        self._memory, self._state = launcher.memory, self._backend.new_state()
        self._bounds = self._backend.buffers[programs["top-k"][0].arguments["bounds"].buffer]
        self._start = np.array([0, -(1 << 31), -(1 << 31), logits.max().view(np.int32), 0])
        self._memory.upload(self._backend.buffers["logits"], logits)

    def draw(self, draw):
        self._memory.upload(self._bounds, self._start)
        return self._backend.forward([Segment(self._state, 0, [0], 1, draw)])[0].tokens[0]

    def bound(self):
        rank = self._memory.download(self._bounds)[[Bound.TOP_K, Bound.TOP_P]].max()
        return (
            -np.inf
            if rank == -(1 << 31)
            else (rank if rank >= 0 else rank ^ np.int32(0x7FFFFFFF)).view(np.float32)
        )


@where
@pytest.mark.parametrize("shift", [0, -30])
def test_filters_keep_the_tokens_that_transformers_keeps(tmp_path, on_gpu, shift):
    logits = np.random.default_rng(1).normal(shift, 3, 2500).astype(np.float32)
    sampling = Sampling(logits, on_gpu, tmp_path)
    for top_k, top_p in [(1, 1), (40, 1), (0, 0.0), (0, 0.9), (300, 0.7), (2499, 0.99)]:
        settings = Settings(temperature=1.4, top_k=top_k, top_p=top_p, seed=0)
        token = sampling.draw(Sampler(settings, [0], len(logits)).as_draw(0))
        kept = np.flatnonzero(tiny.chances(logits, settings))
        np.testing.assert_array_equal(np.flatnonzero(logits >= sampling.bound()), kept)
        assert token in kept


@where
def test_draws_follow_the_distribution(tmp_path, on_gpu):
    logits, likely = np.full(1100, -50, np.float32), [3, 1023, 1024, 1099]
    logits[likely] = 0.5 * np.log([0.1, 0.2, 0.3, 0.4])
    sampling = Sampling(logits, on_gpu, tmp_path)
    counts = np.bincount([sampling.draw(Draw(seed, temperature=0.5)) for seed in range(200)])
    np.testing.assert_allclose(counts[likely] / 200, [0.1, 0.2, 0.3, 0.4], atol=0.08)
    assert {sampling.draw(Draw(seed, temperature=0.5, min_p=0.6)) for seed in range(20)} == {1024, 1099}
    assert sampling.draw(Draw()) == 1099


@pytest.mark.parametrize("multiprocessors", [8, 16])
@pytest.mark.parametrize("shape", SHAPES)
def test_an_attention_layer_with_its_experts_takes_five_launches(shape, multiprocessors):
    layer = SHAPES[shape].layers[-1]
    plan = record_plan(manifest_for(replace(SHAPES[shape], layers=(layer,) * 2)), multiprocessors)
    functions = [plan.kernels[launch.kernel].function for launch in plan.programs["decode"]]
    assert functions == ["embed", "prepare", *["project", "attend", "add_product", "gate_up", "down"] * 2]


# Whole groups, so that attention prepares its own result. The second layer is dense, and has a window.
FUSED = Spec(
    70,
    128,
    700,
    1e-6,
    True,
    (
        Layer(Attention(2, 1, 32, 0.2, 1e4, qk_norm=True, gated=True), Mlp(5, 64, Router(2, True, shared=1))),
        Layer(Attention(2, 2, 64, 0.1, 1e4, window=66, sinks=True), Mlp(1, 100)),
    ),
)


@where
@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_a_token_has_the_same_bits_alone_in_a_batch_in_a_draft_and_beside_a_prompt(
    tmp_path, on_gpu, multiprocessors
):
    """The interpreter shuffles its programs, so this also fails if a join depends on their order."""
    source = RandomModel(FUSED, 4.5)
    plan = record_plan(source.manifest, multiprocessors)
    launcher = CudaHarness(on_gpu).launcher(source.manifest, plan, tmp_path)
    read_file = stored(source.manifest, source.weight_reader(), tmp_path).read_into
    backend = CudaBackend(FUSED, plan, read_file, launcher, CONTEXT)
    ids, (own, other) = (
        [token % FUSED.vocab for token in tiny.tokens(66)],
        (backend.new_state() for _ in range(2)),
    )

    def run(start, stop, *beside):
        output = backend.forward(
            [*beside, Segment(own, start, ids[start:stop], stop - start, None, True)], routes=True
        )[-1]
        return np.hstack([output.logits, *output.routes])

    # The three tokens cross from one split of the context to two.
    backend.forward([Segment(own, 0, ids[:63])])
    alone = np.vstack([run(at, at + 1) for at in range(63, 66)])
    run(63, 64, Segment(other, 0, [1], 1))
    np.testing.assert_array_equal(run(64, 65, Segment(other, 1, [2], 1)), alone[1:2])
    np.testing.assert_array_equal(run(65, 66, Segment(other, 2, ids[:9])), alone[2:])
    ids[63:], kept = [3, 4, 5], ids[63:]
    assert not np.array_equal(run(63, 66), alone)  # The next draft must overwrite these in the KV cache.
    ids[63:] = kept
    np.testing.assert_array_equal(run(63, 66), alone)
    if multiprocessors == 1:
        parity.assert_follows(source, parity.run(tiny.on_backend(backend), ids, decoded=3))


@where
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_a_prompt_has_the_same_bits_wherever_the_scheduler_cuts_it(made, family, on_gpu):
    model = open_model(made("quantised", family), on_gpu)
    ids, results = tiny.tokens(49), []
    for chunk in (512, 40):
        model.scheduler.backend.chunk = chunk
        model.scheduler.clear_cache()
        results.append(tiny.next_logits(model, ids))
    np.testing.assert_array_equal(*results)


@where
def test_more_segments_and_rows_than_one_step_takes(tmp_path, on_gpu):
    source = RandomModel(tiny.spec_with_vocab(40))
    plan = record_plan(source.manifest, 1)
    read_file = stored(source.manifest, source.weight_reader(), tmp_path).read_into
    launcher = CudaHarness(on_gpu).launcher(source.manifest, plan, tmp_path)
    backend = CudaBackend(source.manifest.spec, plan, read_file, launcher, CONTEXT)
    segments = [
        Segment(backend.new_state(), 0, [token], 1, Draw() if token % 2 else None) for token in range(34)
    ]
    outputs = backend.forward(segments)
    for number in (0, 31, 32, 33):
        [alone] = backend.forward([segments[number]._replace(draw=None)])
        if number % 2:
            assert outputs[number].tokens == [alone.logits.argmax()]
        else:
            np.testing.assert_array_equal(outputs[number].logits, alone.logits)
    whole, last = (backend.forward([Segment(segments[0].state, 0, range(34), n)])[0].logits for n in (34, 3))
    np.testing.assert_array_equal(whole[-3:], last)


def test_the_interpreter_s_short_cuts_change_nothing(made, monkeypatch):
    def logits():
        return tiny.next_logits(interpreted(made("quantised")), tiny.tokens(1))

    fast = logits()
    monkeypatch.setattr(triton_language, "short_cuts", False)
    np.testing.assert_array_equal(logits(), fast)


@pytest.mark.gpu
def test_replay_equals_eager_and_repeats(made):
    def logits(**options):
        model, ids = moeedge.load(made("quantised"), "cuda", **options), tiny.tokens(300)
        return [tiny.next_logits(model, ids[:end]) for end in range(200, 300)]

    np.testing.assert_array_equal(logits(), logits(eager=True))
    np.testing.assert_array_equal(logits(), logits())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next", "gpt_oss", *tiny.COVERING[-3:]])
def test_every_kernel_runs(made, family):
    """`make test-gpu` runs this under compute-sanitizer too."""
    model = moeedge.load(made("quantised", family), "cuda", context=80)
    settings = {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "seed": 0, "ignore_eos": True}
    first, again = (list(model.generate(tiny.tokens(70), 4, **settings)) for _ in range(2))
    assert first == again and len(first) == 4


@pytest.mark.gpu
def test_a_large_allocation_is_mapped_in_pieces():
    cuda, size = Cuda("cuda"), (1 << 30) + 12345
    data = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    tensor = cuda.allocate((size,), np.dtype(np.uint8))
    assert not cuda.download(tensor.rows(1000, size - 1000)).any()
    assert np.array_equal(cuda.download(cuda.upload(tensor, data)), data)
    cuda.free(tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [*SHAPES, "Gemma-4-26B-A4B", "Nemotron-3-Nano", "GLM-4.7-Flash"])
def test_real_shapes_are_right_deep_in_the_context_and_their_joins_never_race(tmp_path, shape):
    """racecheck sees only shared memory, and so not the joins between programs, which meet in global memory.

    Two tokens take turns here. A join that ran too early would read the other token's parts.
    """
    if shape in SHAPES:
        spec = replace(SHAPES[shape], layers=SHAPES[shape].layers[-2:], vocab=20_000)
    else:  # These have fewer experts, which take long to make.
        layers = FAMILY_SHAPES[shape].layers[1:3]
        layers = [replace(x, mlp=replace(x.mlp, experts=min(x.mlp.experts, 16))) for x in layers]
        spec = replace(FAMILY_SHAPES[shape], layers=tuple(layers))
    source, ids = RandomModel(spec), np.random.default_rng(0).integers(spec.vocab, size=2200).tolist()
    model = moeedge.load(build(source, tmp_path / "bundle", detect.detect_target(), ["cuda"]).path)
    parity.assert_follows(source, parity.run(model, ids, decoded=4))

    def step(token):
        return tiny.next_logits(model, [*ids, token])

    first = [step(token) for token in (0, 1)]
    assert all(np.array_equal(step(turn % 2), first[turn % 2]) for turn in range(10_000))

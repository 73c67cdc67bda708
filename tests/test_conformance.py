"""Each operation of each back end against the reference, on seeded, ragged shapes and mixed widths."""

import dataclasses

import numpy as np
import pytest
import torch
from harnesses import CpuHarness, CudaHarness
from msgspec.structs import replace
from stand_ins import ISAS

from moeedge.backends.reference.operations import Reference
from moeedge.measure.random_model import manifest_for, random_weight
from moeedge.model.decoder import run_mixer
from moeedge.model.mixers import Attention, Convolution, DeltaNet
from moeedge.model.names import FINAL_NORM, LayerNames, Weight
from moeedge.model.spec import Glu, Layer, Mlp, Router, Spec
from moeedge.store.head import COARSE_HEAD
from moeedge.store.weights import GROUP, HADAMARD, WIDTHS, Matrix, code_range, dequantise

HARNESSES = [
    *map(CpuHarness, ISAS),
    CudaHarness(on_gpu=False),
    pytest.param(CudaHarness(on_gpu=True), marks=pytest.mark.gpu),
]
NAMES = LayerNames(0)
# Key/value heads, heads sharing each, head size, experts, active experts, their width, hidden size, tokens.
SHAPES = [
    (1, 1, 2, 1, 1, 5, 3, 1),
    (2, 3, 34, 37, 2, 70, 200, 9),
    (3, 2, 128, 3, 2, 330, 520, 70),
    (1, 18, 64, 9, 3, 64, 1024, 12),
]
ATTENTIONS = [
    {},
    {"qk_norm": True, "pass_through_dim": 20, "window": 4},
    {"bias": True, "output_bias": True, "sinks": True, "window": 37},
    {"sinks": True},
]
ROUTERS = [
    {},
    {},
    {"bias": "logit", "shared": 1},
    {"score": "sigmoid", "bias": "selection", "scale": 2.5, "shared": 2, "shared_gate": True},
]


class Bench:
    """One random layer."""

    def __init__(self, harness, number, folder, mixer=None, output_bits=None, rotated=True):
        self.harness, self.folder, self.random = harness, folder, np.random.default_rng(number)
        kv_heads, sharing, size, experts, active, width, hidden, self.count = SHAPES[number]
        self.mixer = mixer or Attention(kv_heads * sharing, kv_heads, size, 0.3, 900.0, **ATTENTIONS[number])
        router = Router(active, renormalise=number < 2, **ROUTERS[number])
        activation = Glu(1.7, 1.0, 1.0) if number == 2 else Glu()
        self.mlp = Mlp(experts + router.shared, width, router, bias=number == 2, activation=activation)
        self.spec = Spec(30 + 1500 * number, hidden, 512, 1e-5, True, (Layer(self.mixer, self.mlp),))
        shapes = self.spec.layer_weights(0) | self.spec.outer_weights()
        shapes[COARSE_HEAD] = Weight("output", (self.spec.vocab, hidden))
        widths = {name: WIDTHS[(at + number) % len(WIDTHS)] for at, name in enumerate(shapes)}
        widths[COARSE_HEAD] = (5, 3, 4, 2)[number]
        widths |= {NAMES.output: output_bits} if output_bits else {}
        self.manifest = manifest_for(self.spec, scale_bits=16 if number == 2 else 8).with_widths(widths)
        self.stored = {name: random_weight(each, widths[name], self.random) for name, each in shapes.items()}
        self.manifest = replace(self.manifest, rotated=rotated)
        for name, each in self.stored.items():
            self.stored[name] = (
                dataclasses.replace(each, rotated=rotated) if isinstance(each, Matrix) else each
            )
        self.reference = Reference(
            self.spec, lambda name: torch.tensor(dequantise(self.stored[name])), [[0] * self.count]
        )

    def rows(self, width):
        return self.random.standard_normal((self.count, width), np.float32)

    def compare(self, operation, *inputs):
        """The back end's rows and choices, and the reference's rows."""
        return *self.run(operation, *inputs), operation(self.reference, *map(torch.tensor, inputs)).numpy()

    def run(self, operation, *inputs, head=False):
        return self.harness.run(self.manifest, self.stored.__getitem__, self.folder, operation, inputs, head)

    def experts(self, ops, x):
        return ops.add_experts(x, x, ops.route(x, self.mlp, NAMES), self.mlp, NAMES)


@pytest.fixture(params=HARNESSES, ids=lambda harness: harness.name)
def harness(request):
    return request.param


@pytest.fixture(params=range(len(SHAPES)))
def bench(request, harness, tmp_path):
    return Bench(harness, request.param, tmp_path)


def worst_error(ours, expected):
    return float(np.abs(ours - expected).max() / np.sqrt(np.square(expected).mean()))


@pytest.mark.parametrize(
    ("number", "bits"), [*((1, bits) for bits in WIDTHS), (0, 3), (2, 5), (2, 2), (3, 8)]
)
def test_linear_is_exact_on_inputs_that_int8_holds(harness, number, bits, tmp_path):
    check_linear(Bench(harness, number, tmp_path, output_bits=bits))


@pytest.mark.parametrize("bits", [4, 5])
def test_imported_codes_with_no_rotation_are_exact_too(harness, bits, tmp_path):
    check_linear(Bench(harness, 2, tmp_path, output_bits=bits, rotated=False))


@pytest.mark.parametrize("bits", [3, 6])
def test_an_h100_s_tiling_is_exact_too(bits, tmp_path):
    check_linear(Bench(CudaHarness(on_gpu=False, multiprocessors=132), 1, tmp_path, output_bits=bits))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("isa", ISAS, ids=str)
def test_a_prompt_of_many_tiles_is_exact_too(isa, bits, tmp_path):
    check_linear(Bench(CpuHarness(isa), 2, tmp_path, output_bits=bits))


def check_linear(bench):
    width, matrix = bench.mixer.heads * bench.mixer.head_dim, bench.stored[NAMES.output]
    whole, possible = width // GROUP * GROUP, code_range(matrix.bits)
    codes = bench.random.integers(-127, 128, (bench.count, whole // GROUP, GROUP))
    codes[-1] = codes[:, :, 0] = -127
    matrix.codes[0], matrix.codes[1] = possible[0], possible[-1]  # The largest sums that there can be.
    x = np.zeros((bench.count, width), np.float32)
    x[:, :whole] = (codes @ matrix.rotation).reshape(bench.count, -1) * matrix.input_scale[:whole] / 127
    ours, _, expected = bench.compare(
        lambda ops, residual, x: ops.add_linear(residual, x, NAMES.output), bench.rows(bench.spec.hidden), x
    )
    assert worst_error(ours, expected) < 1e-4


def test_attention(bench):
    mixer = bench.mixer
    inputs = (bench.rows(heads * mixer.head_dim) for heads in (mixer.heads, mixer.kv_heads, mixer.kv_heads))
    ours, _, expected = bench.compare(lambda ops, *rows: ops.attend(*rows, mixer, NAMES, None), *inputs)
    assert worst_error(ours, expected) < 0.015


@pytest.mark.parametrize("number", range(len(SHAPES)))
@pytest.mark.parametrize("isa", ISAS, ids=str)
def test_attention_is_exact_on_inputs_that_int8_holds(isa, number, tmp_path):
    """Only the 16-bit weights are then rounded."""
    kv_heads, sharing, *_ = SHAPES[number]
    mixer = Attention(
        kv_heads * sharing, kv_heads, 128, 0.3, 10.0, pass_through_dim=126, window=number * 140 or None
    )
    bench = Bench(CpuHarness(isa, "int8"), number, tmp_path, mixer)
    bench.count = 300
    bench.reference = Reference(bench.spec, None, [[0] * bench.count])

    def held(heads, largest):
        codes = bench.random.integers(-largest // 2, largest // 2, (bench.count, heads, 2, GROUP))
        codes[:, :, 1, 5] = largest
        scales = 2.0 ** bench.random.integers(-7, -3, (bench.count, heads, 1, 1)) * (1 - 2**-20)
        return (codes * scales @ HADAMARD).reshape(bench.count, -1).astype(np.float32)

    query, keys, values = held(mixer.heads, isa.largest_byte), held(kv_heads, 127), held(kv_heads, 127)
    query[1:], keys[1:] = _before_rope(query[1:], mixer.heads), _before_rope(keys[1:], kv_heads)
    ours, _, expected = bench.compare(
        lambda ops, *rows: ops.attend(*rows, mixer, NAMES, None), query, keys, values
    )
    assert worst_error(ours, expected) < 2e-3


@pytest.mark.parametrize("spoiled", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("isa", ISAS, ids=str)
def test_an_int8_kv_cache_hides_no_overflow(isa, value, spoiled, tmp_path):
    bench = Bench(CpuHarness(isa, "int8"), 0, tmp_path)
    bench.count = 3
    inputs = [bench.rows(bench.mixer.head_dim) for _ in range(3)]
    inputs[spoiled][1, 0] = value
    ours, _ = bench.run(lambda ops, *rows: ops.attend(*rows, bench.mixer, NAMES, None), *inputs)
    assert np.isfinite(ours).all(1).tolist() == [True, False, spoiled == 0]


def _before_rope(keys, kv_heads):
    """Turns each head back by its position, so that RoPE makes it what it was."""
    heads, angles = keys.reshape(len(keys), kv_heads, -1).copy(), np.arange(1, len(keys) + 1)[:, None]
    turned = (heads[..., 0] + 1j * heads[..., 1]) * np.exp(-1j * angles)
    heads[..., 0], heads[..., 1] = turned.real, turned.imag
    return heads.reshape(keys.shape)


@pytest.mark.parametrize(
    "mixer",
    [
        Convolution(530, 3),
        DeltaNet(1, 3, 20, 70, 4),
        Attention(4, 2, 18, 0.3, 900.0, row_norm=True, gated=True, bias=True),
    ],
    ids=lambda mixer: type(mixer).__name__,
)
def test_other_mixers(harness, tmp_path, mixer):
    bench = Bench(harness, 1, tmp_path, mixer)
    x = bench.rows(bench.spec.hidden)
    ours, _, expected = bench.compare(lambda ops, x: run_mixer(ops, bench.spec, 0, x), x)
    assert np.linalg.norm(ours - expected) < 1.5 * harness.tolerance * np.linalg.norm(expected - x)


def test_routing_and_experts(bench):
    x = bench.rows(bench.spec.hidden)
    ours, [choices], expected = bench.compare(bench.experts, x)
    # Routers are FP16, which may turn a near tie.
    same = (choices == bench.reference.routes[0].numpy()).all(1)
    assert same.mean() > 0.97
    assert np.linalg.norm((ours - expected)[same]) < bench.harness.tolerance * np.linalg.norm(expected - x)


def test_ties_go_to_the_first_experts_and_leave_the_rest_unused(harness, tmp_path):
    bench = Bench(harness, 1, tmp_path)
    bench.stored[NAMES.router][:] = 0
    x = bench.rows(bench.spec.hidden)
    ours, [choices] = bench.run(bench.experts, x)
    assert (choices == [0, 1]).all()
    routing = torch.tensor(choices).long(), torch.full(choices.shape, 0.5)
    expected = bench.reference.add_experts(*[torch.tensor(x)] * 2, routing, bench.mlp, NAMES).numpy()
    assert np.linalg.norm(ours - expected) < harness.tolerance * np.linalg.norm(expected - x)


def test_the_head_rescores_its_best_rows_and_few_others(bench):
    x = bench.rows(bench.spec.hidden)[:2]
    draft, exact = (
        each.numpy()
        for each in bench.reference.linear(torch.tensor(x), FINAL_NORM, [COARSE_HEAD, bench.spec.head])
    )
    ours, _ = bench.run(lambda ops, x: ops.logits(x), x, head=True)
    rescored = np.abs(ours - exact) < 1e-5 * exact.std()
    least, counts = bench.manifest.rescored_rows, rescored.sum(1)
    assert np.take_along_axis(rescored, np.argsort(-draft)[:, : least * 3 // 4], 1).all()
    assert min(least, bench.spec.vocab) <= counts.min() <= counts.max() < 1.3 * least
    assert worst_error(np.where(rescored, draft, ours), draft) < 6 * bench.harness.tolerance

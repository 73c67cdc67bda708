"""Single kernels on seeded random shapes, where nothing discontinuous can hide an error."""

import numpy as np
import pytest
import torch
from stand_ins import ISAS, runnable

from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.kernels.attention import scratch_floats
from moeedge.backends.cpu.layout import _region
from moeedge.backends.cpu.pack import pack_weight
from moeedge.backends.cpu.recorder import Recorder
from moeedge.backends.cpu.threads import Threads
from moeedge.backends.reference.operations import Reference
from moeedge.model.rope import rope_table
from moeedge.model.spec import FINAL_NORM, Attention, Bank, Layer, LayerNames, Router, Spec, Weight
from moeedge.store.weights import (
    DRAFT_HEAD,
    GROUP,
    HADAMARD,
    RESCORED_ROWS,
    Matrix,
    Table,
    dequantise,
    round_up,
)

pytestmark = [pytest.mark.parametrize("isa", ISAS, ids=str), pytest.mark.parametrize("seed", range(6))]
NAMES = LayerNames(0)


class Bench:
    """One random layer, packed for the kernels and open to the reference."""

    def __init__(self, isa, seed):
        self.random = random = np.random.default_rng(seed)
        kv_heads, sharing, half, experts, width, hidden, self.count = map(
            int, random.integers(1, [4, 8, 70, 80, 200, 300, 300])
        )
        self.mixer = Attention(kv_heads * sharing, kv_heads, 2 * half, 0.3, 900.0, qk_norm=bool(seed % 2))
        self.bank = Bank(experts, width, Router(min(experts, 1 + seed), renormalise=seed < 3))
        self.spec = Spec(
            int(random.integers(2, 9000)), hidden, 512, 1e-5, True, (Layer(self.mixer, self.bank),)
        )
        shapes = self.spec.layer_weights(0) | self.spec.outer_weights()
        shapes[DRAFT_HEAD] = Weight("output", (self.spec.vocab, hidden))
        self.stored = {name: self._random_weight(name, weight) for name, weight in shapes.items()}
        self.regions = {
            name: _region(shapes[name], 0, getattr(w, "bits", 0)) for name, w in self.stored.items()
        }
        self.team = Threads(load_kernels(runnable(isa)), 2, scratch_floats(isa, 512))
        self.ops = Recorder(self.spec, self, isa, 512, 2)
        self.reference = Reference(
            self.spec, lambda name: torch.tensor(dequantise(self.stored[name])), [[0] * self.count]
        )

    def __getitem__(self, name):
        parts = pack_weight(self.stored[name], self.regions[name], 1.0)
        return np.frombuffer(b"".join(part.tobytes() for part in parts), np.uint8)

    def _random_weight(self, name, weight):
        random = self.random
        if name in (NAMES.mixer_norm, NAMES.bank_norm, FINAL_NORM):
            return np.ones(weight.shape, np.float32)
        if weight.role == "float":
            return random.normal(0, 0.4, weight.shape).astype(np.float16).astype(np.float32)
        rows, inputs = weight.shape
        if weight.role == "table":
            return Table(random.integers(-127, 128, weight.shape, np.int8), random.random(rows, np.float32))
        bits, padded = int(random.choice([4, 8])), round_up(inputs, GROUP)
        lowest, highest, groups = (-8, 7, padded // GROUP) if bits == 4 else (-127, 127, 1)
        codes = random.integers(lowest, highest + 1, (rows, padded), np.int8)
        codes[0], codes[-1] = lowest, highest
        scales = random.uniform(0.1, 0.2, (rows, groups)) / highest
        return Matrix(
            bits, codes, scales.astype(np.float16), random.uniform(0.5, 2, inputs).astype(np.float32)
        )

    def rows(self, purpose, width):
        rows = self.ops.rows(purpose, width)
        rows[: self.count] = self.random.normal(size=(self.count, width))
        return rows, torch.tensor(rows[: self.count])

    def run(self, result):
        for batch in (self.ops.all_rows, self.ops.wanted_rows, self.ops.head_rows):
            batch[:] = 0, self.count, 0
        for mixer, angles in self.ops.angles.items():
            angles[:] = rope_table(mixer, 0, len(angles))
        self.team.link(self.ops.take_calls())()
        return result[: self.count]


def worst_error(ours, expected):
    return float(np.abs(ours - np.asarray(expected)).max() / np.asarray(expected).std())


def test_linear_is_exact_on_inputs_that_int8_holds(isa, seed):
    bench = Bench(isa, seed)
    width = bench.mixer.heads * bench.mixer.head_dim
    matrix, whole = bench.stored[NAMES.output], width // GROUP * GROUP
    codes = bench.random.integers(-127, 128, (bench.count, whole // GROUP, GROUP))
    codes[0], codes[:, :, 0] = -127, -127  # With the rows of extreme weights, the largest sums there can be.
    x, _ = bench.rows("x", width)
    x[:] = 0
    x[: bench.count, :whole] = (codes @ HADAMARD).reshape(bench.count, -1) * matrix.input_scale[:whole] / 127
    residual, before = bench.rows("residual", bench.spec.hidden)
    expected = bench.reference.add_linear(before, torch.tensor(x[: bench.count]), NAMES.output)
    assert worst_error(bench.run(bench.ops.add_linear(residual, x, NAMES.output)), expected) < 1e-4


def test_attention(isa, seed):
    bench = Bench(isa, seed)
    mixer = bench.mixer
    heads = {"query": mixer.heads, "key": mixer.kv_heads, "value": mixer.kv_heads}
    ours, theirs = zip(
        *(bench.rows(name, count * mixer.head_dim) for name, count in heads.items()), strict=True
    )
    expected = bench.reference.attend(*theirs, mixer, NAMES)
    assert worst_error(bench.run(bench.ops.attend(*ours, mixer, NAMES)), expected) < 0.01


def test_routing_and_experts(isa, seed):
    bench = Bench(isa, seed)
    x, before = bench.rows("x", bench.spec.hidden)
    routing = bench.reference.route(before, bench.bank, NAMES)
    expected = bench.reference.add_experts(before, routing, bench.bank, NAMES) - before
    ours = bench.run(bench.ops.add_experts(x, bench.ops.route(x, bench.bank, NAMES), bench.bank, NAMES))
    np.testing.assert_array_equal(bench.ops.routes[0][: bench.count], routing.experts)
    assert np.linalg.norm(ours - before.numpy() - expected.numpy()) < 0.02 * expected.norm()


def test_the_head_rescores_its_best_rows_and_few_others(isa, seed):
    bench = Bench(isa, seed)
    bench.count = 1 + seed
    x, before = bench.rows("x", bench.spec.hidden)
    draft, exact = (
        each.numpy() for each in bench.reference.linear(before, FINAL_NORM, [DRAFT_HEAD, bench.spec.head])
    )
    ours = bench.run(bench.ops.logits(x))
    rescored = np.abs(ours - exact) < 1e-5 * exact.std()
    assert np.take_along_axis(rescored, np.argsort(-draft)[:, : RESCORED_ROWS * 3 // 4], 1).all()
    assert (
        min(RESCORED_ROWS, bench.spec.vocab)
        <= rescored.sum(1).min()
        <= rescored.sum(1).max()
        < 1.3 * RESCORED_ROWS
    )
    assert worst_error(np.where(rescored, draft, ours), draft) < 0.15

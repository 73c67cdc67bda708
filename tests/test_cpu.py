"""The CPU back end on every instruction set, against the reference on the same quantised weights."""

import gc
import re
import subprocess
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import parity
import pytest
import tiny
from stand_ins import ISAS, runnable

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends.cpu import compiler
from moeedge.backends.cpu.backend import CpuBackend
from moeedge.backends.cpu.isa import Avx512Vnni, Isa
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.device import limits
from moeedge.model.names import LayerNames
from moeedge.store.folder import Folder
from moeedge.store.layout import PAGE_BYTES


def on_cpu(bundle, isa=None, threads=2, kv_type=None):
    return tiny.on_backend(
        CpuBackend(Folder(bundle), MemoryLimits(700, kv_cache=kv_type), threads, isa and runnable(isa))
    )


@pytest.mark.parametrize("isa", ISAS, ids=str)
@pytest.mark.parametrize("family", tiny.COVERING)
@pytest.mark.parametrize(("bits", "kv_type"), [(4, "int8"), (8, "int8"), (8, "float16")])
def test_logits_and_routes_follow_the_reference(made, isa, family, bits, kv_type):
    ids = tiny.tokens(600)  # More than one chunk, and more than two pages of the cache.
    model = on_cpu(made("bundle", family, bits), isa, kv_type=kv_type)
    ran = parity.run(model, ids, decoded=8)
    parity.assert_follows(made("quantised", family, bits), ran, rounding=parity.rounding_of(family, model))


@pytest.mark.parametrize("isa", ISAS, ids=str)
@pytest.mark.parametrize("family", tiny.COVERING)
def test_a_token_s_logits_depend_on_neither_batch_nor_threads(made, isa, family):
    ids, bundle = tiny.tokens(530), made("bundle", family)
    together = on_cpu(bundle, isa, threads=1).logits(ids)
    stepwise = on_cpu(bundle, isa, threads=3)
    for length in [1, 2, 4, 7, 11, 16, 22, 29, 40, 255, 256, 257, 258, 530, 33]:
        np.testing.assert_array_equal(tiny.next_logits(stepwise, ids[:length]), together[length - 1])


def test_wide_heads_and_many_experts(tmp_path):
    shape = {"head_dim": 128, "num_experts": 70, "num_experts_per_tok": 9, "num_attention_heads": 14}
    original = tiny.make_model("qwen3_moe", **shape, vocab_size=5000, hidden_size=200, norm_topk_prob=True)
    tiny.quantize(tiny.save(original, tmp_path / "original"), tmp_path / "quantised", "rtn")
    ran = parity.run(moeedge.load(tmp_path / "quantised"), tiny.tokens(70), decoded=4)
    parity.assert_follows(tmp_path / "quantised", ran)


def test_the_residual_may_pass_the_range_of_fp16(tmp_path):
    original = tiny.make_model("granitemoe", embedding_multiplier=3e6, residual_multiplier=4e5)
    tiny.quantize(tiny.save(original, tmp_path / "original"), tmp_path / "quantised", "rtn", bits=8)
    ids = tiny.tokens(30)
    parity.assert_follows(tmp_path / "quantised", parity.run(moeedge.load(tmp_path / "quantised"), ids))
    assert parity.quantisation_error(tmp_path / "original", tmp_path / "quantised", ids).max() < 0.01


@pytest.mark.parametrize("isa", ISAS, ids=str)
def test_an_overflow_raises(overflowing, tmp_path, isa):
    with pytest.raises(MoeEdgeError, match="not finite"):
        on_cpu(tiny.build(overflowing, tmp_path / "bundle"), isa, kv_type="float16").score(tiny.tokens(20))


def test_a_wrong_kernel_fails_the_self_check(made, monkeypatch):
    class Faulty(Isa):
        name = "faulty"

        def widen(self, sums, factor):
            return super().widen(sums & 0xFFFF, factor)

    monkeypatch.setattr("moeedge.backends.cpu.backend.choose_isa", Faulty)
    with pytest.raises(MoeEdgeError, match=r"self-check.*faulty"):
        moeedge.load(made("bundle"))


def test_an_isa_can_be_forced_and_is_named(made, monkeypatch):
    monkeypatch.setenv("MOEEDGE_CPU_ISA", "Portable")
    assert moeedge.load(made("bundle"), threads=1).backend == "cpu (portable, 1 thread)"
    monkeypatch.setenv("MOEEDGE_CPU_ISA", "mmx")
    with pytest.raises(MoeEdgeError, match=r"mmx.*portable"):
        moeedge.load(made("bundle"))


@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="compiles for x86-64")
def test_vnni_compiles_to_its_own_instruction():
    machine = compiler.target_machine(Avx512Vnni())
    assembly = machine.emit_assembly(compiler.optimise(compiler.emit_kernels(Avx512Vnni()), machine))
    assert re.search(r"vpdpbusd\s.*zmm", assembly)


def test_an_expert_is_one_aligned_run_of_bytes(made):
    manifest, names = Folder(made("bundle")).manifest, LayerNames(1)
    in_file, regions = manifest.weights, manifest.regions(1)
    for expert in range(manifest.spec.layers[1].mlp.experts):
        gate_up, down = in_file[names.gate_up(expert)], in_file[names.down(expert)]
        assert gate_up.offset % PAGE_BYTES == 0
        assert 0 <= down.offset - gate_up.offset - regions[names.gate_up(expert)].size < 256


def test_the_kernels_load_where_a_small_gap_lies_far_from_the_free_addresses():
    script = (
        "import mmap; from moeedge.backends.cpu import compiler, isa;"
        "gap, wall = mmap.mmap(-1, 200 << 10), mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, 0);"
        "gap.close(); compiler.load_kernels(isa.Isa())"
    )
    compiler.load_kernels(Isa())
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_damaged_kernel_cache_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEEDGE_CACHE", str(tmp_path))
    compiler.load_kernels(Isa())
    [cached] = (tmp_path / "kernels").iterdir()
    whole = cached.read_bytes()
    cached.write_bytes(whole[:-1000])
    compiler.load_kernels(Isa())
    assert cached.read_bytes() == whole


def test_the_kernel_cache_s_key_does_not_depend_on_the_order_of_imports():
    script = "from moeedge.backends.cpu import {}, compiler; print(compiler._fingerprint())"
    printed = {
        subprocess.check_output([sys.executable, "-c", script.format(x)]) for x in ("needs", "compiler")
    }
    assert printed == {f"{compiler._fingerprint()}\n".encode()}


def test_threads_end_with_the_model(made):
    gc.collect()
    before = threading.active_count()
    model = moeedge.load(made("bundle"), threads=4)
    assert threading.active_count() == before + 3
    del model
    gc.collect()
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 6),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "3:memory:/x\n2:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
    ],
)
def test_threads_respect_affinity_and_container_limits(tmp_path, monkeypatch, membership, files, threads):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)))
    assert limits.default_threads() == threads

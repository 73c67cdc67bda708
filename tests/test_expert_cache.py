"""Running within a memory budget gives the resident run's logits, or an error."""

import json
import multiprocessing
import re
import subprocess
import sys

import numpy as np
import pytest
import tiny
from conftest import ORIN
from interpreter import Interpreter, interpreted

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends.cpu import backend as cpu
from moeedge.backends.cpu import recorder
from moeedge.backends.cpu.needs import buffer_bytes
from moeedge.backends.cuda import driver
from moeedge.backends.cuda.build import record_plan
from moeedge.backends.engines import loading as engines
from moeedge.backends.experts import budget
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.policy import ABSENT, LfuPolicy, smallest_pool
from moeedge.backends.experts.usage import MemoryUse
from moeedge.bundling import build
from moeedge.device.target import find_target
from moeedge.language_model import Model
from moeedge.measure.random_model import RandomModel
from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer, Mlp, Router, Spec
from moeedge.store.folder import Folder
from moeedge.store.pieces import Pieces


@pytest.fixture
def squeeze(monkeypatch):
    """Gives whatever is loaded next the least pool, and this share of the other experts."""

    def to(share):
        def fit_budget(needs, request, free):
            least = smallest_pool(needs.experts)
            return budget.Allocation(request.context, least + int(share * (needs.all_experts - least)))

        for module in (cpu, driver, engines):
            monkeypatch.setattr(module, "fit_budget", fit_budget)

    return to


def all_logits(model, ids, steps):
    decoded = [tiny.next_logits(model, ids[:end]) for end in range(len(ids) - steps, len(ids))]
    return np.vstack([*decoded, model.logits(ids[::-1])])


@pytest.mark.parametrize("seed", range(10))
def test_slots_never_overlap_and_hold_what_is_in_use(seed):
    random = np.random.default_rng(seed)
    sizes = [random.choice([10, 15, 20], count).tolist() for count in (6, 0, 9, 4)]
    pool = smallest_pool(sizes) + int(random.integers(100)) * (seed % 2)
    policy = LfuPolicy(sizes, random.random(19), pool)
    for layer in random.choice([0, 2, 3], 200):
        needed = policy.use(layer, random.integers(len(sizes[layer]), size=(random.integers(5), 3)))
        policy.expect(2 if layer != 2 else 0, random.permutation(6).tolist(), most=3)
        spans = sorted(
            (at, at + size) for at, size in zip(policy.offsets, policy.sizes, strict=True) if at != ABSENT
        )
        assert ABSENT not in policy.offsets[needed]
        assert (np.diff([0, *np.ravel(spans), pool]) >= 0).all()


def test_a_hot_expert_outlasts_a_scan_and_cools_in_the_end():
    policy = LfuPolicy([[1] * 4] * 3, [0.9, *[0.01] * 11], pool=5)
    for layer in (1, 2):
        policy.use(layer, np.arange(4)[None])
    assert policy.offsets[0] != ABSENT
    for _ in range(300):
        for layer in range(3):
            policy.use(layer, np.array([[2, 3]]))
    assert policy.offsets[0] == ABSENT


@pytest.mark.parametrize("share", [0, 0.4, 0.9])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "lfm2_moe", "qwen3_next", "gpt_oss"])
def test_the_cpu_s_logits_are_the_resident_run_s(made, squeeze, monkeypatch, family, share):
    def coldest_first(sizes, shares, pool):
        return LfuPolicy(sizes, [1 - each for each in shares], pool)

    ids, resident = tiny.tokens(560), moeedge.load(made("bundle", family))
    if share == 0.9:  # Otherwise so full a pool may lack only experts that this text never chooses.
        monkeypatch.setattr("moeedge.backends.cpu.paging.LfuPolicy", coldest_first)
    squeeze(share)
    paged = moeedge.load(made("bundle", family))
    np.testing.assert_array_equal(all_logits(paged, ids, 30), all_logits(resident, ids, 30))
    assert resident.scheduler.backend.traffic is None and paged.scheduler.backend.traffic.misses > 0


def test_threads_read_where_there_is_no_queue(made, squeeze, monkeypatch, capsys):
    ids, resident = tiny.tokens(40), moeedge.load(made("bundle"))
    squeeze(0)
    monkeypatch.setattr("moeedge.device.disk._CALLS", {})
    np.testing.assert_array_equal(
        all_logits(moeedge.load(made("bundle")), ids, 9), all_logits(resident, ids, 9)
    )
    assert "read on threads" in capsys.readouterr().err


def test_a_prompt_reads_an_expert_at_most_once_for_each_chunk(made, squeeze):
    squeeze(0)
    backend = (model := moeedge.load(made("bundle", "qwen3_next"))).scheduler.backend
    before, sizes = backend.traffic, LayerFiles(Folder(made("bundle", "qwen3_next")).manifest).sizes
    model.logits(tiny.tokens(500))
    assert 0 < backend.traffic.since(before).bytes_read <= sum(map(sum, sizes))


def test_the_kernels_read_and_check_experts_with_no_help_from_python(made, squeeze, monkeypatch):
    squeeze(0)
    model, reads = moeedge.load(made("bundle")), []
    monkeypatch.setattr(Pieces, "read", lambda *arguments: reads.append(arguments))
    before = model.scheduler.backend.traffic
    all_logits(model, tiny.tokens(40), 9)
    assert model.scheduler.backend.traffic.since(before).misses > 9 and not reads


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_engines_are_unloaded_and_give_the_same_logits(made, squeeze, plug_in, backend):
    if backend == "tensorrt":
        plug_in(ORIN)
    ids, resident = tiny.tokens(30), moeedge.load(made("quantised"), backend)
    squeeze(0)
    paged = moeedge.load(made("quantised"), backend)
    np.testing.assert_array_equal(all_logits(paged, ids, 10), all_logits(resident, ids, 10))
    runner = paged.scheduler.backend._runner
    assert sum("expert" in name for name in getattr(runner, "_sessions", None) or runner._engines) < 12


def test_the_gpu_s_slots_in_the_interpreter(made, squeeze, monkeypatch):
    source = Folder(made("quantised"))
    squeeze(0)
    monkeypatch.setattr(driver, "memory_use", lambda memory: MemoryUse(0, 0, discrete=True))
    plan = record_plan(source.manifest, 1)
    backend = driver.open_plan(source, plan, Interpreter(plan), budget.MemoryLimits(64))
    models = Model(backend, source.read_tokenizer(), source.manifest.text), interpreted(source.path)
    ids = tiny.tokens(6)
    np.testing.assert_array_equal(*([tiny.next_logits(m, ids[:end]) for end in (4, 5, 6)] for m in models))
    assert backend.traffic.misses > 0


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.5])
def test_the_gpu_s_slots(made, squeeze, monkeypatch, share):
    monkeypatch.setattr(driver, "memory_use", lambda memory: MemoryUse(0, 0))  # As on a Jetson.
    ids, resident = tiny.tokens(600), moeedge.load(made("quantised"), "cuda")
    squeeze(share)
    paged = moeedge.load(made("quantised"), "cuda")
    np.testing.assert_array_equal(all_logits(paged, ids, 50), all_logits(resident, ids, 50))


@pytest.mark.parametrize("damage", ["flip", "truncate"])
def test_a_file_that_changes_gives_an_error_until_it_is_restored(copied, squeeze, damage):
    bundle, ids = copied("bundle"), tiny.tokens(40)
    expected, path = moeedge.load(bundle).logits(ids), bundle / "weights/layer-001.bin"
    squeeze(0)
    model, whole = moeedge.load(bundle), path.read_bytes()
    path.write_bytes(bytes(np.frombuffer(whole, np.uint8) ^ 1) if damage == "flip" else whole[:4096])
    with pytest.raises(MoeEdgeError, match="layer-001"):
        [model.logits(ids) for _ in range(2)]
    with pytest.raises(MoeEdgeError, match="layer-001"):
        moeedge.load(bundle)
    path.write_bytes(whole)
    np.testing.assert_array_equal(model.logits(ids), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_paged_model_outlasts_a_rebuild_a_chdir_and_a_fork(made, copied, squeeze, monkeypatch):
    bundle, ids = copied("bundle"), tiny.tokens(40)
    expected = moeedge.load(bundle).logits(ids)
    squeeze(0)
    monkeypatch.chdir(bundle.parent)
    model = moeedge.load(bundle.name, threads=2)
    tiny.build(made("quantised", "llama"), bundle)
    monkeypatch.chdir(bundle)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: [np.testing.assert_array_equal(model.logits(ids), expected) for _ in range(20)]
    )
    child.start()
    for _ in range(20):
        np.testing.assert_array_equal(model.logits(ids), expected)
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_the_default_context_is_one_that_fits():
    needs = budget.MemoryNeeds(100 << 20, (5 << 30) // 16384, [[1 << 20] * 8] * 4, lazy_cache=True)
    shares = budget.fit_budget(needs, budget.MemoryLimits(16384, may_shorten=True), free=int(2.4 * 2**30))
    assert shares.pool is None and shares.context > 4096
    assert needs.fixed + needs.all_experts + needs.cache(shares.context) <= 2.4 * 2**30


@pytest.mark.parametrize("family", tiny.COVERING)
def test_the_buffers_are_no_larger_than_a_budget_allows_for(made, monkeypatch, family):
    made("bundle", family)
    taken, allocate = [], recorder.aligned_zeros
    monkeypatch.setattr(recorder, "aligned_zeros", lambda *shape: taken.append(allocate(*shape)) or taken[-1])
    model = moeedge.load(made("bundle", family))
    assert sum(each.nbytes for each in taken if each.dtype != np.int64) <= buffer_bytes(model.spec)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    layer = Layer(Attention(4, 2, 64, 0.1, 1e4), Mlp(24, 1024, Router(2, True)))
    spec, out = Spec(95, 512, 2048, 1e-6, True, (layer,) * 8), tmp_path_factory.mktemp("large") / "bundle"
    return build(RandomModel(spec), out, find_target("cpu"), ["cpu"]).path


def test_the_least_budget_is_named_works_and_is_kept(large):
    script = (
        "import sys; from moeedge.cli.main import main;"
        "from moeedge.measure.sensors import peak_resident_bytes;"
        "main(sys.argv[1:]); print(peak_resident_bytes())"
    )

    def run(*more):
        words = ["run", large, "--raw", "-p", "abc" * 70, "--max-tokens", "40", "--json", *more]
        return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)

    least = re.search(r"needs --memory (\d+)MiB", run("--memory", "20MiB").stderr)[1]
    (paged, peak), (resident, resident_peak) = (
        map(json.loads, each.stdout.splitlines()) for each in (run("--memory", f"{least}MiB"), run())
    )
    assert paged["token_ids"] == resident["token_ids"] and paged["hit_rate"] < 1 < paged["fetched_per_token"]
    assert peak <= int(least) << 20 < resident_peak


def test_a_model_that_does_not_fit_gets_a_budget_and_says_so(large, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "host_memory_use", lambda: MemoryUse(0, 100 << 20))
    assert moeedge.load(large).scheduler.backend.traffic
    assert re.search(r"does not fit.*--memory 85MiB.\n.*% of the experts", capsys.readouterr().err)


def test_plan_projects_the_speed_under_a_budget(command, large):
    def paged(memory):
        return json.loads(command("plan", large, "--target", "cpu", "--memory", memory, "--json").out)[
            "targets"
        ][0]["paged"]

    assert paged("230MB")["projected_tokens_per_second"] < paged("300MB")["projected_tokens_per_second"]
    assert paged("20MB") is None is paged("2GB")

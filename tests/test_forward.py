"""Every back end's `forward`, on segments of several sequences."""

import numpy as np
import pytest
import tiny
from conftest import ORIN
from interpreter import interpreted

import moeedge
from moeedge.backends import Segment


def random_batches(random, texts, longest):
    """Yields lists of (sequence, start, stop, wanted), until every text is used up."""
    done = [0] * len(texts)
    while left := [number for number, text in enumerate(texts) if done[number] < len(text)]:
        batch = []
        for number in random.permutation(left)[: random.integers(1, len(left) + 1)].tolist():
            start = done[number]
            done[number] = min(len(texts[number]), start + int(random.choice([1, 1, 2, 5, longest])))
            batch.append((number, start, done[number], int(random.integers(done[number] - start + 1))))
        yield batch


def run(backend, texts, batches):
    states, outputs = [backend.new_state() for _ in texts], []
    for batch in batches:
        segments = [
            Segment(states[n], start, texts[n][start:stop], wanted) for n, start, stop, wanted in batch
        ]
        for output in backend.forward(segments, routes=True):
            outputs.append(np.hstack([output.logits, *output.routes]))
    return outputs


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", tiny.COVERING)
def test_any_batch_on_the_cpu_gives_each_token_s_own_logits_and_routes(made, family, seed):
    backend = moeedge.load(made("bundle", family)).scheduler.backend
    texts = [tiny.tokens(length, seed + length) for length in (300, 280, 40, 7)]
    alone = [run(backend, [text], [[(0, 0, len(text), len(text))]])[0] for text in texts]
    batches = list(random_batches(np.random.default_rng(seed), texts, 90))
    segments = [segment for batch in batches for segment in batch]
    for (number, _, stop, wanted), output in zip(segments, run(backend, texts, batches), strict=True):
        np.testing.assert_array_equal(output, alone[number][stop - wanted : stop])


@pytest.mark.parametrize(
    "name",
    ["reference", "onnxruntime", "tensorrt", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_sequences_that_take_turns_do_not_disturb_each_other(made, request, family, name):
    if name == "tensorrt":
        request.getfixturevalue("plug_in")(ORIN)
    quantised = made("quantised", family)
    backend = (
        interpreted(quantised) if name == "interpreter" else moeedge.load(quantised, name)
    ).scheduler.backend
    texts = [tiny.tokens(length, length) for length in ((3, 2) if name == "interpreter" else (300, 150, 9))]
    batches = list(random_batches(np.random.default_rng(1), texts, 60))
    segments = [segment for batch in batches for segment in batch]
    together = dict(zip(segments, run(backend, texts, batches), strict=True))
    for number in range(len(texts)):
        own = [segment for segment in segments if segment[0] == number]
        for segment, output in zip(own, run(backend, texts, [[each] for each in own]), strict=True):
            np.testing.assert_array_equal(together[segment], output)


@pytest.mark.parametrize(
    "name", ["cpu", "reference", "onnxruntime", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_a_copied_prefix_and_a_snapshot_go_on_as_the_original_does(made, family, name):
    backend, ids = moeedge.load(made("quantised", family), name).scheduler.backend, tiny.tokens(310)
    original, copy = backend.new_state(), backend.new_state()
    for start in range(0, 300, 50):
        backend.forward([Segment(original, start, ids[start : start + 50])])
    snapshot = original.snapshot()
    [expected] = backend.forward([Segment(original, 300, ids[300:], 3)])
    copy.copy_prefix(original, 300)
    copy.restore(snapshot)
    original.release()
    np.testing.assert_array_equal(
        backend.forward([Segment(copy, 300, ids[300:], 3)])[0].logits, expected.logits
    )

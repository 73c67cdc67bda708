"""The pipeline in Python."""

import asyncio
import gc
import json
import threading
import weakref

import msgspec
import pytest
import tiny

import moeedge
from moeedge import MoeEdgeError


def test_each_step_takes_the_last_one_s_result_and_does_what_its_command_does(
    made, command, calibration, tmp_path
):
    quantised = moeedge.quantize(made("checkpoint"), tmp_path / "q", calibration=calibration)
    bundle = moeedge.build(quantised, "b", target="cpu")
    results = [
        (quantised, ["quantize", made("checkpoint"), "-o", tmp_path / "q", "--calibration", calibration]),
        (bundle, ["build", "q", "-o", "b", "--target", "cpu"]),
        (moeedge.export(quantised, precision="FP32"), ["export", "q", "--precision", "fp32"]),
        (
            moeedge.plan(bundle, target="orin", memory="1GiB"),
            ["plan", "b", "--target", "orin", "--memory", "1GiB"],
        ),
        (
            moeedge.evaluate(bundle, calibration, windows=1),
            ["eval", "b", "--text", calibration, "--windows", 1],
        ),
    ]
    for result, words in results:
        assert json.loads(msgspec.json.encode(result)) == json.loads(command(*words, "--json").out)
    assert list(moeedge.load(bundle).generate("The river", 3, ignore_eos=True))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model: moeedge.quantize(None), "model must be"),
        (lambda model: moeedge.quantize(model, method="gptq"), "no method 'gptq'"),
        (lambda model: moeedge.quantize(model, bits="4"), "bits must be a number"),
        (lambda model: moeedge.quantize(model, calibration=[3]), "calibration must be"),
        (lambda model: moeedge.quantize(model, max_size=1.5), "not a size"),
        (lambda model: moeedge.quantize(model, model / "config.json" / "out"), "config.json"),
        (lambda model: moeedge.build(model, target=87), "target must be"),
        (lambda model: moeedge.build(model, backend=["cpu", "metal"]), "no backend 'metal'"),
        (lambda model: moeedge.export(model, precision=16), "no precision"),
        (lambda model: moeedge.plan(model, context="long"), "context must be"),
        (lambda model: moeedge.evaluate(model, "missing.txt"), "Cannot read"),
        (lambda model: moeedge.load(3), "path must be"),
        (lambda model: moeedge.load(model, backend=3), "no backend"),
    ],
)
def test_a_wrong_argument_is_named(made, tmp_path, monkeypatch, call, named):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MoeEdgeError, match=named):
        call(made("checkpoint"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings", [{"temprature": 1}, {"stop": 3}, {"logit_bias": [1]}, {"seed": ""}, {"top_k": "1"}], ids=str
)
def test_a_wrong_setting_is_named(model, settings):
    with pytest.raises(MoeEdgeError, match=next(iter(settings))):
        model.generate("a", **settings)


@pytest.mark.parametrize("sequences", [None, 2])
def test_closing_frees_the_model_and_ends_its_answers(made, sequences):
    gc.collect()
    threads = threading.active_count()
    with moeedge.load(made("bundle"), threads=3, sequences=sequences) as model:
        backend, answer = (
            weakref.ref(model.scheduler.backend),
            model.generate(tiny.tokens(5), 50, ignore_eos=True),
        )
        next(answer)
    assert backend() is None and threading.active_count() == threads
    for use in (
        lambda: list(answer),
        lambda: model.generate("a"),
        lambda: model.logits([1]),
    ):
        with pytest.raises(MoeEdgeError, match="closed"):
            use()
    model.close()


@pytest.mark.parametrize("sequences", [None, 2])
def test_answers_can_be_awaited_side_by_side_and_are_counted(made, sequences):
    model, prompts = (
        moeedge.load(made("bundle"), sequences=sequences),
        [tiny.tokens(7), tiny.tokens(4, seed=1)],
    )
    answers = [model.generate(prompt, 9, ignore_eos=True) for prompt in prompts]

    async def gather(answer):
        return [token async for token in answer]

    async def both():
        return await asyncio.gather(*map(gather, answers))

    assert asyncio.run(both()) == [list(model.generate(prompt, 9, ignore_eos=True)) for prompt in prompts]
    assert [(each.prompt_tokens, each.completion_tokens) for each in answers] == [(7, 9), (4, 9)]
    assert answers[0].timing.decode_tokens == 8 and answers[0].timing.decode_seconds > 0

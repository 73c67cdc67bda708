"""Real weights, which take a download: `make test-real`."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from test_onnx import expert_errors

import moeedge

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
pytestmark = pytest.mark.real


@pytest.mark.parametrize("name", [GRANITE, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_template_and_logits_match_transformers(name):
    messages = [{"role": "user", "content": tiny.TEXT}]
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True
    )
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(
        False
    )
    expected = original(torch.tensor([ids["input_ids"]])).logits[0].numpy()
    del original
    ours = moeedge.load(name, backend="reference")
    np.testing.assert_allclose(ours.logits(ids["input_ids"]), expected, atol=1e-3)
    ours.context.clear()
    answer = ours.chat(messages, max_tokens=1)
    assert next(answer).id == expected[-1].argmax()
    assert answer.timing.prefill_tokens == len(expected)


def test_every_expert_graph_of_granite(tmp_path):
    quantised = tiny.quantize(GRANITE, tmp_path / "quantised", "rtn").path
    errors = list(expert_errors(quantised, tiny.build(quantised, tmp_path / "export", "onnxruntime", "rtx")))
    assert len(errors) == 768 and max(errors) < 3e-3

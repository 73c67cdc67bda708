"""Streamed text is exactly the decoding of the new tokens."""

import random

import pytest
import tiny
from stand_ins import Scripted
from tokenizers import Tokenizer, decoders, models, normalizers

from moeedge.language_model import Model
from moeedge.model.text import TextSettings
from moeedge.runtime.streaming import TextStream


def byte_fallback():
    """As Mixtral's and Llama 2's are built."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "b", "é", "▁河", "\ufffd"]
    tokenizer = Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def some_tokens(tokenizer, chance):
    """Pieces of real text cut anywhere, among any tokens at all, and ids past the tokenizer's last."""
    text = tokenizer.encode("a 河流\n🌊 é \ufffd€\n\nb a").ids
    ids = []
    for _ in range(chance.randrange(5)):
        start, size = chance.randrange(len(text)), tokenizer.get_vocab_size()
        ids += text[start : start + chance.randrange(8)]
        ids += chance.choices([0, size - 1, size + 1, chance.randrange(size)], k=chance.randrange(3))
    return ids


@pytest.mark.parametrize("make", [tiny.make_tokenizer, byte_fallback])
def test_the_pieces_add_up_whatever_bytes_the_prompt_and_the_answer_end_in(make):
    tokenizer, chance = make(), random.Random(0)
    word = tokenizer.encode("b").ids
    for _ in range(3000):
        prompt, answer = some_tokens(tokenizer, chance) * chance.randrange(2), some_tokens(tokenizer, chance)
        stream = TextStream(tokenizer, prompt)
        streamed = "".join(map(stream.add, answer)) + stream.flush()
        # After other text, a first space is kept that would be dropped at the very start.
        follows = tokenizer.decode(word + prompt) != "b"
        assert streamed == (tokenizer.decode(word + answer)[1:] if follows else tokenizer.decode(answer))


@pytest.mark.parametrize("make", [tiny.make_tokenizer, byte_fallback])
def test_a_stop_string_ends_it_at_the_first_token_that_completes_it(make):
    tokenizer, chance = make(), random.Random(1)
    backend = Scripted(tiny.spec_with_vocab(tokenizer.get_vocab_size() + 2), [])
    model = Model(backend, tokenizer, TextSettings(None, {}, ()))
    for _ in range(2000):
        answer, stop = some_tokens(tokenizer, chance), chance.choice(["\n", "\n\n", "流\n", "é ", "🌊"])
        backend.script = answer
        generation = model.generate([tokenizer.get_vocab_size()], len(answer), stop=stop)
        streamed = "".join(token.text for token in generation)
        texts = [tokenizer.decode(answer[:count]) for count in range(len(answer) + 1)]
        count = next((count for count, text in enumerate(texts) if stop in text), len(answer))
        assert generation.completion_tokens == count and streamed == texts[count].partition(stop)[0]
        assert generation.stop_string == (stop if stop in texts[count] else None)


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(model):
    for prompt in ("The menu of the little caf\ufffd", model.encode("A 河")[:-1]):
        answer = list(model.generate(prompt, 6, ignore_eos=True))
        assert "".join(token.text for token in answer) == model.tokenizer.decode(
            [token.id for token in answer]
        )

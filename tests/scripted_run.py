"""`moeedge run` on a model that says given words. It imports no torch, so it starts quickly as a program."""

import json
import pickle
import sys
import threading
from pathlib import Path

from stand_ins import Scripted

from moeedge import loading
from moeedge.cli.main import main
from moeedge.language_model import Model

HANG = "<|hang|>"


class Conversing(Scripted):
    """Gives each prompt the next answer, and notes the prompt in a file. At `HANG` it waits for a signal."""

    def __init__(self, spec, tokenizer, answers, log):
        super().__init__(spec, [])
        self._tokenizer, self._answers, self._log = tokenizer, list(answers), log
        self._tokens, self._next = [], None

    def bytes_per_token(self, position):
        return 1

    def _forward_one(self, segment, routes, observer):
        self._tokens[segment.position :] = segment.tokens
        if list(segment.tokens) != [self._next]:
            answer = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
            self.script = self._tokenizer.encode(answer + "<|done|>").ids
            self.prompt = list(self._tokens)
            with self._log.open("a") as log:
                print(json.dumps(self._tokenizer.decode(self.prompt, skip_special_tokens=False)), file=log)
        output = super()._forward_one(segment, routes, observer)
        self._next = int(output.logits[-1].argmax())
        while self._next == self._tokenizer.token_to_id(HANG):
            threading.Event().wait(0.05)
        return output


def load(reserve, path, backend, threads, context, eager, memory, sequences, kv_cache, *more):
    spec, tokenizer, text, answers = pickle.loads(Path(path).read_bytes())
    opened = Conversing(spec, tokenizer, answers, Path(path).with_name("prompts"))
    opened.context = context or opened.context
    return Model(opened, tokenizer, text)


if __name__ == "__main__":
    loading.load_reserving = load
    sys.exit(main())

"""Times llama.cpp with its own llama-bench, which runs on random tokens and does not sample."""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from moeedge.errors import MoeEdgeError
from moeedge.measure.trial import Figures, Workload
from moeedge.model.files import parse_json


class _Result(Struct):
    avg_ts: float


class LlamaCpp(NamedTuple):
    program: Path
    gguf: Path

    def time(self, workload: Workload, threads: int, on_gpu: bool) -> Figures:
        def run(prompt: int, answer: int, depth: int) -> float:
            options = {"-m": self.gguf, "-t": threads, "-p": prompt, "-n": answer, "-d": depth}
            options |= {"-ngl": 999 if on_gpu else 0, "-fa": 1, "-r": 1, "-o": "json"}
            command = [str(self.program.absolute()), *(str(x) for pair in options.items() for x in pair)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            remedy = "Check --llama-bench and --gguf."
            if done.returncode:
                raise MoeEdgeError(f"{self.program} failed on {self.gguf}:\n{done.stderr[-500:]}\n{remedy}")
            return parse_json(done.stdout, tuple[_Result], f"The output of {self.program}", remedy)[0].avg_ts

        decodes = {f"decode_at_{depth}": run(0, workload.answer, depth) for depth in workload.depths}
        return decodes | {"prefill": run(workload.prompt, 0, 0)}

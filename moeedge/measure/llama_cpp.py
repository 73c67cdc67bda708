"""Times llama.cpp or ik_llama.cpp with llama-bench, which runs on random tokens and does not sample."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from moeedge.errors import MoeEdgeError
from moeedge.measure.trial import Figures, Workload
from moeedge.model.files import parse_json


class _Result(Struct):
    avg_ts: float


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    gguf: Path

    @cached_property
    def name(self) -> str:
        return "ik_llama.cpp" if "--run-time-repack" in self._run("--help").stdout else "llama.cpp"

    def time(self, workload: Workload, threads: int, on_gpu: bool) -> Figures:
        def speed(prompt: int, answer: int, depth: int) -> float:
            options = {"-m": self.gguf, "-t": threads, "-p": prompt, "-n": answer}
            if self.name == "llama.cpp":
                options["-d"] = depth
            else:  # It has its own way to give the depth, and on a CPU it is faster with repacked weights.
                options |= {"-n": 0, "-gp": f"{depth},{answer}"} if depth else {}
                options["-rtr"] = int(not on_gpu)
            options |= {"-ngl": 999 if on_gpu else 0, "-fa": 1, "-r": 1, "-o": "json"}
            done = self._run(*(str(word) for pair in options.items() for word in pair))
            remedy = "Check --llama-bench and --gguf."
            if done.returncode:
                raise MoeEdgeError(f"{self.program} failed on {self.gguf}:\n{done.stderr[-500:]}\n{remedy}")
            return parse_json(done.stdout, tuple[_Result], f"The output of {self.program}", remedy)[0].avg_ts

        decodes = {f"decode_at_{depth}": speed(0, workload.answer, depth) for depth in workload.depths}
        return decodes | {"prefill": speed(workload.prompt, 0, 0)}

    def _run(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = [str(self.program.absolute()), *words]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)

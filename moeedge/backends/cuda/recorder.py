"""The decoder's operations as a list of launches over fixed buffers."""

from __future__ import annotations

from collections.abc import Sequence

from moeedge.backends.cuda import experts, head
from moeedge.backends.cuda.plan import Per, Place
from moeedge.backends.cuda.products import Bank, add_product, project
from moeedge.backends.cuda.state import CHUNK, DELTA_CHUNK, MOST_DECODED, MOST_SEGMENTS
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.model.mixers import UNIT_EPS, Attention, Convolution, DeltaNet, Mamba2, Recurrence
from moeedge.model.names import EMBEDDING, LayerNames
from moeedge.model.operations import Activation
from moeedge.model.spec import Mlp

_MOST_SPLITS = 32  # Decoding divides the context into this many parts, at most.
_STRIP = 32  # The value channels in a program of a scan.
_CHANNELS = 128  # The channels in a program of `convolve`.


class Recorder:
    """The gains of the norms are not applied here, because they are already folded into the weights."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._space = tape, tape.space

    def embed(self) -> Rows:
        return self.embed_apart("residual", float(self._space.spec.embedding_scale))

    def embed_apart(self, purpose: str, scale: float) -> Rows:
        space, spec = self._space, self._space.spec
        x = self._tape.rows(purpose, spec.hidden)
        table = space.weight(EMBEDDING, "int8")
        shape: Arguments = {"VOCAB": spec.vocab, "WIDTH": x.width, "SCALE": scale}
        self._tape.launch("embed", [Per()], step=space.step, table=table, target=x, **shape)
        return x

    def linear(self, x: Rows, norm: str, matrices: Sequence[str]) -> Sequence[Rows]:
        widths = [self._space.regions[name].weight.shape[0] for name in matrices]
        place, stride, _ = self._tape.rows(norm.rpartition(".")[2], max(widths), len(matrices))
        bank = Bank(self._tape, norm.rpartition(".")[2], matrices)
        bank.prepare_residual(x)
        project(self._tape, bank, place, stride)
        return [
            Rows(Place(place.buffer, "float32", 4 * slot * stride), stride * len(matrices), width)
            for slot, width in enumerate(widths)
        ]

    def per_head(self, x: Rows, matrices: Sequence[str]) -> Rows:
        outputs, inputs = self._space.regions[matrices[0]].weight.shape
        target = self._tape.rows(f"heads of {inputs}", outputs * len(matrices))
        bank = Bank(self._tape, "head by head", matrices)
        bank.prepare(x, norm=False, PER_HEAD=True)
        project(self._tape, bank, target.place, outputs, norm=False)
        return target

    def attend(
        self, query: Rows, key: Rows, value: Rows, mixer: Attention, names: LayerNames, latent: Rows | None
    ) -> Rows:
        tape, space = self._tape, self._space
        mixed = tape.rows("mixed", mixer.heads * mixer.value_dim)
        common: Arguments = {
            "step": space.step,
            "queries": query,
            "key_caches": space.kv_cache(names.key_cache),
            "value_caches": space.kv_cache(names.value_cache),
            "GQA_GROUP": mixer.gqa_group,
            "HEAD_DIM": mixer.head_dim,
            "VALUE_DIM": mixer.value_dim,
        }
        caching: Arguments = {
            "keys": key,
            "values": value,
            "angles": space.angles(mixer),
            "query_gains": space.weight(names.query_norm, "float32") if mixer.qk_norm else None,
            "key_gains": space.weight(names.key_norm, "float32") if mixer.qk_norm else None,
            "EPS": tape.eps,
            "ROTARY_DIM": mixer.rotary_dim,
        }
        channels = max(16, span(mixer.value_dim))
        # More queries or more positions would not fit in the registers.
        tile, block = (max(16, min(64, values // channels)) for values in (8192, 4096))
        attending: Arguments = {
            "target": mixed,
            "latents": latent,
            "sinks": space.weight(names.sinks, "float32") if mixer.sinks else None,
            "WINDOW": mixer.window or 0,
            "SCALE": float(mixer.scale),
        }
        group = max(size for size in range(1, tile + 1) if mixer.gqa_group % size == 0)
        splits = min(span(-(-4 * tape.multiprocessors * group // mixer.heads)), _MOST_SPLITS)
        tape.launch(
            "attend",
            [Per(counted="decoded"), mixer.heads // group, splits],
            parts=space.buffer("attention", (MOST_DECODED, mixer.heads, splits, channels + 4)),
            counters=space.counters,
            BLOCK=block,
            SPLITS=splits,
            SHARING=mixer.gqa_group // group,
            **common | caching | attending | {"GQA_GROUP": group},
        )
        if tape.program == "prefill":
            tape.launch("rope_and_cache", [Per(counted="prompt_tokens"), mixer.kv_heads], **common | caching)
            grid = Per(tile, mixer.gqa_group, "prompt_tokens"), mixer.kv_heads, Per(counted="prompts")
            tape.launch("attend_prompt", grid, TILE=tile, BLOCK=min(block, 32), **common | attending)
        return mixed

    def convolve(
        self, x: Rows, mixer: Convolution | Recurrence, names: LayerNames, activation: Activation
    ) -> Rows:
        target = self._tape.rows("convolved", x.width)
        recurrent, offset = self._space.recurrent(names.conv_state)
        self._tape.launch(
            "convolve",
            [-(-x.width // _CHANNELS), Per(counted="segments")],
            step=self._space.step,
            source=x,
            target=target,
            taps=self._space.weight(names.taps, "float32"),
            biases=self._space.weight(names.conv_bias, "float32") if isinstance(mixer, Mamba2) else None,
            recurrent=recurrent,
            offset=offset,
            WIDTH=x.width,
            TAPS=mixer.taps,
            TILE=16 if self._tape.program == "prefill" else 1,
            BLOCK=_CHANNELS,
            ACTIVATION=activation,
        )
        return target

    def scan(self, qkv: Rows, rates: Rows, mixer: Recurrence, names: LayerNames) -> Rows:
        tape, space = self._tape, self._space
        mixed = tape.rows("mixed", mixer.heads * mixer.value_dim)
        recurrent, offset = space.recurrent(names.recurrent_state)
        common: Arguments = {
            "step": space.step,
            "target": mixed,
            "HEADS": mixer.heads,
            "KEY_DIM": mixer.key_dim,
            "VALUE_DIM": mixer.value_dim,
            "DELTA_RULE": isinstance(mixer, DeltaNet),
        }
        reading: Arguments = {
            "qkv": qkv,
            "rates": rates,
            "decay": space.weight(names.decay, "float32"),
            "KEY_HEADS": mixer.key_heads,
            "EPS": UNIT_EPS,
        }
        updating: Arguments = {"recurrent": recurrent, "offset": offset, "STRIP": _STRIP}
        strips = mixer.heads, -(-mixer.value_dim // _STRIP)
        tape.launch("scan", [*strips, Per(counted="decoded")], **common | reading | updating)
        if tape.program == "prefill":
            halves = DELTA_CHUNK * (3 * max(16, span(mixer.key_dim)) + DELTA_CHUNK) + 16
            chunks = CHUNK // DELTA_CHUNK + MOST_SEGMENTS
            common["solved"] = space.buffer("solved", (chunks, mixer.heads, halves), "float16")
            prompts = Per(counted="prompts")
            grid = Per(DELTA_CHUNK, counted="prompt_tokens"), mixer.heads, prompts
            tape.launch("solve_chunks", grid, **common | reading)
            tape.launch("scan_chunks", [*strips, prompts], **common | updating)
        return mixed

    def normalise(self, x: Rows, gain: str, groups: int = 1) -> Rows:
        width = self._space.regions[gain].weight.shape[0] // groups
        shape: Arguments = {"WIDTH": width, "GROUPS": groups, "EPS": self._tape.eps}
        gains = self._space.weight(gain, "float32")
        self._tape.launch("normalise", [Per(), x.width // width], rows=x, gains=gains, **shape)
        return x

    def gate(self, x: Rows, by: Rows, activation: Activation) -> Rows:
        grid = Per(), -(-x.width // 512)
        self._tape.launch("gate", grid, rows=x, by=by, WIDTH=x.width, BLOCK=512, ACTIVATION=activation)
        return x

    def add_linear(self, residual: Rows | None, x: Rows, matrix: str) -> Rows:
        bank = Bank(self._tape, "output", [matrix])
        bank.prepare_mixed(x)
        target = residual or self._tape.rows("dense branch", self._space.spec.hidden)
        add_product(self._tape, bank, target, residual is not None)
        return target

    def add_normalised(self, residual: Rows, branches: Sequence[Rows], gain: str, scale: str | None) -> Rows:
        self._tape.launch(
            "add_normalised",
            [Per()],
            target=residual,
            gains=self._space.weight(gain, "float32"),
            scale=self._space.weight(scale, "float32") if scale else None,
            WIDTH=residual.width,
            EPS=self._tape.eps,
            **{name: x.place for name, x in zip(("branch", "other_branch"), branches, strict=False)},
        )
        return residual

    def route(self, x: Rows, mlp: Mlp, names: LayerNames) -> experts.Routing:
        return experts.route(self._tape, x, mlp, names)

    def add_experts(
        self, residual: Rows | None, x: Rows, routing: experts.Routing | None, mlp: Mlp, names: LayerNames
    ) -> Rows:
        target = residual or self._tape.rows("sparse branch" if routing else "dense branch", x.width)
        experts.add_experts(self._tape, target, x, routing, mlp, names)
        return target

    def logits(self, x: Rows) -> Rows:
        return head.logits(self._tape, x)

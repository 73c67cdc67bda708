"""A LoRA adapter as PEFT saves it, merged into each tensor as that is read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.model.config import Config
from moeedge.model.fields import Positive
from moeedge.model.files import read_json
from moeedge.model.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from moeedge.model.shards import Shards

# These keys choose what is trained and how. They can be ignored, as the saved tensors show their effect.
_TRAINING_SETTINGS = [
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_dora",
]
# Other initialisations, such as PiSSA and LoftQ, change the base weights too.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal"
_KEY = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(\.base_layer)*)\."
    r"(?P<factor>lora_(embedding_)?[AB]|lora_magnitude_vector)(\.weight)?"
)
# transformers 5 renames these modules as it loads them, and an adapter may have either name.
_STORED_AS = (
    (".mlp.", ".block_sparse_moe."),
    (".router.weight", ".router.layer.weight"),
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
)
_SEPARATE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|w1|up_proj|w3|down_proj|w2)\.weight")


class _Update(NamedTuple):
    """One low-rank update: the names of its factors' tensors, and the scale of their product."""

    factors: dict[str, str]
    scale: float
    experts: int = 1  # A stack of experts has one pair of factors, with a share of each for every expert.


class Adapter:
    """A LoRA adapter. Opening it checks that each of its tensors has a place in the model."""

    def __init__(self, folder: Path, base: Mapping[str, tuple[int, ...]], *, inputs_first: bool) -> None:
        """`inputs_first` says that stacked experts are stored as [experts, inputs, outputs]."""
        self._folder = folder
        self._base = base
        self._inputs_first = inputs_first
        config = Config(read_json(folder / ADAPTER_CONFIG, dict[str, Any]), str(folder / ADAPTER_CONFIG))
        self._read_settings(config)
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise MoeEdgeError(
                f"{folder} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}. moeedge reads only safetensors: "
                "save the adapter again with PEFT."
            )
        self._shards = Shards([folder / ADAPTER_WEIGHTS])
        self._replaced: dict[str, str] = {}
        self._updates: dict[str, _Update] = {}
        grouped: dict[tuple[str, int], dict[str, str]] = {}
        for key in self._shards.shapes:
            name = key.removeprefix("base_model.model.")
            if found := _KEY.fullmatch(name):
                # A module with two updated tensors is wrapped twice.
                place = found["module"], found["wrappers"].count(".")
                grouped.setdefault(place, {})[found["factor"].removeprefix("lora_")] = key
            else:  # A whole module that was trained, or a bias.
                self._replace(re.sub(r"\.(base_layer|modules_to_save)", "", name), key)
        for (module, _), factors in grouped.items():
            self._add_update(module, factors)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the adapter replaces. An embedding may have rows for new tokens."""
        return {name: self._shards.shapes[key] for name, key in self._replaced.items()}

    def replacement(self, name: str, expert: int | None) -> Tensor | None:
        return self._shards.read(self._replaced[name], expert) if name in self._replaced else None

    def merge(self, name: str, expert: int | None, weight: Tensor) -> Tensor:
        if (separate := _SEPARATE_EXPERT.fullmatch(name)) and name not in self._updates:
            # The checkpoint has a tensor for each expert, and the adapter may be for transformers' stack.
            part = separate[3]
            stack = f"{separate[1]}.{'down_proj' if part in ('down_proj', 'w2') else 'gate_up_proj'}"
            if update := self._updates.get(stack):
                change = self._delta(update, int(separate[2]))
                return weight + (
                    change[-len(weight) :] if part in ("up_proj", "w3") else change[: len(weight)]
                )
        if not (update := self._updates.get(name)):
            return weight
        change = self._delta(update, expert or 0)
        transposed = "embedding_A" in update.factors or (expert is not None and self._inputs_first)
        merged = weight + (change.T if transposed else change)
        if magnitudes := update.factors.get("magnitude_vector"):  # DoRA learns each row's norm separately.
            merged *= (self._shards.read(magnitudes) / merged.norm(dim=1))[:, None]
        return merged

    def _delta(self, update: _Update, expert: int) -> Tensor:
        """Returns one expert's scaled product B @ A, as [outputs, inputs]."""
        lora_a, lora_b = (self._shards.read(key) for key in _pair(update.factors))
        lora_a = lora_a.unflatten(0, (update.experts, -1))
        lora_b = lora_b.unflatten(1, (-1, update.experts))
        product: Tensor = lora_b[:, :, expert] @ lora_a[expert] * update.scale
        return product

    def _read_settings(self, config: Config) -> None:
        config.expect("peft_type", "LORA")
        config.expect("init_lora_weights", *_PLAIN_INITS)
        self._alpha = config.get("lora_alpha", float, 8.0)
        self._alphas = config.get("alpha_pattern", dict[str, Positive], {})
        self._rank_stabilised = config.get("use_rslora", bool, False)
        config.ignore("target_parameters", *_TRAINING_SETTINGS)
        for key in config.unread():  # PEFT keeps gaining variants of LoRA, each turned on by a new key.
            config.refuse(key, "moeedge merges only plain LoRA, rsLoRA and DoRA. Merge it with PEFT first")

    def _replace(self, name: str, key: str) -> None:
        stored = self._stored_name(name)
        shape = self._shards.shapes[key]
        is_table = name.endswith(("embed_tokens.weight", "lm_head.weight"))
        if not is_table and self._base.get(stored) != shape:
            raise self._does_not_fit(key)
        self._replaced[stored] = key

    def _add_update(self, module: str, factors: dict[str, str]) -> None:
        keys = _pair(factors)
        shapes = [self._shards.shapes[key] for key in keys]
        if [len(shape) for shape in shapes] != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
            raise self._does_not_fit(min(factors.values()))
        (ranks, inputs), (outputs, _) = shapes
        # PEFT does not say which of a module's stacks an update is for, so the shape must tell.
        for parameter in ("gate_up_proj", "down_proj") if module.endswith(".experts") else ("weight",):
            name = self._stored_name(f"{module}.{parameter}")
            *stack, rows, columns = self._shape(name) or (0, 0)
            if "embedding_A" in factors or (stack and self._inputs_first):
                rows, columns = columns, rows
            experts = stack[0] if stack else 1
            if (rows, columns) == (outputs, inputs) and ranks % experts == 0 and name not in self._updates:
                break
        else:
            raise self._does_not_fit(keys[0])
        magnitudes = factors.get("magnitude_vector")
        if magnitudes and (stack or "A" not in factors or self._shards.shapes[magnitudes] != (outputs,)):
            raise self._does_not_fit(magnitudes)
        rank = ranks // experts
        alpha = self._alpha_of(module if parameter == "weight" else f"{module}.{parameter}")
        self._updates[name] = _Update(
            factors, alpha / (rank**0.5 if self._rank_stabilised else rank), experts
        )

    def _alpha_of(self, module: str) -> float:
        try:
            matching = (alpha for key, alpha in self._alphas.items() if re.match(rf"(.*\.)?({key})$", module))
            return float(next(matching, self._alpha))
        except re.error as error:
            raise MoeEdgeError(f"alpha_pattern in {self._folder} is not valid: {error}. Fix it.") from None

    def _stored_name(self, name: str) -> str:
        """Returns the checkpoint's name for a tensor, or for a stack of experts that it stores one by one."""
        spellings = [name]
        for loaded, stored in _STORED_AS:
            spellings += [each.replace(loaded, stored) for each in spellings if loaded in each]
        return next((each for each in spellings if self._shape(each)), name)

    def _shape(self, name: str) -> tuple[int, ...] | None:
        """Returns a tensor's shape. Experts that are stored one by one count as a single stacked tensor."""
        module, _, parameter = name.rpartition(".")
        if name in self._base or name in self._replaced or not module.endswith(".experts"):
            return (
                self._shards.shapes[self._replaced[name]] if name in self._replaced else self._base.get(name)
            )
        for down in ("down_proj", "w2"):
            if shape := self._base.get(f"{module}.0.{down}.weight"):
                count = sum(
                    key.startswith(f"{module}.") and key.endswith(f".{down}.weight") for key in self._base
                )
                return (count, *shape) if parameter == "down_proj" else (count, 2 * shape[1], shape[0])
        return None

    def _does_not_fit(self, key: str) -> MoeEdgeError:
        return MoeEdgeError(
            f"The adapter's tensor {key} in {self._folder} has no place in this model. "
            "Check that the adapter was trained on it, or merge the two with PEFT first."
        )


def _pair(factors: Mapping[str, str]) -> list[str]:
    return [factors[name] for name in ("A", "B", "embedding_A", "embedding_B") if name in factors]

"""Reading a checkpoint's tokenizer, chat template, stop tokens and sampling defaults.

transformers builds a tokenizer from several files and each family's code, so only it knows their meaning.
A quantised model stores the result, and running one needs only the `tokenizers` library.
"""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from moeedge.errors import MoeEdgeError, import_extra
from moeedge.model.config import Config
from moeedge.model.files import read_json, read_text
from moeedge.model.layout import CONFIG, GENERATION_CONFIG, VOCABULARY_FILES, CheckpointFiles
from moeedge.model.text import SAMPLING_TYPES, TOKENIZER, TextSettings, parse_tokenizer

logger = logging.getLogger(__name__)

# With these, transformers' `generate` forces or forbids some tokens.
_FORCING_KEYS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "sequence_bias",
    "suppress_tokens",
    "token_healing",
)


def read_text_parts(checkpoint: CheckpointFiles) -> tuple[Tokenizer, TextSettings]:
    files = checkpoint.text_files()
    folder = checkpoint.tokenizer_folder
    if not files.keys() & VOCABULARY_FILES:
        raise MoeEdgeError(f"{folder} has no {TOKENIZER}. Copy the model's tokenizer files there.")
    configs = {
        name: Config(read_json(path, dict[str, Any]), str(path))
        for name, path in files.items()
        if name.endswith("config.json") or name == "chat_template.json"
    }
    if tokenizer_config := configs.get("tokenizer_config.json"):
        tokenizer_config.expect("split_special_tokens", False)
    loaded = _load(files, folder, configs[CONFIG].get("model_type", str, ""))
    tokenizer = parse_tokenizer(loaded.backend_tokenizer.to_str(), folder / TOKENIZER)
    special = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    template = loaded.chat_template
    if template is None and (legacy := configs.get("chat_template.json")):  # A multimodal model's processor.
        template = legacy.get("chat_template", str, None)
    stops = _stop_tokens(tokenizer, special.get("eos_token"), configs)
    sampling = _sampling(configs.get(GENERATION_CONFIG, Config({})))
    return tokenizer, TextSettings(_one_template(template, folder), special, stops, sampling)


def _load(files: Mapping[str, Path], folder: Path, model_type: str) -> Any:
    """Loads the tokenizer with transformers, from copies of its files.

    The copies have no BOM, which transformers would refuse. Code in the folder is not copied, so cannot run.
    """
    transformers = import_extra("transformers", "convert", "Reading a checkpoint's tokenizer")
    with tempfile.TemporaryDirectory() as temporary:
        for name, path in files.items():
            copy = Path(temporary, name)
            copy.parent.mkdir(exist_ok=True)
            if name.endswith(".model"):
                shutil.copyfile(path, copy)
            else:
                copy.write_text(read_text(path), "utf-8")
        if TOKENIZER in files:  # transformers' own error would not name the file.
            parse_tokenizer(read_text(files[TOKENIZER]), files[TOKENIZER])
        # Only the family matters here, and the rest of the config has been checked already.
        Path(temporary, CONFIG).write_bytes(msgspec.json.encode({"model_type": model_type}))
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(temporary, trust_remote_code=False)
            loaded.backend_tokenizer.get_vocab_size()
        except Exception as error:  # transformers raises many kinds of error here.
            reason = str(error).strip().partition("\n")[0].replace(temporary, str(folder))
            raise MoeEdgeError(
                f"transformers cannot read the tokenizer in {folder}: {reason:.300} "
                "Download the model again, or save its tokenizer again with transformers."
            ) from None
    return loaded


def _one_template(template: object, folder: Path) -> str | None:
    """Merges named templates into one. Like transformers, it uses `tool_use` with tools, else `default`."""
    if template is None or isinstance(template, str):
        return template
    if not isinstance(template, dict) or not isinstance(template.get("default"), str):
        logger.warning(
            f"The tokenizer in {folder} has no default chat template, so the model can only continue text."
        )
        return None
    # Jinja drops one newline after a tag, and one at a template's end.
    default, tools = (template.get(name, "").removesuffix("\n") for name in ("default", "tool_use"))
    return f"{{% if tools is not none %}}\n{tools}{{% else %}}\n{default}{{% endif %}}" if tools else default


def _stop_tokens(tokenizer: Tokenizer, eos: str | None, configs: Mapping[str, Config]) -> tuple[int, ...]:
    """Collects stop tokens from the tokenizer and both configs. Often only one of these lists them all."""
    stops = {tokenizer.token_to_id(eos)} if eos else set()
    generation = configs.get(GENERATION_CONFIG, configs[CONFIG])
    for config in (generation, configs[CONFIG], configs[CONFIG].section("text_config")):
        ids = config.get("eos_token_id", int | list[int], [])
        stops.update(ids if isinstance(ids, list) else [ids])
    for key in _FORCING_KEYS:
        if generation.get(key, Any, None) not in (None, [], {}) and generation.get(key, Any) is not False:
            generation.refuse(key, "moeedge does not force or forbid tokens")
    strings = generation.get("stop_strings", str | list[str], [])
    added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
    for string in [strings] if isinstance(strings, str) else strings:
        if string not in added:
            generation.refuse("stop_strings", "each must be one of the tokenizer's added tokens. Use --stop")
        stops.add(added[string])
    return tuple(sorted(stop for stop in stops if stop is not None and 0 <= stop < 1 << 32))


def _sampling(generation: Config) -> dict[str, int | float]:
    given: dict[str, int | float] = {}
    for name, kind in SAMPLING_TYPES.items():
        if name == "top_k" and generation.get(name, Any, None) == -1:  # This is how vLLM writes "keep all".
            given[name] = 0
        elif (value := generation.get(name, kind, None)) is not None:
            given[name] = value
    do_sample = generation.get("do_sample", bool, None)
    if do_sample is None:
        return given
    return {"temperature": 1.0} | given if do_sample else given | {"temperature": 0.0}


def read_fitting_text(files: CheckpointFiles, vocab: int) -> tuple[Tokenizer, TextSettings]:
    """Like `read_text_parts`, but it refuses a tokenizer that has more tokens than the model.

    Added tokens do not count. One that was added for padding often has no embedding, and the runtime
    refuses a prompt that uses it.
    """
    tokenizer, text = read_text_parts(files)
    if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > vocab:
        raise MoeEdgeError(
            f"The tokenizer in {files.tokenizer_folder} has {size} tokens, and the model only "
            f"{vocab}. Use the model's own tokenizer.json."
        )
    return tokenizer, text

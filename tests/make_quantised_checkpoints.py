"""Writes quantised_checkpoints.tar.xz: tiny checkpoints from the real quantisers, with their own decoding.

    pip install gptqmodel autoawq compressed-tensors pytest
    GPTQMODEL_CPU_WORKERS=2 python tests/make_quantised_checkpoints.py

Each folder's expected.json has a checksum of every matrix, as the library that wrote it decodes it.
"""

import json
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import tiny
import torch
import xxhash
from safetensors.torch import load_file, save_file

SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}


def checksum(matrix):
    return xxhash.xxh3_64_hexdigest((matrix.half() + 0).contiguous().numpy().tobytes())


def make_model(family="llama"):
    sparse = {"moe_intermediate_size": 128, "num_experts": 3, "mlp_only_layers": [], "head_dim": 64}
    changes = {"intermediate_size": 128, "tie_word_embeddings": True} | (sparse if family != "llama" else {})
    return tiny.make_model(family, **SHAPE | changes).half()


def finish(folder, decoded):
    tiny.make_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    (folder / "expected.json").write_text(json.dumps({name: checksum(x) for name, x in decoded.items()}))
    for log in folder.glob("quant_log*"):
        log.unlink()


def gptq(folder, family, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as original:
        tiny.save(make_model(family), Path(original))
        special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|end|>"}
        tiny.edit_json(Path(original) / "tokenizer_config.json", **special)
        config = QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **settings)
        model = GPTQModel.load(original, config, dtype=torch.float16)
        text = [{"input_ids": tiny.tokens(200, seed), "attention_mask": [1] * 200} for seed in range(8)]
        model.quantize(text)
        model.save(str(folder))
    loaded = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    modules = [(name, module) for name, module in loaded.named_modules() if hasattr(module, "qweight")]
    finish(folder, {f"{name}.weight": module.dequantize_weight().T for name, module in modules})
    stored = json.loads((folder / "config.json").read_text())
    stored["quantization_config"].pop("meta", None)  # It has paths of the machine that ran this.
    (folder / "config.json").write_text(json.dumps(stored))
    (folder / "quantize_config.json").unlink(missing_ok=True)


def linear_layers(model):
    return [(name, each) for name, each in model.named_modules() if name.endswith("_proj")]


def awq(folder, model, group=64):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings, decoded = SimpleNamespace(group_size=group, zero_point=True, w_bit=4), {}
    for name, linear in linear_layers(model):
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight.data)
        packed = WQLinear_GEMM.from_linear(
            linear, 4, group, False, scales.T.contiguous(), zeros.T.contiguous()
        )
        model.set_submodule(name, packed)
        decoded[f"{name}.weight"] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T
    model.save_pretrained(folder)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    tiny.edit_json(folder / "config.json", quantization_config=config)
    return decoded


def compressed_tensors(folder, model, layout="pack-quantized", **weights):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for _, linear in linear_layers(model):
        groups = linear.weight.unflatten(1, (linear.weight_scale.shape[1], -1))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), linear.quantization_scheme.weights)
        linear.weight_scale.data[:], linear.weight_zero_point.data[:] = scale, zero
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return {f"{name}.weight": linear.weight.data for name, linear in linear_layers(model)}


def block_fp8(folder, model, block=(128, 128)):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model.save_pretrained(folder)
    config, tensors, decoded = FineGrainedFP8Config(weight_block_size=block), {}, {}
    owner = SimpleNamespace(quantization_config=config)
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts = Fp8Quantize(owner).convert({name: tensor}) if name.endswith("proj.weight") else {name: tensor}
        if len(parts) > 1:
            decoded[name] = Fp8Dequantize(owner)._dequantize_one(*parts.values(), output_dtype=torch.float32)
        tensors |= parts
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=config.to_dict())
    return decoded


def main():
    grouped = {"num_bits": 4, "strategy": "group"}
    writers = {
        "awq": awq,
        "compressed": lambda *x: compressed_tensors(*x, **grouped, group_size=128, symmetric=True),
        "compressed-asymmetric-32": lambda *x: compressed_tensors(
            *x, **grouped, group_size=32, symmetric=False
        ),
        "compressed-fp8": lambda *x: compressed_tensors(
            *x, "float-quantized", type="float", strategy="channel"
        ),
        "fp8": lambda *x: block_fp8(*x, (32, 64)),
    }
    with tempfile.TemporaryDirectory() as work:
        root = Path(work)
        gptq(root / "gptq", "qwen3_moe", group_size=128, sym=True, desc_act=False)
        gptq(root / "gptq-asymmetric", "llama", group_size=64, sym=False, desc_act=False)
        gptq(root / "gptq-reordered", "llama", group_size=64, sym=True, desc_act=True, act_group_aware=False)
        for name, write in writers.items():
            finish(root / name, write(root / name, make_model()))
        with tarfile.open(Path(__file__).with_name("quantised_checkpoints.tar.xz"), "w:xz") as archive:
            for folder in sorted(root.iterdir()):
                archive.add(folder, folder.name)


if __name__ == "__main__":
    main()

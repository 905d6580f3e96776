"""Writes checkpoints as each format's own tools do, with none of llmkit's code."""

import json
import re
import shutil
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file

GROUP, BLOCK = 16, (24, 40)  # no layer is a whole number of blocks


def words(codes, axis, order=range(8)):
    """Nibble i of a word is entry `order[i]` of eight along `axis`."""
    codes = np.moveaxis(np.asarray(codes, np.uint32), axis, 0)
    packed = np.zeros((-(-len(codes) // 8), *codes.shape[1:]), np.uint32)
    for nibble, entry in enumerate(order):
        packed[: len(codes[entry::8])] |= codes[entry::8] << np.uint32(4 * nibble)
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(packed, 0, axis)).view(np.int32))


def four_bits(weight, group, symmetric=False):
    """Random codes [outputs, inputs], zeros and scales [outputs, groups], and their weights."""
    group = group if group > 0 else weight.shape[1]
    shape = (len(weight), -(-weight.shape[1] // group))
    codes, zeros = torch.randint(16, weight.shape), torch.randint(16, shape)
    zeros = torch.full(shape, 8) if symmetric else zeros
    scales = (weight.float().std() / 6 * (0.5 + torch.rand(shape))).half()
    group_of = torch.arange(weight.shape[1]) // group
    return codes, zeros, scales, (codes - zeros[:, group_of]) * scales[:, group_of].float()


def awq(name, weight, config):
    codes, zeros, scales, meant = four_bits(weight, config["group_size"])
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    stored = {"qweight": words(codes.T, 1, order), "qzeros": words(zeros.T, 1, order)}
    return _beside(name, stored | {"scales": scales.T}), meant


def gptq(name, weight, config):
    """`stored_zeros` is a test-only key, which sets what `qzeros` holds in a symmetric layer."""
    module, rules = name.removesuffix(".weight"), config.get("dynamic", {}).items()
    own = next((rule for key, rule in rules if re.match(key.removeprefix("+:"), module)), {})
    symmetric = own.get("sym", config["sym"])
    codes, zeros, scales, meant = four_bits(weight, config["group_size"], symmetric)
    qzeros = words(zeros.T, 1)
    if symmetric and config["stored_zeros"] == "random":
        qzeros = words(torch.randint_like(zeros, 16).T, 1)
    elif symmetric:
        qzeros = words(torch.full_like(zeros, config["stored_zeros"]).T, 1)
    elif config.get("checkpoint_format") != "gptq_v2":
        qzeros -= 0x11111111
    g_idx = torch.arange(weight.shape[1]).int() // (weight.shape[1] // scales.shape[1])
    stored = {"qweight": words(codes.T, 0), "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}
    if config["desc_act"]:
        order = _activation_order(name, len(g_idx))
        stored |= {"qweight": words(codes[:, order].T, 0), "g_idx": g_idx[order]}
        meant = meant[:, order]
    return _beside(name, stored | {"bias": torch.zeros(len(weight)).half()}), meant


def _activation_order(name, inputs):
    """Layers with the same inputs usually have the same order. Here, some do not."""
    module = name.replace("k_proj", "q_proj").replace("shared_experts.up", "shared_experts.gate")
    return torch.randperm(
        inputs, generator=torch.Generator().manual_seed(zlib.crc32(module.encode()))
    )


def pack_quantized(name, weight, config):
    rules = config["config_groups"]["group_0"]["weights"]
    codes, zeros, scales, meant = four_bits(weight, rules["group_size"], rules["symmetric"])
    stored = {"packed": words(codes, 1), "scale": scales, "shape": torch.tensor(weight.shape)}
    if rules.get("actorder"):
        order = _activation_order(name, weight.shape[1])
        stored |= {"packed": words(codes[:, order], 1), "g_idx": order.int() // rules["group_size"]}
        meant = meant[:, order]
    stored |= {} if rules["symmetric"] else {"zero_point": words(zeros, 0)}
    return {f"{name}_{key}": tensor for key, tensor in stored.items()}, meant


def fp8(name, weight, config):
    (height, width), (*experts, rows, columns) = config["weight_block_size"], weight.shape
    blocks = (*experts, -(-rows // height), -(-columns // width))
    scales = weight.float().abs().max() / 448 * (1 + 2 * torch.rand(blocks))
    if config.get("scale_fmt") == "ue8m0":
        scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    each = scales.float()[..., torch.arange(rows) // height, :][..., torch.arange(columns) // width]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each


def gptq_8_bits(name, weight, config):
    codes = torch.randint(256, weight.shape)
    group_of = torch.arange(weight.shape[1]) // config["group_size"]
    scales = (weight.float().std() / 99 * (0.5 + torch.rand(len(weight), group_of[-1] + 1))).half()
    zeros = torch.full(scales.shape, 128) if config["sym"] else torch.randint(96, 160, scales.shape)
    stored = {
        "qweight": codes.byte().view(torch.int32).T,
        "qzeros": (zeros.T - 1).byte().contiguous().view(torch.int32),
        "scales": scales.T,
        "g_idx": group_of.int(),
    }
    return _beside(name, stored), (codes - zeros[:, group_of]) * scales[:, group_of].float()


def fp8_by_tensor(name, weight, config):
    """AutoFP8's and ModelOpt's. `channels` is a test-only key, for a scale for each output."""
    largest = (
        weight.float().abs().amax(dim=-1 if config.get("channels") else (-2, -1), keepdim=True)
    )
    codes = (weight / (scales := largest / 448)).to(torch.float8_e4m3fn)
    stored = {name: codes, f"{name}_scale": scales.squeeze()}
    stored |= _beside(name, {"input_scale": torch.tensor(0.1)})
    return stored, codes.float() * scales


def modelopt_fp4(name, weight, config):
    codes, shape = torch.randint(16, weight.shape), (len(weight), weight.shape[1] // 16)
    scales = (448 * torch.rand(shape) ** 4).to(torch.float8_e4m3fn)
    factor = weight.float().std() / 400
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    stored = {"weight": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scales}
    stored |= {"weight_scale_2": factor, "input_scale": torch.tensor(0.1)}
    return _beside(name, stored), numbers * (scales.float() * factor).repeat_interleave(16, dim=1)


def _beside(name, tensors):
    return {f"{name.removesuffix('.weight')}.{key}": tensor for key, tensor in tensors.items()}


def compressed(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True} | changes}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": group | {"input_activations": None}},
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


def modelopt(algorithm, cache=None, **more):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": cache, "group_size": None}
    return {"producer": {"name": "modelopt"}, "quantization": settings | more}


def _rules(sym):
    """The first match decides, also where it changes nothing. Names are matched as stored."""
    return {r".*layers\.0\.": {}, r"+:(.*down_proj|transformer.*c_proj)$": {"sym": sym}}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False}
SYMMETRIC = GPTQ | {"sym": True, "stored_zeros": "random"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
FORMATS = {
    "awq": (awq, AWQ),
    "gptq": (gptq, GPTQ),
    "gptq_v2 by row": (gptq, GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}),
    "gptq sym 7": (gptq, SYMMETRIC | {"stored_zeros": 7}),
    "gptq sym 8": (gptq, SYMMETRIC | {"stored_zeros": 8}),
    "gptq_v2 sym": (gptq, SYMMETRIC | {"checkpoint_format": "gptq_v2"}),
    "gptq sym but some": (gptq, SYMMETRIC | {"dynamic": _rules(sym=False)}),
    "gptq sym in some": (
        gptq,
        SYMMETRIC | {"sym": False, "dynamic": _rules(sym=True)},
    ),
    "compressed": (pack_quantized, compressed()),
    "compressed with zeros": (pack_quantized, compressed(symmetric=False, group_size=32)),
    "fp8": (fp8, FP8),
    "gptq 8 bits": (gptq_8_bits, GPTQ | {"bits": 8, "sym": True}),
    "gptq 8 bits with zeros": (gptq_8_bits, GPTQ | {"bits": 8, "group_size": 32}),
    "gptq desc_act": (gptq, GPTQ | {"desc_act": True}),
    "compressed actorder": (pack_quantized, compressed(actorder="group", group_size=32)),
    "fp8 by tensor": (fp8_by_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "modelopt fp8": (fp8_by_tensor, modelopt("FP8_PER_CHANNEL_PER_TOKEN") | {"channels": True}),
    "modelopt fp4": (modelopt_fp4, modelopt("NVFP4")),
    "fp8 ue8m0": (fp8, FP8 | {"scale_fmt": "ue8m0"}),
}
_LINEAR = r"(_proj(_qkv|_z)?|\.w[123]|put_linear)(\.weight)?$"


def quantize_checkpoint(source, folder, format_name, layers=_LINEAR):
    """Returns a quantized copy, and a float32 one with its dequantized weights.

    In place of a name, the format may be a packer and its config.
    """
    pack, config = FORMATS[format_name] if isinstance(format_name, str) else format_name
    plain, stored = load_file(source / "model.safetensors"), {}
    meant = {name: weight.float() for name, weight in plain.items()}
    torch.manual_seed(0)
    for name, weight in plain.items():
        if weight.dim() > 1 and re.search(layers, name):
            packed, meant[name] = pack(name, weight, config)
            stored = packed | stored  # a real bias stays
        else:
            stored[name] = weight
    copies = [shutil.copytree(source, folder / name) for name in ("quantized", "dequantized")]
    for copy, tensors in zip(copies, (stored, meant), strict=True):
        save_file({n: t.contiguous() for n, t in tensors.items()}, copy / "model.safetensors")
    document = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (copies[0] / "config.json").write_text(json.dumps(document))
    return copies

"""Finds a model's weight files, and checks them without reading their tensors."""

import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

import msgspec
from safetensors import SafetensorError, safe_open

from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.families import tensor_renames
from llmkit.checkpoint.family import rename_tensor
from llmkit.checkpoint.files import bad_value, damaged, read_bytes, read_json, unreadable
from llmkit.checkpoint.header import read_header
from llmkit.checkpoint.spec import Checkpoint, DType, ModelSpec
from llmkit.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_CODE_DTYPES = ("F8_E4M3", "I8", "U8")
# The dtypes that a tensor of a quantized layer may have, by the last part of its name.
_QUANTIZED_DTYPES = {
    **dict.fromkeys(("qweight", "qzeros"), ("I32",)),
    "weight_packed": ("I32", "U8"),
    **dict.fromkeys(("gate_up_proj_blocks", "down_proj_blocks"), ("U8",)),
    **dict.fromkeys(("gate_up_proj_scales", "down_proj_scales"), ("U8", "F8_E8M0")),
    "weight_scale": (*_DTYPES, "F8_E4M3", "F8_E8M0", "U8"),
    "input_zero_point": ("I32", "I8", "F8_E4M3", *_DTYPES),
    "weight_zero_point": ("I32", "I8", "F8_E4M3"),  # older symmetric checkpoints store zeros
    **dict.fromkeys(("g_idx", "weight_g_idx", "weight_shape"), ("I32", "I64")),
    **dict.fromkeys(("weight", "gate_up_proj", "down_proj"), (*_DTYPES, *_CODE_DTYPES)),
    **dict.fromkeys(
        ("weight_scale_inv", "gate_up_proj_scale_inv", "down_proj_scale_inv"), (*_DTYPES, "F8_E8M0")
    ),
}
# Name suffixes that only a quantized checkpoint has: GPTQ and AWQ, compressed-tensors and
# ModelOpt, FP8, bitsandbytes, MXFP4, Mistral, ExLlama and torchao.
_QUANTIZED_NAME = re.compile(
    r"qweight|qzeros|weight_packed|weight_(global_)?scale(_2)?|\w+_scale_inv"
    r"|absmax|quant_map|SCB|\w+_proj_(blocks|scales)|qscale_weight|q_invperm|trellis|_weight_qdata"
)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def list_weight_files(folder: Path) -> list[str]:
    """The names of the safetensors files that hold the model's weights."""
    try:
        present = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise unreadable(folder, error) from None
    entry = entry_file(str(folder), present)
    return read_index(folder / entry) if entry == INDEX_FILE else [entry]


def entry_file(model: str, files: Collection[str]) -> str:
    """Pick the file that holds or lists a model's weights, with transformers' precedence."""
    for name in (SINGLE_FILE, INDEX_FILE):
        if name in files:
            return name
    names = sorted(name for name in files if "/" not in name)
    if stray := [name for name in names if name.endswith(".safetensors")]:
        raise ModelError(
            f"{model} has {stray[0]}, but neither {SINGLE_FILE} nor {INDEX_FILE}: "
            "add the index, or use a copy that transformers saved."
        )
    pickles = [name for name in names if name.endswith(_PICKLE_SUFFIXES)]
    if pickles := [name for name in pickles if name != "training_args.bin"]:
        raise _only_pickled(model, pickles[0])
    raise ModelError(
        f"{model} has no weights ({SINGLE_FILE} or {INDEX_FILE}): "
        "add them, or pass --load-format dummy for random ones."
    )


def dense_files(model: str, spec: ModelSpec, exists: Callable[[str], bool]) -> list[str]:
    """The weight files of the model's Dense modules. Raises ModelError if one is only a pickle."""
    names = spec.pooling.files if spec.pooling else []
    for name in names:
        pickled = str(PurePosixPath(name).with_name("pytorch_model.bin"))
        if not exists(name) and exists(pickled):
            raise _only_pickled(model, pickled)
    return names


def _only_pickled(model: str, name: str) -> ModelError:
    return ModelError(
        f"{model} has only pickled weights ({name}), which can run code when loaded: "
        "convert them to safetensors, or use a revision that has them."
    )


def read_index(path: Path) -> list[str]:
    """The shards that an index names, relative to its folder."""
    shards = sorted(set(read_json(path, _Index).weight_map.values()))
    if not shards:
        raise bad_value(path, "its `weight_map` is empty")
    for name in shards:
        shard = PurePosixPath(name)
        if shard.is_absolute() or ".." in shard.parts or "\\" in name:
            raise bad_value(path, f"it names {name!r}, which is outside the model's folder")
        if shard.suffix != ".safetensors" or not name.isprintable():
            raise bad_value(path, f"it names {name!r}, which is not a safetensors file")
    return shards


def check_weight_file(path: Path) -> set[DType]:
    """Check that the header accounts for every byte of the file. Returns its float types."""
    read_bytes(path, limit=64)  # tells a missing file or a git-lfs pointer from a damaged file
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            stored = {file.get_slice(name).get_dtype() for name in names}
    except SafetensorError as error:
        reason = " ".join(str(error).split())
        raise damaged(path, f"{path.stat().st_size:,} bytes; {reason}") from None
    except OSError as error:
        raise unreadable(path, error) from None
    return {_DTYPES[dtype] for dtype in stored if dtype in _DTYPES}


def check_index(path: Path, spec: ModelSpec) -> None:
    """Refuse an undeclared quantization by the tensors' names, before any shard is downloaded."""
    if not _declares_quantization(spec):
        for name in read_json(path, _Index).weight_map:
            if _QUANTIZED_NAME.fullmatch(name.rpartition(".")[2]):
                raise _undeclared(path, name)


def check_tensors(path: Path, spec: ModelSpec) -> None:
    """Refuse a type that llmkit cannot read, and a quantization that no config declares."""
    is_declared = _declares_quantization(spec)
    for name, tensor in read_header(path)[1].items():
        kind, dtype = name.rpartition(".")[2], tensor.dtype
        if not is_declared and (dtype.startswith("F8") or _QUANTIZED_NAME.fullmatch(kind)):
            raise _undeclared(path, name)
        # Masks and position ids have any type, and transformers knows which of them it needs.
        may_be_buffer = spec.family == FALLBACK and kind not in _QUANTIZED_DTYPES
        may_be_buffer |= bool(spec.encoder) and kind in ("position_ids", "token_type_ids")
        may_be_buffer |= bool(spec.head) and kind in ("d2t", "t2d")
        allowed = _QUANTIZED_DTYPES.get(kind, _DTYPES) if is_declared else _DTYPES
        is_zero_point = kind in ("q_zero_point", "k_zero_point", "v_zero_point")  # never read
        if not (may_be_buffer or is_zero_point or dtype in allowed):
            raise ModelError(
                f"llmkit does not support the type {dtype}, which {name!r} has in {path}: "
                "choose a model in bfloat16, float16 or float32, or with a quantization_config."
            )


def _declares_quantization(spec: ModelSpec) -> bool:
    return spec.quantization is not None and not spec.quantization.is_online


def _undeclared(path: Path, name: str) -> ModelError:
    return ModelError(
        f"{path} has the quantized tensor {name!r}, and the model declares no quantization: "
        "restore the quantization_config in its config.json, or download it again."
    )


def module_names(checkpoint: Checkpoint) -> set[str]:
    """The modules that a native family's safetensors files have tensors of, under Llama's names."""
    renames = tensor_renames(checkpoint.spec)
    files = (read_header(Path(checkpoint.folder, name))[1] for name in checkpoint.weights)
    return {rename_tensor(name, renames).rpartition(".")[0] for names in files for name in names}

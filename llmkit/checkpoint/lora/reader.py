"""Opens a PEFT adapter. Each of its tensors is applied, or is refused by name."""

import hashlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from llmkit.checkpoint.families import tensor_renames, unused_tensors
from llmkit.checkpoint.family import rename_tensor
from llmkit.checkpoint.location import is_gguf_file
from llmkit.checkpoint.lora.adapter import Adapter, AdapterRecord, LoraModule
from llmkit.checkpoint.lora.peft_config import MERGE_INSTEAD, read_peft_config
from llmkit.checkpoint.lora.spec import EMBEDDING, HEAD, LoraSpec, adaptable_modules
from llmkit.checkpoint.lora.tensors import TensorFile, fits, to_bytes
from llmkit.checkpoint.spec import Checkpoint
from llmkit.checkpoint.weights import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from llmkit.errors import ModelError

log = logging.getLogger(__name__)

_PREFIX = r"(?:base_model\.model\.)?(?P<module>.+?)"
_FACTOR = re.compile(_PREFIX + r"\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))")
_BASE_COPY = re.compile(_PREFIX + r"(?:\.base_layer)?\.weight")
_WITH_ADAPTER_NAME = re.compile(r"\.lora_[AB]\.[^.]+\.weight$")
_COMPARED_ROWS = 4096  # at a time
# Two copies of a weight may have been rounded to different 16-bit types.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2**-7, 2**-24


def read_adapter(name: str, folder: Path, checkpoint: Checkpoint, lora: LoraSpec) -> Adapter:
    """Read an adapter into memory. Raises ModelError unless it can be run as PEFT runs it."""
    for path in (folder / ADAPTER_CONFIG_FILE, folder / ADAPTER_WEIGHTS_FILE):
        if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for some bad paths)
            raise ModelError(f"There is no file {path}: check the adapter's folder.")
    reader, modules, parts = _Reader(folder, checkpoint, lora), [], []
    for module, *factors in reader.modules():
        modules.append(module)
        parts += factors
    digest = hashlib.sha256(msgspec.json.encode((lora.dtype, modules)))
    digest.update(data := b"".join(parts))
    record = AdapterRecord(digest=digest.hexdigest(), name=name, folder=str(folder))
    return Adapter(record, tuple(modules), data)


class _Reader:
    def __init__(self, folder: Path, checkpoint: Checkpoint, lora: LoraSpec) -> None:
        self._checkpoint, self._lora = checkpoint, lora
        self._config = read_peft_config(folder / ADAPTER_CONFIG_FILE)
        self._file = TensorFile(folder / ADAPTER_WEIGHTS_FILE)
        self._renames = tensor_renames(checkpoint.spec)
        self._shapes = adaptable_modules(checkpoint.spec)
        is_tied = self._config.ensure_weight_tying and checkpoint.spec.tied_embeddings
        self._tied = {EMBEDDING, HEAD} & self._shapes.keys() if is_tied else set()

    def modules(self) -> Iterator[tuple[LoraModule, bytes, bytes]]:
        """Check all names and shapes, and then yield each module with its A and B."""
        factors, copies = self._sort_tensors()
        stored_as: dict[LoraModule, str] = {}
        for stored, tensors in factors.items():
            if stored_as.setdefault(self._describe(stored, tensors), stored) != stored:
                raise self._refusal(tensors["A"], "is there under two names: save it again")
        tied = [stored for module, stored in stored_as.items() if module.name in self._tied]
        if 0 < len(tied) < len(self._tied):
            problem = "lacks the tied copy that ensure_weight_tying saves: save the adapter again"
            raise self._refusal(factors[tied[0]]["A"], problem)
        for tensor, table in copies.items():
            self._check_copy(tensor, table)
        for module in sorted(stored_as, key=lambda each: each.name):
            stored = stored_as[module]
            a, b = factors[stored]["A"], factors[stored]["B"]
            yield module, self._read(a), self._read(b, self._config.scaling(stored))

    def _sort_tensors(self) -> tuple[dict[str, dict[str, str]], dict[str, str]]:
        """Return the names of A and B by stored module, and the table that each copy is of."""
        factors: dict[str, dict[str, str]] = defaultdict(dict)
        copies, unused = {}, []
        for tensor in sorted(self._file.tensors):
            if found := _FACTOR.fullmatch(tensor):
                module, factor = self._renamed(found["module"]), found["linear"] or found["table"]
                if self._is_never_run(module):
                    unused.append(tensor)
                elif module in self._shapes and bool(found["table"]) != (module == EMBEDDING):
                    raise self._refusal(tensor, "is for another kind of module: save it again")
                elif factors[found["module"]].setdefault(factor, tensor) != tensor:
                    raise self._refusal(tensor, "is there under two names: save it again")
            elif (found := _BASE_COPY.fullmatch(tensor)) and (
                table := self._renamed(found["module"])
            ) in (EMBEDDING, HEAD):
                copies[tensor] = table
            elif _WITH_ADAPTER_NAME.search(tensor):
                raise self._refusal(tensor, "has an adapter's name in it: use save_pretrained")
            else:
                raise self._refusal(tensor, f"is not a LoRA matrix: {MERGE_INSTEAD}")
        if not factors:
            raise ModelError(f"{self._file.path} has no LoRA matrices for what this model runs.")
        if unused:
            message = (
                "%s has %d tensors for modules that are not run or take no adapter, such as %r."
            )
            log.warning(message, self._file.path, len(unused), unused[0])
        return factors, copies

    def _is_never_run(self, module: str) -> bool:
        """Whether the module is in a vision encoder, which takes no adapter, or is not run."""
        spec = self._checkpoint.spec
        if spec.pooling and any(layer.name == module for layer in spec.pooling.dense):
            return False
        patterns = unused_tensors(msgspec.structs.replace(spec, vision=None))
        return any(re.search(pattern, f"{module}.weight") for pattern in patterns)

    def _describe(self, stored: str, tensors: dict[str, str]) -> LoraModule:
        name, tensor, rank = self._renamed(stored), min(tensors.values()), self._config.rank(stored)
        if ".experts." in f"{name}.":
            raise self._refusal(
                tensor, f"adapts routed experts, which llmkit cannot: {MERGE_INSTEAD}"
            )
        if name.endswith(".kv_b_proj"):
            raise self._refusal(
                tensor, f"adapts kv_b_proj, which latent attention absorbs: {MERGE_INSTEAD}"
            )
        if name not in self._shapes:
            raise self._refusal(
                tensor,
                "is for no module of this model that takes adapters: check that it was trained on "
                f"this model, or {MERGE_INSTEAD}",
            )
        if len(tensors) < 2:
            raise self._refusal(tensor, "lacks its other matrix: save the adapter again")
        if (option := self._config.leaves_out(stored)) and name not in self._tied:
            raise self._refusal(tensor, f"is left out by {option}: correct {ADAPTER_CONFIG_FILE}")
        if not self._lora.allows(name):
            raise self._refusal(tensor, "is left out by --lora-target-modules: add its module")
        inputs, outputs, _ = self._shapes[name]
        self._check_shape(tensors["A"], (rank, inputs))
        self._check_shape(tensors["B"], (outputs, rank))
        if rank > self._lora.max_rank:
            most = self._lora.max_rank
            raise self._refusal(tensor, f"has rank {rank}: raise --max-lora-rank, which is {most}")
        return LoraModule(name, rank, inputs, outputs)

    def _read(self, tensor: str, scaling: float | None = None) -> bytes:
        """Read A as it is, or read B with its `scaling`, transposed."""
        values = self._file.read(tensor)
        if scaling is not None:
            with np.errstate(all="ignore"):
                values = np.ascontiguousarray(values.T) * np.float32(scaling)
        if not fits(values, dtype := self._lora.dtype):
            remedy = "pass --lora-dtype float32" if fits(values, "float32") else "train it again"
            raise self._refusal(tensor, f"has values that are not finite in {dtype}: {remedy}")
        return to_bytes(values, dtype)

    def _check_copy(self, tensor: str, table: str) -> None:
        """PEFT saves a whole embedding or head beside its adapter. It must be the model's own."""
        spec = self._checkpoint.spec
        self._check_shape(tensor, shape := (spec.vocab_size, spec.hidden_size))
        found = self._find_in_model(EMBEDDING if spec.tied_embeddings else table, shape)
        if not found:
            raise self._refusal(
                tensor,
                "replaces a table that this model does not store as floats: if it was not trained, "
                "save the adapter with save_embedding_layers=False",
            )
        file, name = found
        for first in range(0, spec.vocab_size, _COMPARED_ROWS):
            rows = range(first, min(first + _COMPARED_ROWS, spec.vocab_size))
            copied, own = self._file.read(tensor, rows), file.read(name, rows)
            if not np.allclose(copied, own, _RELATIVE_ERROR, _ABSOLUTE_ERROR):
                raise self._refusal(tensor, f"differs from the model's own: {MERGE_INSTEAD}")

    def _find_in_model(self, module: str, shape: tuple[int, int]) -> tuple[TensorFile, str] | None:
        checkpoint = self._checkpoint
        for path in () if is_gguf_file(checkpoint.location) else checkpoint.weights:
            file = TensorFile(Path(checkpoint.folder, path))
            for name, tensor in file.tensors.items():
                is_floats = tensor.shape == shape and tensor.dtype in ("BF16", "F16", "F32")
                if is_floats and rename_tensor(name, self._renames) == f"{module}.weight":
                    return file, name
        return None

    def _check_shape(self, tensor: str, expected: tuple[int, int]) -> None:
        if (shape := self._file.tensors[tensor].shape) != expected:
            raise self._refusal(
                tensor,
                f"has the shape {list(shape)}, where the model and {ADAPTER_CONFIG_FILE} imply "
                f"{list(expected)}: check that it was trained on this model and vocabulary",
            )

    def _renamed(self, module: str) -> str:
        return rename_tensor(f"{module}.weight", self._renames).removesuffix(".weight")

    def _refusal(self, tensor: str, problem: str) -> ModelError:
        return ModelError(f"The tensor {tensor!r} in {self._file.path} {problem}.")

"""Loads a model with transformers, and checks that it gives the same logits when it is served."""

import functools
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from llmkit.checkpoint.config_json import read_config
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import ModelConfig
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Batch
from llmkit.models.caches import CacheSizes, CacheTensors
from llmkit.models.context import ForwardContext
from llmkit.models.fallback.attention import PAGED
from llmkit.models.fallback.builder import ModelBuilder, UnsupportedModel
from llmkit.models.fallback.layers import LINEAR, PROBES, LogitTransform, multiply, take_matrix
from llmkit.models.fallback.model import TransformersModel
from llmkit.models.workspace import Workspace

_CHECKED_TOKENS = 12
_BLOCK_SIZE = 16
# The allowed error, as a fraction of the logits' spread. transformers rounds to the weights' dtype
# in places where llmkit does not.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
# Constants that earlier versions of transformers saved with the weights, and that it now computes.
_OLD_BUFFER = re.compile(r"(masked_bias|causal_mask|inv_freq|position_ids|(attn|attention)\.bias)$")


def load_fallback(
    checkpoint: Checkpoint, config: ModelConfig, kernels: Kernels, on_read: Callable[[int], None]
) -> TransformersModel:
    """Load a transformers model, and move its attention and linear layers to llmkit's kernels."""
    spec, document = checkpoint.spec, read_config(Path(checkpoint.folder), config)
    builder = ModelBuilder(checkpoint.folder, document, config.trust_remote_code)
    count = min(_CHECKED_TOKENS, spec.max_positions)
    ids = random.Random(0).choices(range(spec.vocab_size), k=count)
    tokens = torch.tensor([ids], device=kernels.device)
    with builder.explaining_errors(), torch.no_grad():
        module = _build(builder, checkpoint, config.seed).eval().to(kernels.device)
        _report_expert_progress(module, kernels)
        wanted, called = _run_unmodified(module, tokens)

        head = module.get_output_embeddings()
        model = TransformersModel(module, take_matrix(head, kernels), spec, kernels.device)
        on_read(head.weight.numel())
        # Only layers that were called are replaced. The model may read the weight of any other,
        # such as a router, directly.
        for layer in called:
            if layer is not head:
                layer.forward = functools.partial(multiply, kernels, take_matrix(layer, kernels))
                on_read(layer.weight.numel())
        for weight in [*module.parameters(), *module.buffers()]:
            if not weight.is_meta:
                weight.data = weight.data.clone()  # it may still be mapped from its file
                on_read(weight.numel())
        module.set_attn_implementation(PAGED)
        _check(model, kernels, tokens, wanted)
    return model


def _build(builder: ModelBuilder, checkpoint: Checkpoint, seed: int) -> Any:
    kind, config = builder.classes()
    # Keep transformers' default attention, because the eager one overflows float16 in Pythia.
    options = {"dtype": getattr(torch, checkpoint.spec.dtype)}
    if not checkpoint.weights:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return builder.build(config, **options)
    # Given the folder, transformers would also look there for adapters and for code.
    tensors: dict[str, Tensor] = {}
    for name in checkpoint.weights:
        tensors |= load_file(Path(checkpoint.folder, name))
    module, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        **options,
    )
    unused = [name for name in report["unexpected_keys"] if not _OLD_BUFFER.search(name)]
    for names, what in (
        (report["missing_keys"], "is missing"),
        ([name for name, *_ in report["mismatched_keys"]], "has the wrong shape"),
        (unused, "has no use"),
        (_stored_as_integers(module, tensors), "is stored as integers"),
    ):
        if names:
            remedy = "check that the weights and config.json belong to the same model"
            raise UnsupportedModel(f"the weight {min(names)!r} {what}", remedy)
    return module


def _stored_as_integers(module: Any, tensors: dict[str, Tensor]) -> list[str]:
    """The parameters that transformers would silently convert to floats."""
    prefix = f"{module.base_model_prefix}."  # a checkpoint may leave it out
    parameters = {
        name.removeprefix(prefix)
        for name, weight in module.named_parameters()
        if weight.is_floating_point()
    }
    return [
        name
        for name, tensor in tensors.items()
        if not tensor.is_floating_point() and name.removeprefix(prefix) in parameters
    ]


def _report_expert_progress(module: nn.Module, kernels: Kernels) -> None:
    """Make the experts, which run in PyTorch, report progress as llmkit's kernels do."""
    for experts in module.modules():
        if any(weight.dim() == 3 for weight in experts.parameters(recurse=False)):
            for part in experts.modules():
                part.register_forward_hook(lambda *_: kernels.board.advance())


def _run_unmodified(module: Any, tokens: Tensor) -> tuple[Tensor, list[Any]]:
    """Run the unmodified model, and return its logits and the linear layers that it called."""
    called: dict[nn.Module, None] = {}
    hooks = [
        layer.register_forward_hook(lambda layer, *_: called.setdefault(layer))
        for layer in module.modules()
        if type(layer) in LINEAR
    ]
    logits = module(input_ids=tokens, use_cache=False).logits[0].float()
    for hook in hooks:
        hook.remove()
    if not logits.isfinite().all():
        raise UnsupportedModel(
            "its own logits are not finite", "try --dtype bfloat16, or other weights"
        )
    return logits, list(called)


def _check(model: TransformersModel, kernels: Kernels, tokens: Tensor, wanted: Tensor) -> None:
    """Fit the model's logit transform, and check that the paged model gives the `wanted` logits.

    The tokens run in two chunks, to expose any layer that mixes positions outside of attention.
    """
    count, device = tokens.shape[1], kernels.device
    caches = CacheTensors(kernels, model.cache_specs, CacheSizes(1, _BLOCK_SIZE, 0)).layers
    rope = [table.to(device) for table in model.rope_tables(count)]
    workspace = Workspace(kernels, count)
    hidden = workspace.get("hidden", count, model.spec.hidden_size)
    for positions in torch.arange(count, dtype=torch.int32, device=device).chunk(2):
        zeros, bounds = torch.zeros_like(positions), positions.new_tensor([0, len(positions)])
        batch = Batch(zeros, positions, zeros, zeros, tokens.int(), bounds)
        rows = hidden[int(positions[0]) :][: len(positions)]
        probed = model.forward(ForwardContext(kernels, [batch], caches, rope, workspace), rows)

    probed = probed[: len(PROBES)].float().cpu()
    model.logit_transform = LogitTransform.fit(probed)
    if not torch.allclose(model.logit_transform.apply(PROBES.clone()), probed, rtol=1e-4):
        raise UnsupportedModel("it changes its logits by more than a scale and a soft cap")
    got = torch.empty_like(wanted)
    kernels.linear(hidden, model.head, got)
    dtype = getattr(torch, model.spec.dtype)
    spread = (wanted - wanted.mean(dim=1, keepdim=True)).norm()
    error = (model.logit_transform.apply(got) - wanted).norm()
    if not error <= _TOLERANCE[dtype] * spread + torch.finfo(dtype).eps * wanted.norm():
        raise UnsupportedModel(
            f"over llmkit's cache its logits are {error / spread:.1%} away from transformers' own",
            "choose another model, or try --dtype float32",
        )

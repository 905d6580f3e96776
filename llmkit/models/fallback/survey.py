"""Traces one forward pass of a model without weights, to learn its shapes or to refuse it."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface

from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.fields import MAX_POSITIONS
from llmkit.checkpoint.spec import ModelSpec
from llmkit.models.fallback.attention import attending, register
from llmkit.models.fallback.builder import ModelBuilder, UnsupportedModel
from llmkit.models.fallback.weightless import ZeroWeights

_NAME = "llmkit_survey"
_ROWS = 3
_TOKEN = 7  # the lowest ids are often padding, which some models give no position
_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
# The supported arguments of the attention interface. The window is taken from the mask.
_SUPPORTED_ARGUMENTS = {
    "scaling",
    "dropout",
    "sliding_window",
    "is_causal",
    "position_ids",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}
_FEATURES = {
    "softcap": "soft-capping",
    "s_aux": "sinks",
    "sinks": "sinks",
    "position_bias": "a position bias, such as ALiBi",
}


class _ReachedAttention(Exception):
    """Ends a pass at its first attention layer."""


class _Heads(NamedTuple):
    queries: int
    kv: int
    size: int


def survey(builder: ModelBuilder) -> ModelSpec:
    """Return the model's spec, or raise `UnsupportedModel` if llmkit would run it incorrectly."""
    _, config = builder.classes()
    text = config.get_text_config(decoder=True)
    _check_config(text)
    observer = _Observer()
    register(_NAME)
    AttentionMaskInterface.register(_NAME, observer.mask)
    with torch.device("meta"):
        model = builder.build(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        ).eval()
    # This changes nothing in a model that computes attention itself, and the observer sees no call.
    model.set_attn_implementation(_NAME)
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UnsupportedModel("its head is no plain linear layer")
    with attending(observer.attend), ZeroWeights():
        _run(model, first_position=0)
    heads, window = observer.common_heads(), observer.common_window()
    _check_positions(model)
    return ModelSpec(
        family=FALLBACK,
        dtype="float32",
        vocab_size=head.out_features,
        hidden_size=head.in_features,
        intermediate_size=0,
        num_layers=len(observer.windows),
        num_heads=heads.queries,
        num_kv_heads=heads.kv,
        head_dim=heads.size,
        max_positions=_max_positions(text),
        norm_eps=0.0,
        window=window,
        windowed_layers=tuple(index for index, each in enumerate(observer.windows) if each),
        # A tied head counts twice, since it is packed and the embedding is not.
        parameters=sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False)),
    )


def _run(model: Any, first_position: int | None) -> None:
    """Run a short forward pass. If `first_position` is None, no `position_ids` are passed."""
    inputs = {"input_ids": torch.full((1, _ROWS), _TOKEN)}
    if first_position is not None:
        inputs["position_ids"] = first_position + torch.arange(_ROWS)[None]
    with torch.no_grad():
        model(**inputs, use_cache=False)


def _check_positions(model: Any) -> None:
    """Check that any learned position embedding is read at the positions that llmkit passes."""

    def stop(*_: object, **__: object) -> Tensor:
        raise _ReachedAttention

    def rows_read(first_position: int | None) -> list[list[int]]:
        with attending(stop), ZeroWeights() as mode, contextlib.suppress(_ReachedAttention):
            _run(model, first_position)
        return [rows for rows in mode.lookups if len(set(rows)) > 1]  # the tokens are all alike

    own = rows_read(None)
    if not own:  # it has no such table, or it keeps its own positions in a buffer
        return
    if own != rows_read(0):
        raise UnsupportedModel("it does not count its positions from 0")
    if own == rows_read(1):
        raise UnsupportedModel("its position embeddings ignore `position_ids`")


def _check_config(config: Any) -> None:
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedModel("it is an encoder-decoder")
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        raise UnsupportedModel("it uses ALiBi")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModel(f"it has layers of the type {min(others)!r}")
    # Llama 4 scales queries by their row in the pass, which shows only after thousands of tokens.
    if getattr(config, "attn_temperature_tuning", False) and not all(config.no_rope_layers):
        raise UnsupportedModel("its attention has temperature tuning")


def _max_positions(config: Any) -> int:
    length = getattr(config, "max_position_embeddings", None)
    if not isinstance(length, int) or not 2 <= length <= MAX_POSITIONS:
        raise UnsupportedModel(
            "it states no length", "give max_position_embeddings in --hf-overrides"
        )
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes, *(each for each in ropes.values() if isinstance(each, dict))]:
        # Beyond its original length, LongRoPE's angles depend on the batch's longest request.
        if rope.get("rope_type") == "longrope":
            length = min(length, rope["original_max_position_embeddings"])
    return length


class _Observer:
    """Stands in for the mask and attention functions, and records each layer's heads and window."""

    def __init__(self) -> None:
        self.windows: list[int] = []  # one for each attention call
        self._heads: set[_Heads] = set()
        self._masks: list[tuple[Tensor, int | None]] = []  # with their windows, if they are causal

    def mask(self, *, mask_function: Any, local_size: int | None = None, **_: Any) -> Tensor:
        window = local_size or 0
        keys = torch.arange(window + 4)
        queries, first = keys[[0, 1, -2], None], keys[0]
        behind = queries - keys
        causal = (behind >= 0) & (behind < (window or len(keys)))
        is_causal = (mask_function(first, first, queries, keys) == causal).all()
        mask = torch.zeros((1, 1, _ROWS, _ROWS))
        self._masks.append((mask, window if is_causal else None))
        return mask

    def attend(
        self,
        module: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        for name, given in options.items():
            if name not in _SUPPORTED_ARGUMENTS and given is not None:
                raise UnsupportedModel(
                    f"its attention has {_FEATURES.get(name, f'the argument {name!r}')}"
                )
        window = next((size for mask, size in self._masks if mask is attention_mask), None)
        if window is None:
            raise UnsupportedModel("its attention has a mask or a bias that is not plainly causal")
        _, heads, rows, size = query.shape
        if key.shape != value.shape or key.shape[3] != size or heads % key.shape[1]:
            raise UnsupportedModel("its queries, keys and values have heads of differing shapes")
        if (len(query), rows, key.shape[2]) != (1, _ROWS, _ROWS):
            raise UnsupportedModel(
                "its attention does not have one key and one query for each token"
            )
        self._heads.add(_Heads(heads, key.shape[1], size))
        self.windows.append(window)
        return query.transpose(1, 2).contiguous()

    def common_heads(self) -> _Heads:
        if not self._heads:
            raise UnsupportedModel("its code does not use the attention interface")
        if len(self._heads) > 1:
            raise UnsupportedModel("its layers have heads of differing shapes")
        return next(iter(self._heads))

    def common_window(self) -> int:
        if len(set(self.windows) - {0}) > 1:
            raise UnsupportedModel("its layers have sliding windows of differing sizes")
        return max(self.windows)

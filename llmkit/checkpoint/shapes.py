"""The sizes of some large published models, for timing and compiling with no download.

RoPE's frequencies affect no tensor shape, so they are left at their defaults.
"""

from msgspec.structs import replace

from llmkit.checkpoint.spec import DeltaSpec, GlobalHeads, LatentSpec, ModelSpec, MoeSpec, RopeSpec

_LLAMA = ModelSpec(
    family="llama",
    dtype="bfloat16",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    max_positions=131072,
    norm_eps=1e-5,
)

SHAPES = {
    "llama-3.1-8b": _LLAMA,
    "deepseek-v3": replace(
        _LLAMA,
        family="deepseek_v3",
        vocab_size=129280,
        hidden_size=7168,
        intermediate_size=18432,
        num_layers=61,
        num_heads=128,
        num_kv_heads=1,
        head_dim=192,
        max_positions=163840,
        norm_eps=1e-6,
        latent=LatentSpec(
            query_rank=1536, latent_dim=512, plain_dim=128, rotary_dim=64, value_dim=128
        ),
        attention_scale=0.1352,
        moe=MoeSpec(
            layers=tuple(range(3, 61)),
            experts=256,
            per_token=8,
            intermediate_size=2048,
            scale=2.5,
            biased_sigmoid=True,
            groups=8,
            kept_groups=4,
            shared_size=2048,
        ),
    ),
    "exaone-3.5-32b": replace(
        _LLAMA,
        family="exaone",
        vocab_size=102400,
        hidden_size=5120,
        intermediate_size=27392,
        num_layers=64,
        num_heads=40,
        max_positions=32768,
    ),
    "gemma-3-27b": replace(
        _LLAMA,
        family="gemma3",
        vocab_size=262208,
        hidden_size=5376,
        intermediate_size=21504,
        num_layers=62,
        num_kv_heads=16,
        norm_eps=1e-6,
        tied_embeddings=True,
        qk_norm=True,
        window=1024,
        windowed_layers=tuple(index for index in range(62) if index % 6 != 5),
        window_rope=RopeSpec(),
        attention_scale=168**-0.5,
        embedding_scale=5376**0.5,
    ),
    "gemma-4-31b": replace(
        _LLAMA,
        family="gemma4",
        vocab_size=262144,
        hidden_size=5376,
        intermediate_size=21504,
        num_layers=60,
        num_kv_heads=16,
        head_dim=256,
        max_positions=262144,
        norm_eps=1e-6,
        rope=RopeSpec(scaling="proportional", share=0.25),
        tied_embeddings=True,
        qk_norm=True,
        window=1024,
        windowed_layers=tuple(index for index in range(60) if index % 6 != 5),
        window_rope=RopeSpec(),
        global_heads=GlobalHeads(kv_heads=4, head_dim=512, values_from_keys=True),
        attention_scale=1.0,
        embedding_scale=5376**0.5,
        logit_cap=30.0,
    ),
    "glm-4.5": replace(
        _LLAMA,
        family="glm4_moe",
        vocab_size=151552,
        hidden_size=5120,
        intermediate_size=12288,
        num_layers=92,
        num_heads=96,
        rope=RopeSpec(share=0.5),
        qkv_bias=True,
        qk_norm=True,
        moe=MoeSpec(
            layers=tuple(range(3, 92)),
            experts=160,
            per_token=8,
            intermediate_size=1536,
            scale=2.5,
            biased_sigmoid=True,
            shared_size=1536,
        ),
    ),
    "gpt-oss-120b": replace(
        _LLAMA,
        family="gpt_oss",
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_layers=36,
        num_heads=64,
        head_dim=64,
        attention_bias=True,
        attention_sinks=True,
        window=128,
        windowed_layers=tuple(range(0, 36, 2)),
        moe=MoeSpec(
            layers=tuple(range(36)),
            experts=128,
            per_token=4,
            intermediate_size=2880,
            biases=True,
            clamp=(1.702, 7.0),
        ),
    ),
    "qwen3-235b-a22b": replace(
        _LLAMA,
        family="qwen3_moe",
        vocab_size=151936,
        intermediate_size=12288,
        num_layers=94,
        num_heads=64,
        num_kv_heads=4,
        max_positions=40960,
        norm_eps=1e-6,
        qk_norm=True,
        moe=MoeSpec(layers=tuple(range(94)), experts=128, per_token=8, intermediate_size=1536),
    ),
    "qwen3.5-122b-a10b": replace(
        _LLAMA,
        family="qwen3_5_moe",
        vocab_size=248320,
        hidden_size=3072,
        num_layers=48,
        num_kv_heads=2,
        head_dim=256,
        max_positions=262144,
        norm_eps=1e-6,
        rope=RopeSpec(share=0.25),
        qk_norm=True,
        attention_gate=True,
        moe=MoeSpec(
            layers=tuple(range(48)),
            experts=256,
            per_token=8,
            intermediate_size=1024,
            shared_size=1024,
            shared_gate=True,
        ),
        delta=DeltaSpec(
            layers=tuple(index for index in range(48) if index % 4 != 3),
            key_heads=16,
            value_heads=64,
            key_dim=128,
            value_dim=128,
            conv_width=4,
        ),
    ),
}


def layer_kind(spec: ModelSpec, index: int) -> tuple[bool, bool, bool]:
    """Whether a layer has experts, a gated delta net, and a sliding window."""
    return bool(spec.moe_at(index)), bool(spec.delta_at(index)), index in spec.windowed_layers


def with_one_layer_of_each_kind(spec: ModelSpec) -> ModelSpec:
    """The same model with one layer of each kind."""
    kinds = sorted({layer_kind(spec, index) for index in range(spec.num_layers)})

    def layers_with(trait: int) -> tuple[int, ...]:
        return tuple(index for index, kind in enumerate(kinds) if kind[trait])

    return replace(
        spec,
        num_layers=len(kinds),
        moe=spec.moe and replace(spec.moe, layers=layers_with(0)),
        delta=spec.delta and replace(spec.delta, layers=layers_with(1)),
        windowed_layers=layers_with(2),
        shared_kv_layers=0,
    )

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from llmkit.checkpoint.cache_specs import token_bytes_in_block
from llmkit.checkpoint.footprint import cache_specs, token_bytes
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint, ModelSpec
from llmkit.config.engine import EngineConfig
from llmkit.engine.messages import Device, Loaded
from llmkit.engine.sizing import check_layout, plan_cache_groups, plan_limits, probe_limits
from llmkit.errors import ConfigError

MIB, GIB = 2**20, 2**30


def spec(heads=9, kv_heads=3):
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 99, "head_dim": 8}
    return ModelSpec(
        family="llama",
        dtype="bfloat16",
        num_layers=2,
        num_heads=heads,
        num_kv_heads=kv_heads,
        max_positions=8192,
        norm_eps=1e-5,
        **sizes,
    )


def checkpoint_of(model, has_draft=False):
    draft = checkpoint_of(spec()) if has_draft else None
    return Checkpoint(folder="", spec=model, weights={}, eos_token_ids=(), draft=draft)


def plan(free=20 * GIB, state_bytes=0, window=0, **options):
    config = EngineConfig.from_options({"model": "m", **options})
    check_layout(config, spec())
    rank = Loaded(
        device=Device(name="cpu"),
        block_bytes=MIB,
        state_bytes=state_bytes,
        weight_bytes=GIB,
        free_bytes=free,
        total_bytes=24 * GIB,
    )
    delta = SHAPES["qwen3.5-122b-a10b"].delta if state_bytes else None
    windows = {"window": window, "windowed_layers": (1,)} if window else {}
    model = replace(spec(), delta=delta, **windows)
    groups = plan_cache_groups(config, checkpoint_of(model, has_draft="spec_model" in options))
    return plan_limits(config, model, groups, [rank])


@pytest.mark.parametrize(
    ("options", "blocks", "length"),
    [
        ({}, 4096, 8192),
        ({"free": 2 * GIB}, 1024, 8192),
        ({"free": 600 * MIB}, 512, 8192),  # more than half, for one whole request
        ({"free": 100 * MIB}, 100, 1600),
        ({"max_num_seqs": 2, "max_model_len": "1K"}, 128, 1024),
        ({"kv_cache_memory_bytes": "10M", "max_model_len": "auto"}, 10, 160),
        ({"num_gpu_blocks_override": 3, "max_model_len": 100}, 3, 48),
        ({"gpu_memory_utilization": 0.5}, 11 * 1024, 8192),
    ],
)
def test_the_cache_and_the_longest_request(options, blocks, length):
    limits = plan(**options)
    assert (limits.num_blocks, limits.max_model_len) == (blocks, length)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_model_len": 8193}, "8192 positions"),
        ({"kv_cache_memory_bytes": "21G"}, "--kv-cache-memory-bytes asks for"),
        ({"kv_cache_memory_bytes": 5}, "no room for one KV cache block"),
        ({"gpu_memory_utilization": 0.01}, "Raise --gpu-memory-utilization"),
        ({"kv_cache_memory_bytes": "1M", "max_model_len": 17}, "holds 16 tokens"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 9}, "must be at least"),
        ({"max_num_seqs": 2**30}, "--max-num-seqs is too large"),
        ({"tensor_parallel_size": 10}, "at most 9"),
        ({"inject_fault": "hang:rank=1"}, "names rank 1"),
        ({"inject_fault": "nan:token=5+101"}, "names token 101"),
        ({"inject_fault": "hang:at=collective"}, "--tensor-parallel-size 2"),
        ({"inject_fault": "explode"}, "Write segfault, illegal-access, wild-write, raise"),
        ({"inject_fault": "hang:stpe=3"}, "stpe"),
        ({"inject_fault": "hang:step=3,step=4"}, "step twice"),
        ({"inject_fault": "hang:probability=2"}, "probability"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, named):
    with pytest.raises(ConfigError, match=named):
        plan(**options)


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_shards_cover_every_head_once_beside_its_kv_head(kv_heads, group, data):
    ranks = data.draw(st.integers(1, kv_heads * group))
    shards = [shard_of(spec(kv_heads * group, kv_heads), rank, ranks) for rank in range(ranks)]
    for axis in ("heads", "intermediate", "vocab"):
        kept = [index for shard in shards for index in getattr(shard, axis).kept]
        assert kept == list(range(getattr(shards[0], axis).size))
    for heads, kv in ((shard.heads.kept, shard.kv_heads.kept) for shard in shards):
        assert [head // group for head in heads] == sorted([*kv] * (len(heads) // len(kv)))
        assert heads


@pytest.mark.parametrize(
    ("model", "total", "tokens", "seqs"),
    [
        ("L4", 24, 2048, 256),
        ("A100", 80, 2048, 256),
        ("H100", 80, 8192, 1024),
        ("B200", 180, 16384, 1024),
    ],
)
def test_a_gpu_gets_vllm_s_defaults(model, total, tokens, seqs):
    rank = Loaded(
        device=Device(name="cuda:0", model=model),
        block_bytes=MIB,
        weight_bytes=4 * GIB,
        free_bytes=(total - 5) * GIB,
        total_bytes=total * GIB,
    )
    config = EngineConfig.from_options({"model": "m"})
    limits, probe = (each(config, spec(), (0,), [rank]) for each in (plan_limits, probe_limits))
    assert (
        (limits.max_tokens, limits.max_seqs) == (probe.max_tokens, probe.max_seqs) == (tokens, seqs)
    )
    assert limits.num_blocks == int((0.92 * total - 4) * 1024)
    assert tokens < probe.num_blocks * 16 < limits.num_blocks * 16


@pytest.mark.parametrize(
    ("options", "seqs", "snapshots", "blocks"),
    [
        ({"kv_cache_memory_bytes": "800M", "keep_memory": False}, 29, 10, 400),
        ({"kv_cache_memory_bytes": "800M", "max_num_seqs": 4, "keep_memory": False}, 4, 10, 650),
        ({"num_gpu_blocks_override": 50, "max_num_seqs": 4, "keep_memory": False}, 4, 9, 50),
        # Each request gets a backup, unless the longest request's 512 blocks need that memory.
        ({"kv_cache_memory_bytes": "800M"}, 15, 10 + 2, 520),
        ({"kv_cache_memory_bytes": "800M", "max_num_seqs": 4}, 4, 10 + 4, 610),
        ({"num_gpu_blocks_override": 50, "max_num_seqs": 4}, 4, 9 + 4, 50),
    ],
)
def test_recurrent_states_take_at_most_half_of_the_cache(options, seqs, snapshots, blocks):
    limits = plan(state_bytes=10 * MIB, **options)
    assert (limits.max_seqs, limits.snapshots, limits.num_blocks) == (seqs, snapshots, blocks)
    with pytest.raises(ConfigError, match="Lower it to 29"):
        plan(state_bytes=10 * MIB, kv_cache_memory_bytes="800M", max_num_seqs=30)


@pytest.mark.parametrize(
    ("options", "windows", "blocks", "length"),
    [
        ({"free": 600 * MIB}, (0, 128), 600, (600 - 8 - 128) * 16),
        ({"num_gpu_blocks_override": 3}, (0, 128), 6, 48),
        ({"max_num_seqs": 2, "max_num_batched_tokens": 64}, (0, 128), 2 * (512 + 8 + 4), 8192),
        ({"max_model_len": 128, "max_num_seqs": 1}, (0,), 8, 128),
        ({"spec_model": "draft"}, (0,), 4096, 8192),
    ],
)
def test_a_sliding_window_needs_blocks_for_a_window_and_a_span(options, windows, blocks, length):
    limits = plan(window=128, **options)
    assert (limits.windows, limits.num_blocks, limits.max_model_len) == (windows, blocks, length)


@pytest.mark.parametrize("name", ["gemma-3-27b", "gemma-4-31b", "gpt-oss-120b", "deepseek-v3"])
def test_a_long_request_takes_little_more_cache_than_its_windows_need(name):
    spec, length = SHAPES[name], 32768
    config = EngineConfig.from_options({"model": name, "max_model_len": length})
    windows = plan_cache_groups(config, checkpoint_of(spec))
    layers = cache_specs(spec, shard_of(spec, 0, 1))
    taken = token_bytes_in_block(layers, windows) * sum(each or length for each in windows)
    least = sum(layer.token_bytes * (layer.window or length) for layer in layers)
    assert least <= taken < 1.03 * least


def test_latent_attention_caches_one_latent_and_one_rotary_key_on_every_rank():
    spec = SHAPES["deepseek-v3"]
    assert {token_bytes(spec, shard_of(spec, 0, ranks)) for ranks in (1, 8)} == {61 * 576 * 2}

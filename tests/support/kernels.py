"""Inputs for the tests of every back end. Tensors are made on torch's default device."""

import dataclasses
import itertools

import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st

from llmkit.checkpoint.cache_specs import PagedSpec
from llmkit.checkpoint.spec import RopeSpec
from llmkit.kernels.operands import Batch, HeadNorms, LatentInputs, SamplingMetadata, Scores
from llmkit.models.caches import CacheSizes, CacheTensors
from llmkit.models.layers.rope import rope_table


class AttentionCase:
    """Attention inputs whose blocks are scattered in a cache that is otherwise full of NaN."""

    def __init__(self, kernels, lengths, kv_heads, group, head_dim, block_size, dtype, extras=()):
        extras = dict(extras)
        torch.manual_seed(0)
        self.kernels, self.out_width = kernels, kv_heads * group * head_dim
        self.qkv = [torch.randn(n, (group + 2) * kv_heads * head_dim) * 2 for n in lengths]
        self.qkv = [x.to(extras.get("activations", torch.float32)) for x in self.qkv]
        weights = torch.rand(extras.get("norms", 0), head_dim) + 0.5
        self.norms = HeadNorms(weights, 1e-6) if len(weights) else None
        self.tables = [0, *itertools.accumulate(-(-n // block_size) for n in lengths)]
        self.blocks = torch.randperm(self.tables[-1] + 2).int()
        spec = paged_spec(kv_heads, head_dim, dtype)._replace(latent_dim=extras.get("latent", 0))
        # A layer with other heads comes first, so that this one's blocks are not adjacent.
        specs = [paged_spec(5, 6, dtype), spec] if extras.get("packed") else [spec]
        sizes = CacheSizes(len(self.blocks), block_size, 0)
        self.cache = CacheTensors(kernels, specs, sizes).layers[-1]
        self.cache = dataclasses.replace(self.cache, window=extras.get("window", 0))
        self.cache = dataclasses.replace(self.cache, scales=extras.get("scales", (1.0, 1.0)))
        if extras.get("sinks"):
            self.cache = dataclasses.replace(self.cache, sinks=torch.randn(kv_heads * group) * 6)
        self.crops = extras.get("crops", ())  # ranges of positions that all see each other
        self.cache = dataclasses.replace(self.cache, bidirectional=bool(self.crops))
        for stored in (self.cache.keys, self.cache.values):
            stored.fill_(0x7F if dtype == torch.uint8 else torch.nan)
        rotary_dim = max(head_dim // 8 * 2, 2) if extras.get("partial") else head_dim
        with torch.device("cpu"):
            self.rope = rope_table(RopeSpec(), rotary_dim, max(lengths)).to(kernels.device)

    def step(self, spans):
        rows = [(slot, p, self.tables[slot]) for slot, span in spans for p in span]
        slots, positions, tables = torch.tensor(rows, dtype=torch.int32).T.contiguous()
        bounds = ints([0, *itertools.accumulate(len(span) for _, span in spans)])
        history = torch.empty(len(self.qkv), len(self.rope) + 1, dtype=torch.int32)
        batch = Batch(slots, positions, tables, self._visible_blocks(spans), history, bounds)
        if self.crops:
            ends = [next((c.stop - 1 for c in self.crops if p in c), p) for _, p, _ in rows]
            batch = dataclasses.replace(batch, last_seen=ints(ends), rope_rows=positions // 2)
        qkv = torch.stack([self.qkv[slot][p] for slot, p, _ in rows])
        out = torch.empty(len(rows), self.out_width, dtype=qkv.dtype)
        self.kernels.attention(self._write(qkv, batch), batch, self.cache, out)
        return out

    def _write(self, qkv, batch):
        self.kernels.rope_and_cache(qkv, self.rope, batch, self.cache, self.norms)
        return qkv

    def _visible_blocks(self, spans):
        """Replace each block behind a window by a spare one, as if another request had it now."""
        blocks, cache = self.blocks.clone(), self.cache
        for slot, span in spans if cache.window else ():
            behind = max(span[0] + 1 - cache.window, 0) // cache.block_size
            blocks[self.tables[slot] :][:behind] = self.blocks[-1]
        return blocks

    def at_once(self):
        return self.step([(slot, range(len(x))) for slot, x in enumerate(self.qkv)])

    def in_chunks(self, size):
        return torch.cat(
            [
                self.step([(slot, range(start, min(start + size, len(x))))])
                for slot, x in enumerate(self.qkv)
                for start in range(0, len(x), size)
            ]
        )


class LatentCase(AttentionCase):
    """The same for latent attention, whose one KV head has a latent and then a rotary part."""

    def __init__(self, kernels, lengths, heads, latent, rotary, block_size, dtype, extras=()):
        extras = dict(extras) | {"latent": latent}
        super().__init__(kernels, lengths, 1, heads, latent + rotary, block_size, dtype, extras)
        self.cache = dataclasses.replace(self.cache, scales=(self.cache.scales[0],) * 2)
        self.out_width, self.interleaved = heads * latent, extras.get("interleaved", False)
        self.widths = [heads * latent, heads * rotary, latent + rotary]
        self.norm = torch.rand(latent) + 0.5
        with torch.device("cpu"):
            self.rope = rope_table(RopeSpec(), rotary, max(lengths)).to(kernels.device)

    def _write(self, qkv, batch):
        parts = [part.contiguous() for part in qkv[:, : sum(self.widths)].split(self.widths, dim=1)]
        inputs = LatentInputs(*parts, self.norm, 1e-6, self.interleaved)
        queries = qkv.new_empty(len(qkv), sum(self.widths[:2]))
        self.kernels.cache_latent(inputs, self.rope, batch, self.cache, queries)
        return queries


latent_extras = st.fixed_dictionaries(
    {}, optional={"interleaved": st.just(True), "packed": st.just(True)}
)
attention_extras = st.fixed_dictionaries(
    {},
    optional={
        "norms": st.sampled_from([2, 3]),
        "packed": st.just(True),
        "partial": st.just(True),
        "window": st.integers(1, 40),
        "sinks": st.just(True),
    },
)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_crops_attend_both_ways(kernels, reference, window):
    """The crops cross a softmax segment's end. No bit depends on where the spans end."""
    extras = {"window": window, "crops": [range(3, 40), range(250, 262)]}
    shape = ([270], 1, 2, 24, 16, torch.float32, extras)
    case = AttentionCase(kernels, *shape)
    whole = case.at_once()
    torch.testing.assert_close(
        whole, AttentionCase(reference, *shape).at_once(), atol=5e-5, rtol=1e-4
    )
    for start, end in ((3, 40), (250, 262), (247, 263), (262, 263)):
        assert torch.equal(case.step([(0, range(start, end))]), whole[start:end])
    case.qkv[0][261] *= -3
    assert (case.at_once() != whole).any(dim=1).nonzero().min() == 250


def assert_the_first_key_is_hidden(case):
    """With `first_position` 1, no later row depends on position 0, in a prefill or a decode."""
    plain = case.at_once()
    case.cache = dataclasses.replace(case.cache, first_position=1)
    hidden = case.at_once()[1:]
    case.qkv[0][0] *= -3
    assert torch.equal(case.at_once()[1:], hidden) and not torch.equal(plain[1:], hidden)
    assert torch.equal(case.step([(0, range(5, 6))]), hidden[4:5])
    return hidden


def sample(
    kernels, logits, *, prompt=(0,), output=(), bias=None, seed=0, top_k=0, allowed=None, **floats
):
    """Sample each row as a request of its own, with consecutive seeds."""
    rows, tokens, bias = len(logits), [*prompt, *output], bias or {}
    defaults = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition": 1}
    value = {"presence": 0, "frequency": 0} | defaults | floats
    value = {name: torch.full((rows,), float(number)) for name, number in value.items()}
    words = [
        sum(1 << t % 32 for t in set(allowed or ()) if t // 32 == w)
        for w in range(-(-logits.shape[1] // 32))
    ]
    metadata = SamplingMetadata(
        spans=ints(range(rows)),
        positions=ints([len(tokens) - 1] * rows),
        samples=ints([1] * rows),
        history=ints([[*tokens, -1]] * rows),
        slots=ints(range(rows)),
        prompt_lens=ints([len(prompt)] * rows),
        seeds=torch.arange(rows) + seed,
        temperatures=value["temperature"],
        top_ks=ints([top_k] * rows),
        top_ps=value["top_p"],
        min_ps=value["min_p"],
        repetition_penalties=value["repetition"],
        presence_penalties=value["presence"],
        frequency_penalties=value["frequency"],
        bias_ends=ints(range(rows + 1)) * len(bias),
        bias_ids=ints(list(bias) * rows),
        bias_values=torch.tensor(list(bias.values()) * rows, dtype=torch.float32),
        mask_starts=ints([1 if allowed else -1] * rows),
        masks=torch.tensor([0, *words]).int(),
    )
    out = torch.empty(rows, dtype=torch.int32)
    kernels.sample(logits.contiguous(), metadata, out)
    assert torch.equal(metadata.history[:, -1], out)
    return out.tolist()


token_ids = st.integers(0, 100)
sampling_settings = st.fixed_dictionaries(
    {},
    optional={
        "seed": st.integers(-(2**63), 2**63 - 100),
        "temperature": st.sampled_from([0, 0.01, 0.7, 2]),
        "top_k": st.integers(0, 101),
        "top_p": st.sampled_from([1e-30, 0.3, 0.9]),
        "min_p": st.sampled_from([0.05, 0.5, 1]),
        "repetition": st.sampled_from([1e-37, 0.5, 1.3, 1e37]),
        "presence": st.sampled_from([-2, 0.5]),
        "frequency": st.sampled_from([-0.5, 2]),
        "prompt": st.lists(token_ids, min_size=1, max_size=20),
        "output": st.lists(token_ids, max_size=20),
        "allowed": st.lists(token_ids, min_size=6, max_size=40, unique=True),
        "bias": st.dictionaries(token_ids, st.sampled_from([-torch.inf, -3.0, 5.0]), max_size=5),
    },
)


def score(kernels, logits, tokens, width):
    rows = len(logits)
    top_ids = torch.empty(rows, width, dtype=torch.int32)
    out = Scores(torch.empty(rows), ints([0] * rows), top_ids, torch.empty(rows, width))
    kernels.score(logits, tokens, out)
    return vars(out)


def new_cache(kernels, blocks, block_size, kv_heads, head_dim, dtype):
    spec = paged_spec(kv_heads, head_dim, dtype)
    return CacheTensors(kernels, [spec], CacheSizes(blocks, block_size, 0)).layers[0]


def paged_spec(kv_heads, head_dim, dtype):
    """A `dtype` of bytes stands for FP8."""
    return PagedSpec(
        kv_heads, head_dim, str(dtype).removeprefix("torch."), fp8=dtype == torch.uint8
    )


def without_shrinking(examples):
    """Hypothesis settings for Triton's kernels, where each example compiles or is interpreted."""
    return settings(max_examples=examples, phases=[Phase.explicit, Phase.generate])

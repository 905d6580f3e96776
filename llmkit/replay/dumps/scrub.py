"""Replaces all user content in a dump, while keeping the shape of its steps."""

import hashlib
import re
import secrets

import numpy as np
from msgspec.structs import replace

from llmkit.engine.masks import mask_words, pack_masks, with_masks
from llmkit.engine.recovery.dumps.format import Arrays, Dump, RankRecord, RequestRecord
from llmkit.engine.recovery.dumps.images import used_pixels
from llmkit.engine.recovery.incident import Cause
from llmkit.engine.step import NO_MASK, Ints, Step
from llmkit.replay.dumps.setup import hub_commit

_FRAME = re.compile(r'^ *File "(?:[^"]*/)?([^"/]*)", line (\d+),? in ([\w<>.]+)$', re.MULTILINE)
_PRIVATE_OPTIONS = (
    "download_dir",
    "dump_dir",
    "kv_cache_dir",
    "ray_address",
    "spec_model",
    "speculative_config",
)


def scrub(dump: Dump) -> Dump:
    """Return a copy of the dump without users' tokens, images, request ids, error text or names."""
    manifest, arrays = dump.manifest, dump.arrays
    vocab = manifest.checkpoint.spec.vocab_size
    key = secrets.token_bytes(32)  # never stored, so nobody can test a guess at the text
    tokens = [_replace_tokens(original, key, vocab) for original in arrays.tokens]
    names = {record.id: f"request-{index}" for index, record in enumerate(manifest.requests)}
    incident, draft = manifest.incident, manifest.checkpoint.draft
    manifest = replace(
        manifest,
        incident=replace(
            incident,
            cause=_scrub_cause(incident.cause, manifest.ranks),
            request_ids=tuple(names[name] for name in incident.request_ids if name in names),
        ),
        config={
            section: {
                name: value for name, value in options.items() if name not in _PRIVATE_OPTIONS
            }
            for section, options in manifest.config.items()
        },
        # The path of the hub cache reveals a home folder, and the commit is enough to find the
        # model.
        checkpoint=replace(
            manifest.checkpoint,
            folder=hub_commit(manifest) or manifest.checkpoint.folder,
            draft=draft and replace(draft, folder=""),
        ),
        ranks=[_scrub_rank(rank) for rank in manifest.ranks],
        requests=[_scrub_request(record, names[record.id]) for record in manifest.requests],
        edits=tuple(dict.fromkeys([*manifest.edits, "scrubbed"])),
    )
    steps = [
        _scrub_step(step, [tokens[request] for request in requests], vocab)
        for step, requests in zip(arrays.steps, manifest.span_requests, strict=True)
    ]
    # Checksums are dropped, because they would let someone confirm a guess at the tokens.
    checksums = [original[:0] for original in arrays.checksums]
    pixels = used_pixels([], arrays.pixels)
    return Dump(manifest, Arrays(steps=steps, tokens=tokens, checksums=checksums, pixels=pixels))


def _replace_tokens(tokens: Ints, key: bytes, vocab: int) -> Ints:
    """Replace each token using a keyed hash of all the tokens up to and including it.

    Shared prefixes therefore stay shared, but repeated tokens cannot be recognised.
    """
    state, replaced = key, []
    for token in tokens.tolist():
        state = hashlib.sha256(state + token.to_bytes(4, "little")).digest()
        # Never 0, so every token changes.
        shift = 1 + int.from_bytes(state[:8], "little") % max(vocab - 1, 1)
        replaced.append((token + shift) % vocab)
    return np.array(replaced, np.int32)


def _scrub_step(step: Step, tokens: list[Ints], vocab: int) -> Step:
    sent = [np.resize(own, count) for own, count in zip(tokens, step.token_counts, strict=True)]
    biased = [np.arange(count, dtype=np.int32) for count in step.bias_counts]
    places = zip(tokens, step.starts, step.tail_counts, strict=True)
    tails = [own.take(range(start, start + count), mode="wrap") for own, start, count in places]
    step = replace(
        step,
        tokens=np.concatenate(sent),
        tails=np.concatenate(tails),
        bias_ids=np.concatenate(biased),
        listed_ids=np.zeros_like(step.listed_ids),
    )
    # A token mask reveals what the schema allows next, so each is replaced by one that allows all.
    anything = b"\xff" * 4 * mask_words(vocab)
    masks = [None if start == NO_MASK else anything for start in step.mask_starts]
    return with_masks(step, pack_masks(step.id, masks))


def _scrub_request(record: RequestRecord, name: str) -> RequestRecord:
    params = replace(
        record.params,
        logit_bias=dict(enumerate(record.params.logit_bias.values())),
        stop_token_ids=frozenset(range(len(record.params.stop_token_ids))),
        logprob_token_ids=(0,) * len(record.params.logprob_token_ids),
    )
    if adapter := record.adapter:  # its name and folder may be a customer's
        adapter = replace(adapter, name=f"adapter-{adapter.digest[:8]}", folder="")
    return replace(record, id=name, params=params, adapter=adapter)


def _scrub_cause(cause: Cause, ranks: list[RankRecord]) -> Cause:
    """Drop the error message, which may quote a tensor of tokens or a request id."""
    where = (
        "" if cause.rank is None else f" on rank {cause.rank} ({ranks[cause.rank].report.phase})"
    )
    return replace(cause, text=f"{cause.signature}{where}")


def _scrub_rank(rank: RankRecord) -> RankRecord:
    report, failure = rank.report, rank.report.failure
    if failure:
        failure = replace(failure, message="", traceback=_frames_only(failure.traceback))
    report = replace(report, host="", stderr="", stack=_frames_only(report.stack), failure=failure)
    return replace(rank, report=report)


def _frames_only(text: str) -> str:
    return "\n".join('  File "{}", line {} in {}'.format(*frame) for frame in _FRAME.findall(text))

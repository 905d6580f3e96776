"""Precomputes RoPE's cosines and sines for every position."""

import math

import numpy as np
import torch
from torch import Tensor

from llmkit.checkpoint.spec import RopeSpec


def rope_table(
    spec: RopeSpec, head_dim: int, positions: int, divisors: Tensor | None = None
) -> Tensor:
    """Return `[positions, rotary_dim]`: each position's cosines, then its sines."""
    rotary_dim = int(head_dim * spec.share)
    frequencies = _frequencies(spec, rotary_dim, head_dim)
    if divisors is not None:
        frequencies = frequencies / divisors.cpu()
    # Models were trained on angles rounded to float32. Their sines are taken in float64, so that
    # an entry does not depend on the table's size or on how a library vectorises the loop.
    angles = torch.outer(torch.arange(positions).float(), frequencies).numpy()
    table = np.empty((positions, 2, rotary_dim // 2), np.float32)
    table[:, 0], table[:, 1] = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
    return torch.from_numpy(table).flatten(1).mul_(spec.magnitude)


def _frequencies(spec: RopeSpec, rotary_dim: int, head_dim: int) -> Tensor:
    whole = head_dim if spec.scaling == "proportional" else rotary_dim
    periods: Tensor = spec.theta ** (torch.arange(0, rotary_dim, 2).float() / whole)
    plain = 1.0 / periods
    if spec.divisors:
        return 1.0 / (torch.tensor(spec.divisors) * periods)
    if spec.scaling in ("linear", "proportional"):
        return plain / spec.factor
    if spec.scaling == "llama3":
        # High frequencies are kept, low ones are scaled, and those between are interpolated.
        rotations = spec.original_max_positions * plain / (2 * math.pi)
        blend = (rotations - spec.low_freq_factor) / (spec.high_freq_factor - spec.low_freq_factor)
        return torch.lerp(plain / spec.factor, plain, blend.clamp(0, 1))
    if spec.scaling == "yarn":  # the same, but interpolated by the index of the dimension
        first, last = (
            rotary_dim
            * math.log(spec.original_max_positions / (2 * math.pi * rotations), spec.theta)
            / 2
            for rotations in (spec.high_freq_factor, spec.low_freq_factor)
        )
        if spec.whole_bounds:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        blend = (torch.arange(rotary_dim // 2) - first) / (last - first or 0.001)
        return torch.lerp(plain, plain / spec.factor, blend.clamp(0, 1))
    return plain

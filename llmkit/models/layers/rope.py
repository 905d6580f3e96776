"""The table of rotary angles."""

import math

import numpy as np
import torch
from torch import Tensor

from llmkit.checkpoint.spec import RopeSpec


def rope_table(spec: RopeSpec, head_dim: int, positions: int) -> Tensor:
    """`[positions, dimensions that turn]`: each position's cosines, then its sines."""
    turned = int(head_dim * spec.share)
    # Models were trained on angles rounded to float32. Their sines are taken in float64, so that
    # an entry does not depend on the table's size or on how a library vectorises the loop.
    angles = torch.outer(torch.arange(positions).float(), _frequencies(spec, turned)).numpy()
    table = np.empty((positions, 2, turned // 2), np.float32)
    table[:, 0], table[:, 1] = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
    return torch.from_numpy(table).flatten(1).mul_(spec.magnitude)


def _frequencies(spec: RopeSpec, turned: int) -> Tensor:
    plain: Tensor = 1.0 / spec.theta ** (torch.arange(0, turned, 2).float() / turned)
    if spec.scaling == "linear":
        return plain / spec.factor
    if spec.scaling == "llama3":
        # Fast rotations stay, slow ones are stretched, and those between are blended.
        turns = spec.original_max_positions * plain / (2 * math.pi)
        blend = (turns - spec.low_freq_factor) / (spec.high_freq_factor - spec.low_freq_factor)
        return torch.lerp(plain / spec.factor, plain, blend.clamp(0, 1))
    if spec.scaling == "yarn":  # the same, but blended by the index of the dimension
        first, last = (
            turned * math.log(spec.original_max_positions / (2 * math.pi * turns), spec.theta) / 2
            for turns in (spec.high_freq_factor, spec.low_freq_factor)
        )
        if spec.whole_bounds:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, turned - 1)
        blend = (torch.arange(turned // 2) - first) / (last - first or 0.001)
        return torch.lerp(plain, plain / spec.factor, blend.clamp(0, 1))
    return plain

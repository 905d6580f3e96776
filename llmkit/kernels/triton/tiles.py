"""Chooses how a matmul runs.

The method and the parts decide the rounding, so they depend only on the matrix and the GPU. The
tile also depends on the number of rows.
"""

import bisect
import enum
import functools
from typing import NamedTuple

import torch
import triton

from llmkit.kernels.codes import Coding
from llmkit.kernels.triton.codes import PANEL_INPUTS, WORD_INPUTS
from llmkit.kernels.triton.launch import Hardware

_FP8_DEPTH = 128
_NARROWEST = 64  # outputs in a tile: the height of a matrix instruction
_PART_UNIT = 256  # inputs: a multiple of every depth
_MOST_PARTS = 8
_FULL = 0.9  # programs for each multiprocessor that count as filling the device


class Method(enum.Enum):
    """How weights reach the tensor cores."""

    DENSE = "dense"
    PAIRS = "pairs"  # 4-bit codes, dequantized two at a time in the activations' 16-bit type
    FP8 = "fp8"  # the codes are multiplied directly, with activations that are rounded to FP8
    WIDENED = "widened"  # any other codes, dequantized in float32


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int  # loads in flight
    # Given two products in a row, Triton gives each warp weights of its own. Otherwise several
    # warps would dequantize the same ones.
    in_halves: bool = False


class Schedule(NamedTuple):
    """How one matmul runs."""

    method: Method
    tile: Tile
    part_inputs: int
    is_split: bool = False  # each part of a tile has a program of its own


# Each class of batches has up to this many rows, and the last has any more.
_MOST_ROWS = (16, 32, 64, 128, 256, 512, 1024)
ROW_CLASSES = (*_MOST_ROWS, _MOST_ROWS[-1] + 1)


def _tiles(*shapes: tuple[int, int, int, int, int]) -> list[Tile]:
    return [Tile(*shape) for shape in shapes]


# From the smallest to the largest. A batch gets the largest one that still fills the device.
_TILES = {
    Method.DENSE: _tiles(
        (16, 64, 128, 4, 5),
        (32, 64, 128, 4, 4),
        (64, 64, 128, 4, 3),
        (128, 64, 64, 4, 4),
        (128, 128, 64, 8, 4),
        (256, 128, 64, 8, 4),
    ),
    Method.PAIRS: _tiles(
        (16, 64, 128, 4, 5),
        (32, 64, 128, 4, 4),
        (64, 64, 128, 4, 3),
        (128, 64, 128, 4, 3),
        (128, 128, 128, 8, 4),
        (256, 128, 128, 8, 3),
    ),
    Method.FP8: _tiles(
        (16, 64, 128, 4, 8),
        (32, 64, 128, 4, 8),
        (64, 64, 128, 4, 6),
        (128, 64, 128, 4, 4),
    ),
    Method.WIDENED: _tiles(
        (16, 64, 64, 4, 4),
        (32, 64, 64, 4, 4),
        (64, 64, 64, 4, 4),
        (128, 128, 64, 8, 4),
    ),
}
_FLOAT32_TILES = _tiles((16, 64, 32, 4, 2), (32, 64, 32, 4, 2))  # these use no tensor cores
# The programs for each multiprocessor that one row should get. Dequantizing needs several, since
# a warp does nothing else while it waits for its arithmetic.
_PROGRAMS = {Method.DENSE: _FULL, Method.PAIRS: 1.9, Method.FP8: _FULL, Method.WIDENED: 1.9}
_ACCUMULATORS = 128  # the registers that a thread can spare for sums
_EXPERT_SHARES = (16, 32)  # in large models, an expert gets one in about this many rows


class Problem(NamedTuple):
    """All that a schedule depends on, besides the rows. For experts, it describes one of them."""

    outputs: int
    inputs: int
    coding: Coding | None
    dtype: torch.dtype  # of the activations
    hardware: Hardware

    @property
    def method(self) -> Method:
        coding, is_half = self.coding, self.dtype.itemsize == 2
        if coding is None:
            return Method.DENSE
        if is_half and coding.type == "int4" and coding.has_one_scale_in(WORD_INPUTS, self.inputs):
            return Method.PAIRS
        if self.dtype == torch.bfloat16 and coding.type == "fp4" and coding.lead == 0:
            return Method.PAIRS  # MXFP4's scales could be beyond float16's range
        takes_fp8 = is_half and coding.type == "fp8" and self.hardware.capability >= 89
        if takes_fp8 and coding.has_one_scale_in(_FP8_DEPTH, self.inputs):
            return Method.FP8
        return Method.WIDENED

    @property
    def decodes_in_registers(self) -> bool:
        decodes = self.method in (Method.PAIRS, Method.WIDENED)
        return decodes and self.dtype.itemsize == 2 and self.hardware.multiplies_registers


def class_rows(rows: int) -> int:
    """The number of rows that a batch's class is tuned for."""
    return (*_MOST_ROWS, 2 * _MOST_ROWS[-1])[bisect.bisect_left(_MOST_ROWS, rows)]


@functools.cache
def schedule_linear(problem: Problem, rows: int) -> Schedule:
    """`rows` comes from `class_rows`."""
    part_inputs, enough = _part_inputs(problem, 1), _FULL * problem.hardware.multiprocessors
    parts = int(triton.cdiv(problem.inputs, part_inputs))

    def count(tile: Tile) -> int:
        return int(triton.cdiv(rows, tile.rows) * triton.cdiv(problem.outputs, tile.columns))

    def is_split(tile: Tile) -> bool:
        return parts > 1 and rows <= _MOST_ROWS[-1] and count(tile) < enough

    tiles = [t for t in _candidates(problem, rows) if _fits(t, problem, parts, is_split(t))]
    filling = [t for t in tiles if count(t) * (parts if is_split(t) else 1) >= enough]
    tile = filling[-1] if filling else [t for t in tiles if t.rows <= _NARROWEST][-1]
    return Schedule(problem.method, _fitted(tile, problem), part_inputs, is_split(tile))


@functools.cache
def schedule_experts(problem: Problem, rows: int, experts: int) -> Schedule:
    """Experts each get few of the rows. Together they are a wide matrix, but for few rows."""
    part_inputs = _part_inputs(problem, max(experts // _EXPERT_SHARES[1], 1))
    parts = int(triton.cdiv(problem.inputs, part_inputs))
    is_split = parts > 1 and rows == _MOST_ROWS[0]
    candidates = _candidates(problem, rows // _EXPERT_SHARES[0])
    tile = [t for t in candidates if _fits(t, problem, parts, is_split)][-1]
    return Schedule(problem.method, _fitted(tile, problem), part_inputs, is_split)


def _part_inputs(problem: Problem, matrices: int) -> int:
    """Divide the inputs so that one row fills the device, if it meets this many matrices."""
    parts, tiles = 1, matrices * triton.cdiv(problem.outputs, _NARROWEST)
    enough = _PROGRAMS[problem.method] * problem.hardware.multiprocessors
    while parts < _MOST_PARTS and parts * tiles < enough:
        parts *= 2
    return int(triton.cdiv(problem.inputs, parts * _PART_UNIT) * _PART_UNIT)


def _fits(tile: Tile, problem: Problem, parts: int, is_split: bool) -> bool:
    sums = 1 + (parts > 1) + (problem.method == Method.FP8 and not is_split)
    return sums * tile.rows * tile.columns <= _ACCUMULATORS * 32 * tile.warps


def _candidates(problem: Problem, rows: int) -> list[Tile]:
    """The tiles of up to `rows` rows that leave enough registers for operands and scales."""
    method, coding, in_registers = (
        problem.method,
        problem.coding,
        problem.hardware.multiplies_registers,
    )
    if coding and not coding.has_one_scale_in(_TILES[method][0].depth, problem.inputs):
        if method == Method.WIDENED and (coding.has_nibbles or in_registers):
            rows = min(rows, 16 if coding.has_nibbles else 32)
        rows = min(rows, 64 if in_registers else 128)
    elif in_registers:
        rows = min(rows, 64 if method == Method.FP8 else 128)
    tiles = _FLOAT32_TILES if problem.dtype.itemsize == 4 else _TILES[method]
    if problem.decodes_in_registers:
        tiles = [tile for tile in tiles if tile.rows <= tile.columns]  # as `in_halves` needs
    return [tile for tile in tiles if tile.rows <= max(rows, tiles[0].rows)]


def _fitted(tile: Tile, problem: Problem) -> Tile:
    """Give 4-bit weights the depth of their panels, and fit the stages in shared memory."""
    hardware, bits = problem.hardware, 8 * problem.dtype.itemsize
    weight_bits = 8 if problem.coding else bits
    if problem.coding and problem.coding.has_nibbles:
        tile, weight_bits = tile._replace(depth=PANEL_INPUTS.value), 6  # with room for the scales
    input_bits = 8 if problem.method == Method.FP8 else bits
    stage_bytes = tile.depth * (tile.rows * input_bits + tile.columns * weight_bits) // 8
    # Triton may pass decoded weights through shared memory, to arrange them for the tensor cores.
    decoded = (
        2 * tile.depth * tile.columns * (weight_bits < input_bits and hardware.multiplies_registers)
    )
    return tile._replace(
        stages=min(tile.stages, hardware.stages_that_fit(stage_bytes, decoded)),
        in_halves=problem.decodes_in_registers and tile.rows > 16,
    )

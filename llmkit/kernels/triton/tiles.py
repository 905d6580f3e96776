"""Chooses how a matmul runs.

The method and the parts decide the rounding, so they depend only on the matrix and the GPU. The
tile also depends on the number of rows.
"""

import bisect
import enum
from typing import NamedTuple

import torch
import triton

from llmkit.kernels.operands import Matrix
from llmkit.kernels.triton.codes import PANEL_INPUTS, WORD_INPUTS
from llmkit.kernels.triton.launch import Hardware

_FP8_DEPTH = 128
_NARROWEST = 64  # outputs in a tile: the height of a matrix instruction
_PART_UNIT = 256  # inputs: a multiple of every depth
_MOST_PARTS = 8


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
_PROGRAMS = {Method.DENSE: 0.45, Method.PAIRS: 1.9, Method.FP8: 0.45, Method.WIDENED: 1.9}
_ACCUMULATORS = 128  # the registers that a thread can spare for sums
_EXPERT_SHARE = 16  # an expert gets about one in this many rows, or fewer


def choose_method(matrix: Matrix, dtype: torch.dtype, hardware: Hardware) -> Method:
    if not matrix.groups:
        return Method.DENSE
    coding, inputs = matrix.groups.coding, matrix.inputs
    if (
        dtype.itemsize == 2
        and coding.type == "int4"
        and coding.has_one_scale_in(WORD_INPUTS, inputs)
    ):
        return Method.PAIRS
    if dtype == torch.bfloat16 and coding.type == "fp4" and coding.lead == 0:
        return Method.PAIRS  # MXFP4's scales could be beyond float16's range
    takes_fp8 = dtype.itemsize == 2 and coding.type == "fp8" and hardware.capability >= 89
    return (
        Method.FP8 if takes_fp8 and coding.has_one_scale_in(_FP8_DEPTH, inputs) else Method.WIDENED
    )


def schedule_linear(rows: int, matrix: Matrix, dtype: torch.dtype, hardware: Hardware) -> Schedule:
    method, processors = choose_method(matrix, dtype, hardware), hardware.multiprocessors
    parts, narrowest = 1, triton.cdiv(matrix.outputs, _NARROWEST)
    while parts < _MOST_PARTS and parts * narrowest < _PROGRAMS[method] * processors:
        parts *= 2
    part_inputs = triton.cdiv(matrix.inputs, parts * _PART_UNIT) * _PART_UNIT
    parts, rows = int(triton.cdiv(matrix.inputs, part_inputs)), _class_rows(rows)

    def count(tile: Tile) -> int:
        return int(triton.cdiv(rows, tile.rows) * triton.cdiv(matrix.outputs, tile.columns))

    def is_split(tile: Tile) -> bool:
        return parts > 1 and rows <= _MOST_ROWS[-1] and count(tile) < 0.9 * processors

    def fits(tile: Tile) -> bool:
        sums = 1 + (parts > 1) + (method == Method.FP8 and not is_split(tile))
        return sums * tile.rows * tile.columns <= _ACCUMULATORS * 32 * tile.warps

    tiles = [tile for tile in _candidates(rows, matrix, dtype, hardware) if fits(tile)]
    filling = [t for t in tiles if count(t) * (parts if is_split(t) else 1) >= 0.9 * processors]
    tile = filling[-1] if filling else [t for t in tiles if t.rows <= _NARROWEST][-1]
    return Schedule(method, _fitted(tile, matrix, dtype, hardware), part_inputs, is_split(tile))


def schedule_experts(rows: int, matrix: Matrix, dtype: torch.dtype, hardware: Hardware) -> Schedule:
    """Experts each get few of the rows, but together they are a wide matrix."""
    method = choose_method(matrix, dtype, hardware)
    tile = _candidates(_class_rows(rows) // _EXPERT_SHARE, matrix, dtype, hardware)[-1]
    return Schedule(method, _fitted(tile, matrix, dtype, hardware), matrix.inputs)


def _class_rows(rows: int) -> int:
    """The number of rows that a batch's class is tuned for."""
    return (*_MOST_ROWS, 2 * _MOST_ROWS[-1])[bisect.bisect_left(_MOST_ROWS, rows)]


def _candidates(rows: int, matrix: Matrix, dtype: torch.dtype, hardware: Hardware) -> list[Tile]:
    """The tiles of up to `rows` rows that leave enough registers for operands and scales."""
    method, groups = choose_method(matrix, dtype, hardware), matrix.groups
    if groups and not groups.coding.has_one_scale_in(_TILES[method][0].depth, matrix.inputs):
        widens_panels = method == Method.WIDENED and groups.coding.has_nibbles
        rows = min(rows, 16 if widens_panels else 64 if hardware.multiplies_registers else 128)
    elif hardware.multiplies_registers:
        rows = min(rows, 64 if method == Method.FP8 else 128)
    tiles = _FLOAT32_TILES if dtype.itemsize == 4 else _TILES[method]
    return [tile for tile in tiles if tile.rows <= max(rows, tiles[0].rows)]


def _fitted(tile: Tile, matrix: Matrix, dtype: torch.dtype, hardware: Hardware) -> Tile:
    """Give 4-bit weights the depth of their panels, and fit the stages in shared memory."""
    weight_bits = 8 if matrix.groups else 8 * dtype.itemsize
    if matrix.groups and matrix.groups.coding.has_nibbles:
        tile, weight_bits = tile._replace(depth=PANEL_INPUTS.value), 6  # with room for the scales
    input_bits = 8 if choose_method(matrix, dtype, hardware) == Method.FP8 else 8 * dtype.itemsize
    stage_bytes = tile.depth * (tile.rows * input_bits + tile.columns * weight_bits) // 8
    # Triton may pass decoded weights through shared memory, to arrange them for the tensor cores.
    decoded = (
        2 * tile.depth * tile.columns * (weight_bits < input_bits and hardware.multiplies_registers)
    )
    return tile._replace(stages=min(tile.stages, hardware.stages_that_fit(stage_bytes, decoded)))

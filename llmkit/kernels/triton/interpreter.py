"""Runs the kernels on a CPU, slowly, under TRITON_INTERPRET=1."""

import functools
import types
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from llmkit.kernels.triton.launch import Call, Hardware, KernelLauncher
from llmkit.util.progress_board import ProgressBoard


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


class InterpretingLauncher(KernelLauncher):
    """Launches kernels under Triton's interpreter, with a batch-invariant `tl.dot`."""

    def __init__(self, hardware: Hardware, board: ProgressBoard) -> None:
        from triton.runtime.interpreter import InterpreterBuilder

        super().__init__(hardware)
        self._board = board
        InterpreterBuilder.create_dot = _dot_in_order
        InterpreterBuilder.create_inline_asm = _fma_of_pairs
        InterpreterBuilder.create_fp_to_fp = _convert
        if triton.__version__.startswith("3.6."):
            _fix_loop_bounds()

    def _launch(self, call: Call) -> Any:
        with np.errstate(all="ignore"):  # masked lanes may hold anything, and a GPU would not warn
            super()._launch(call)
        self._board.advance()
        return None


@functools.cache
def _fix_loop_bounds() -> None:
    """Triton 3.6 reads a loop's bound with int() of a 1-D array, which NumPy 2.4 refuses.

    That release has no public hook for this, and later releases do not need one.
    """
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _dot_in_order(builder: Any, a: Any, b: Any, start: Any, *_: Any) -> Any:
    """A fixed-order `tl.dot`. The interpreter's rounds differently by row, and lacks bfloat16."""
    left, right, total = _widen(a), _widen(b), start.data.copy()
    for k in range(len(right)):
        total += left[:, k, None] * right[k]
    return type(start)(total, start.dtype.scalar)


def _fma_of_pairs(builder: Any, code: str, constraints: str, operands: Any, *_: Any) -> Any:
    """The kernels' only inline assembly."""
    dtype = torch.bfloat16 if "bf16" in code else torch.float16
    a, b, c = (torch.tensor(each.data).contiguous().view(dtype).double() for each in operands)
    pairs = (a * b + c).to(dtype)
    words = type(operands[0])(pairs.view(torch.int32).numpy(), tl.int32)
    return types.SimpleNamespace(get_result=lambda index: words)


def _convert(builder: Any, block: Any, to: Any, rounding: Any) -> Any:
    """The interpreter's own rounding to FP8 loses the carry into the exponent."""
    assert to.scalar == tl.float8e4nv
    codes = torch.tensor(_widen(block)).to(torch.float8_e4m3fn).view(torch.uint8)
    return type(block)(codes.numpy(), to.scalar)


def _widen(block: Any) -> Any:
    if block.dtype.scalar == tl.bfloat16:
        return (block.data.astype(np.uint32) << 16).view(np.float32)
    if block.dtype.scalar == tl.float8e4nv:
        return torch.tensor(block.data).view(torch.float8_e4m3fn).float().numpy()
    return block.data.astype(np.float32)

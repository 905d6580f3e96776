"""Reads the properties of a compiled kernel from its IR and its machine code."""

import re
import subprocess
import tempfile

import triton

_MATRIX_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)(\S*)")
_WARPS_ACROSS = re.compile(r"nvidia_mma<[^>]*warpsPerCTA = \[\d+, (\d+)\]")
_GLOBAL_ACCESS = re.compile(r"\b(?:ld|st|atom|cp\.async)\S*\.global")


def describe(variant):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(variant.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx, loop = variant.asm["ptx"], _inner_loop(listing)
    before_access = _GLOBAL_ACCESS.split(ptx, maxsplit=1)[0]
    return {
        "shared_bytes": variant.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", listing)[1]),
        "loop_instructions": len(loop),
        "loop_spills": sum(bool(re.search(r"\b(LDL|STL)", each)) for each in loop),
        # ptxas does this when it cannot prove that asynchronous products leave registers alone.
        "waits_for_each_product": sum("DEPBAR.LE gsb0, 0x0" in each for each in loop) > 3,
        # The width of a product is the batch's, and does not affect a sum.
        "tensor_cores": sorted(
            {
                name + re.sub(r"m\d+n\d+", "", rest)
                for name, rest in _MATRIX_INSTRUCTION.findall(ptx)
            }
        ),
        # How many consecutive inputs a thread holds, which decides their order in the instruction.
        "k_widths": sorted(set(re.findall(r"dot_op<[^>]*kWidth = (\d+)", variant.asm["ttgir"]))),
        "warps_across": sorted(set(map(int, _WARPS_ACROSS.findall(variant.asm["ttgir"])))),
        "awaits_inputs": "griddepcontrol.wait" in before_access,
    }


def _inner_loop(listing):
    """The instructions of the shortest loop that has a matrix instruction."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", listing)]
    loops = [
        [each for place, each in code if int(jump[1], 16) <= place <= at]
        for at, text in code
        if (jump := re.search(r"BRA.*0x(\w+)", text))
    ]
    return min(
        (loop for loop in loops if re.search(r"[HQ]G?MMA", " ".join(loop))), key=len, default=[]
    )

"""The tables of `llmkit bench kernels`."""

from rich import box
from rich.table import Table

from llmkit.engine.timings import StepTime, Timings
from llmkit.util.display import Display

_FIGURES = ("Calls", "µs", "GB/s", "GFLOP/s", "Ceiling", "PyTorch µs", "Step")
_WIDTH = 100  # a narrower table would cut its figures


def show(timings: Timings) -> None:
    display, ceilings = Display(min_width=_WIDTH), timings.ceilings
    ranks = timings.tensor_parallel_size
    part = f", the first of {ranks} ranks" if ranks > 1 else ""
    mode = "deterministic" if timings.deterministic else "not deterministic"
    display.line(f"{timings.model} in {timings.precision}{part}, on {timings.device}")
    display.line(f"Kernels: {timings.build}; {mode}")
    display.line(
        f"Ceilings: {ceilings.bytes_per_second / 1e9:,.1f} GB/s read, "
        f"{ceilings.flops_per_second / 1e9:,.0f} GFLOP/s"
    )
    for step in timings.steps:
        display.heading(_headline(step))
        display.draw(_table(step))


def _headline(step: StepTime) -> str:
    what = f"Prefill of {step.rows:,} tokens"
    if step.phase == "decode":
        what = f"Decode of {step.rows:,} at a context of {step.context_len:,}"
    share = step.recurrence_share
    recurrence = "" if share is None else f", {share:.1%} of it the recurrence"
    return f"{what}: {step.seconds * 1e3:,.2f} ms a step{recurrence}"


def _table(step: StepTime) -> Table:
    table = Table("Kernel", "Shape", box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for name in _FIGURES:
        table.add_column(name, justify="right")
    for each in step.kernels:
        table.add_row(
            each.kernel,
            each.shape,
            str(each.calls),
            f"{each.seconds * 1e6:,.1f}",
            f"{each.bytes / each.seconds / 1e9:,.1f}",
            f"{each.flops / each.seconds / 1e9:,.1f}" if each.flops else "",
            f"{each.ceiling_share:.0%}",
            f"{each.torch_seconds * 1e6:,.1f}" if each.torch_seconds else "",
            f"{each.calls * each.seconds / step.seconds:.1%}",
        )
    return table

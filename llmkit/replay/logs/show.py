"""Explains the crashes of a log: the diagnosis first, and then the facts."""

from collections.abc import Sequence

from llmkit.replay.logs.crash import Category, LogCrash
from llmkit.util.display import Display
from llmkit.util.plural import counted

_EAGER = "Run vLLM with --enforce-eager and CUDA_LAUNCH_BLOCKING=1 to get the true stack."
_KERNEL_LOG = "Read the kernel's log for that minute (dmesg -T): look for Xid and the OOM killer."
_STACKS = "When it hangs again, take each worker's stack: py-spy dump --native --pid PID"
_COLLECTIVE = "Check the machine, and a collective across its ranks: llmkit doctor"

# For each category: an explanation, followed by the steps to try.
_ADVICE: dict[Category, tuple[str, ...]] = {
    "illegal-access": (
        "A GPU kernel used memory that is not its own. That is usually a bug in the kernel, and "
        "the error surfaces later, so the stack may show an unrelated call.",
        _EAGER,
        "If it is always the same GPU, suspect the device.",
    ),
    "device-assert": (
        "A GPU kernel failed a check of its own, most often on an index out of range.",
        "Look for a token id beyond the vocabulary, or a position beyond the model's length.",
        _EAGER,
    ),
    "device-error": ("The GPU's runtime or a library reported an error.", _EAGER, _KERNEL_LOG),
    "hardware": (
        "The driver reported a fault of the GPU itself, so no request is likely to be at fault.",
        "Take the GPU out of service, and read its error counts: nvidia-smi -q",
    ),
    "device-memory": (
        "The GPU ran out of memory.",
        "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs.",
        "See whether another process uses the GPU: nvidia-smi",
    ),
    "host-memory": (
        "The machine or the container ran out of main memory, not GPU memory.",
        "Raise the memory limit, or shrink what vLLM keeps there: swap space, offload, caches.",
    ),
    "cache-too-small": (
        "vLLM could not start, because the GPU has too little free memory for the KV cache.",
        "Lower --max-model-len, free the GPU, or fit --gpu-memory-utilization to what is free.",
    ),
    "shared-memory": (
        "Shared memory could not be allocated: /dev/shm is most likely too small or full.",
        "Docker: run with --shm-size 8g or --ipc=host.",
        "Kubernetes: mount an emptyDir with medium Memory at /dev/shm.",
    ),
    "nccl-error": (
        "The ranks could not talk to each other through NCCL.",
        "Run vLLM with NCCL_DEBUG=INFO, which prints the reason.",
        _COLLECTIVE,
    ),
    "collective-timeout": (
        "A collective never finished. The rank that reports it was waiting, so the fault may be "
        "another rank's, or the link's.",
        _STACKS,
        "Run vLLM with NCCL_DEBUG=INFO, and try --disable-custom-all-reduce.",
        _COLLECTIVE,
    ),
    "hang": (
        "A worker hung, and the log does not say which, or why.",
        _STACKS,
        "Try vLLM with --enforce-eager, and then with --disable-custom-all-reduce.",
        _KERNEL_LOG,
    ),
    "native-crash": (
        "Native code crashed: a kernel's bad address, a mismatched library, or faulty hardware.",
        "Run vLLM with PYTHONFAULTHANDLER=1 to get the Python stack.",
        "Check that torch, vLLM and the driver are built for the same CUDA.",
    ),
    "killed": (
        "Something sent SIGKILL: usually the OOM killer, or else an operator or a failed probe.",
        _KERNEL_LOG,
        "Kubernetes: look for OOMKilled in kubectl describe pod.",
    ),
    "process-died": (
        "A process vanished without an error of its own: it was killed, or native code crashed.",
        _KERNEL_LOG,
        "Run vLLM with PYTHONFAULTHANDLER=1, and save its stderr too.",
    ),
    "exception": (
        "vLLM met an error that it could not handle.",
        "Read the traceback that ends at that line, and search vLLM's issues for its last frame.",
    ),
    "unknown": (
        "The engine died, but this log has only secondary errors, not the first one.",
        "Save more of the log: its earlier lines, its stderr, and the other nodes'.",
    ),
}
_REPLAY = (
    "Replay the step's shape: this command without --inspect, on llmkit's workers, or with "
    "--against URL on your server."
)


def show_crashes(display: Display, crashes: Sequence[LogCrash], *, show_text: bool) -> None:
    for number, crash in enumerate(crashes, 1):
        if len(crashes) > 1:
            display.heading(f"Crash {number} of {len(crashes)} (--crash {number})")
        _show_diagnosis(display, crash)
        _show_facts(display, crash)
        if crash.requests:
            _show_batch(display, crash)
        if show_text:
            _show_prompts(display, crash)


def _show_diagnosis(display: Display, crash: LogCrash) -> None:
    meaning, *steps = _ADVICE[crash.category]
    display.line(("" if crash.rank is None else f"Rank {crash.rank}: ") + crash.cause, "bold red")
    display.line(meaning)
    if crash.seconds_lost:
        display.line(f"{crash.seconds_lost:,.0f} s were lost before it was noticed.")
    display.heading("Try next")
    display.bullets(steps + [_REPLAY] * bool(crash.requests))


def _show_facts(display: Display, crash: LogCrash) -> None:
    display.heading(f"Line {crash.line}" + (f", at {crash.time}" if crash.time else ""))
    setting = [
        crash.vllm_version and f"vLLM {crash.vllm_version}",
        crash.model,
        crash.dtype,
        crash.tensor_parallel_size and counted(crash.tensor_parallel_size, "tensor-parallel rank"),
    ]
    facts = [
        ", ".join(str(part) for part in setting if part),
        crash.raised_in and f"Raised at {crash.raised_in}",
        *crash.notes,
    ]
    for fact in filter(None, facts):
        display.line(f"  {fact}")
    if crash.echoes:
        display.heading("Secondary errors")
        display.bullets(crash.echoes)


def _show_batch(display: Display, crash: LogCrash) -> None:
    requests = crash.requests
    tokens, new = sum(r.scheduled_tokens for r in requests), sum(r.new for r in requests)
    size = f"{counted(len(requests), 'request')}, {new} of them new, {counted(tokens, 'token')}"
    display.heading(f"The failed step: {size}")
    rows = [
        [r.id, r.computed_tokens, r.scheduled_tokens, "new" if r.new else "running"]
        for r in requests
    ]
    display.table(["request", "computed", "scheduled", "state"], rows)


def _show_prompts(display: Display, crash: LogCrash) -> None:
    for name, prompt in crash.prompts.items():
        display.heading(f"Prompt of {name}")
        display.block(prompt)
    if not crash.prompts:
        display.heading("The log has no prompt of the failed step.")

"""Prints the result of a run, starting with anything that went wrong."""

import shlex

from rich import box
from rich.table import Table

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.percentiles import TOO_FEW_SAMPLES_NOTE, is_undersampled, percentile_name
from llmkit.bench.results import Details, Result
from llmkit.util.display import Display

_LABELS = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2el": "End to end",
    "client_queue_time": "Wait before sending",
    "ttft_including_client_queue": "TTFT from planned time",
    "e2el_including_client_queue": "End to end from planned time",
}
_FROM_PLANNED_TIME = ("ttft_including_client_queue", "e2el_including_client_queue")


def print_result(result: Result, config: BenchConfig) -> None:
    details = result.details
    assert details
    display = Display()
    say = display.line
    for reason in details.reasons:
        say(f"INVALID: {reason}", "bold red")
    for message, count in details.errors.items():
        say(f"{count:>7} x {message}", "red")
    for incident in details.incidents:
        if incident.dump:
            say(f"  Dump of {incident.id}: {incident.dump}", "red")
    for warning in details.warnings:
        say(f"Warning: {warning}", "yellow")
    if details.reasons or details.warnings:
        say("")
    for label, text in _facts(result, details, config):
        say(f"{label:<12}{text}")
    if details.latencies:
        _show_latencies(display, details, config)
    say(f"{'Result':<12}{result.path}")
    say(f"{'Again':<12}{shlex.join(details.command)}")


def _facts(result: Result, details: Details, config: BenchConfig) -> list[tuple[str, str]]:
    flat, server, client, cache = result.flat, details.server, details.client, details.cache
    engine = " ".join(filter(None, (server.engine, server.version))) or "an unknown engine"
    steady = f", {details.steady.output_throughput:,.1f} when steady" if details.steady else ""
    facts = [
        ("Server", f"{flat['model_id']} on {engine} at {server.url}"),
        (
            "Requests",
            f"{flat['completed']:,} completed and {flat['failed']:,} failed in "
            f"{flat['duration']:,.2f} s: {flat['request_throughput']:,.2f}/s, "
            f"at most {flat['max_concurrent_requests']:,} at once",
        ),
        (
            "Output",
            f"{flat['total_output_tokens']:,} tokens: {flat['output_throughput']:,.1f}/s{steady}",
        ),
        (
            "Input",
            f"{flat['total_input_tokens']:,} tokens: "
            f"{flat['total_token_throughput']:,.1f}/s together with the output",
        ),
        ("Cache hits", f"{cache.rate:.1%} of the input" if cache else "not reported by the server"),
        (
            "Client lag",
            f"p99 {client.read_p99_ms:.1f} ms reading, {client.send_p99_ms:.1f} ms sending; "
            f"{client.processes} x up to {client.cpu_share:.0%} of a core",
        ),
    ]
    if config.is_pooling:
        size = (
            config.workload.random_batch_size
            if config.workload.dataset_name.startswith("random")
            else 1
        )
        facts[2:4] = [
            ("Texts", f"{flat['completed'] * size:,}: {flat['request_throughput'] * size:,.1f}/s"),
            (
                "Input",
                f"{flat['total_input_tokens']:,} tokens: {flat['total_token_throughput']:,.1f}/s",
            ),
        ]
    if flat["request_goodput"] is not None:
        facts.insert(2, ("Goodput", f"{flat['request_goodput']:,.2f} requests/s within the limits"))
    if (rate := flat.get("spec_decode_acceptance_rate")) is not None:
        facts.append(("Drafts", f"{rate:.1f}% of draft tokens accepted"))
    return facts


def _names(config: BenchConfig) -> list[str]:
    is_planned = config.load.has_rate or config.workload.is_timed
    wanted = {*config.metrics.names, "e2el", *(_FROM_PLANNED_TIME if is_planned else ())}
    return [name for name in _LABELS if name in wanted]


def _show_latencies(display: Display, details: Details, config: BenchConfig) -> None:
    table = Table("Milliseconds", box=box.SIMPLE_HEAD, pad_edge=False)
    percentiles = [each for each in config.metrics.percentiles if each != 50]
    for title in ("mean", "median", *(f"p{percentile_name(each)}" for each in percentiles), "max"):
        table.add_column(title, justify="right", overflow="fold")
    rows = [(_LABELS[name], details.latencies.get(name)) for name in _names(config)]
    if details.steady:
        rows.append(("TTFT when steady", details.steady.latencies.get("ttft")))
    marked = False
    for label, found in rows:
        if found:
            tails = [
                f"{found.percentiles[percentile_name(each)]:,.2f}"
                + "*" * is_undersampled(each, found.count)
                for each in percentiles
            ]
            marked |= any(tail.endswith("*") for tail in tails)
            middle = (f"{value:,.2f}" for value in (found.mean, found.percentiles["50"]))
            table.add_row(label, *middle, *tails, f"{found.max:,.2f}")
    display.draw(table)
    if marked:
        display.line(TOO_FEW_SAMPLES_NOTE)

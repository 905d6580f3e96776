"""The ORCA load report, which a load balancer such as Envoy asks for in a request's header."""

import json

from llmkit.engine.engine import Engine
from llmkit.errors import RequestError

FORMAT_HEADER = "endpoint-load-metrics-format"


def check_format(name: str | None) -> str | None:
    if name and name.upper() not in ("TEXT", "JSON"):
        raise RequestError(f"The header {FORMAT_HEADER} must be TEXT or JSON.")
    return name and name.upper()


def load_header(engine: Engine, report_format: str) -> tuple[bytes, bytes]:
    """Returns the header with vLLM's two metrics, over all replicas."""
    stats = [engine.stats(index) for index in range(len(engine.replicas))]
    metrics = {
        "kv_cache_usage_perc": sum(each.cache_usage for each in stats) / len(stats),
        "num_requests_waiting": float(sum(each.waiting for each in stats)),
    }
    if report_format == "JSON":
        report = json.dumps({"named_metrics": metrics})
    else:
        report = ", ".join(f"named_metrics.{name}={value}" for name, value in metrics.items())
    return b"endpoint-load-metrics", f"{report_format} {report}".encode()

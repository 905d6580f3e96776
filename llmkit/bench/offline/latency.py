"""`llmkit bench latency`: one batch at a time."""

import random

import numpy as np

from llmkit.bench.offline.session import open_session, save_offline_result
from llmkit.bench.options.offline import LatencyConfig, OfflineConfig
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.util.progress import show_count

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def measure_latency(
    engine: EngineConfig, frontend: FrontendConfig, offline: OfflineConfig, config: LatencyConfig
) -> None:
    generator = random.Random(engine.model.seed)
    with open_session(engine, frontend, offline) as session:

        def time_batches(label: str, count: int) -> list[float]:
            """Time `count` batches. Each has new prompts, so that a prefix cache cannot help."""
            ids, size, times = range(session.vocab_size), config.batch_size, []
            with show_count(label, count) as on_progress:
                for done in range(1, count + 1):
                    batch = [generator.choices(ids, k=config.input_len) for _ in range(size)]
                    timing = session.time(session.encode(batch), [config.output_len] * size)
                    times.append(timing.seconds)
                    on_progress(done)
            return times

        if config.num_iters_warmup:
            time_batches("Warming up", config.num_iters_warmup)
        latencies = time_batches("Measuring", config.num_iters)
    mean = float(np.mean(latencies))
    percentiles = dict(zip(_PERCENTILES, np.percentile(latencies, _PERCENTILES), strict=True))
    print(f"Avg latency: {mean:.4f} seconds")
    for percentile, seconds in percentiles.items():
        print(f"{percentile}% percentile latency: {seconds:.4f} seconds")
    result = {"avg_latency": mean, "latencies": latencies, "percentiles": percentiles}
    save_offline_result(offline, engine, result)

import itertools

import pytest

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.serve.run import run_benchmark

# The limit on client lag is huge, since a busy machine would exceed any realistic one.
SMALL = {"num_prompts": 6, "output_len": 8, "max_client_lag": 1e6, "disable_tqdm": True}


@pytest.fixture
def bench(tmp_path):
    """Runs a small benchmark against a mock. An option set to None is left out."""
    numbers = itertools.count()

    def run(mock, on_start=None, **options):
        usual = {} if "dataset_name" in options else {"input_len": 12}
        values = {"base_url": mock.url, **SMALL, **usual, **options}
        config = BenchConfig.from_options({k: v for k, v in values.items() if v is not None})
        return run_benchmark(config, path=tmp_path / f"{next(numbers)}.json", on_start=on_start)

    return run

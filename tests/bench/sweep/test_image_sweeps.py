"""Sweeps of the random-mm workload."""

import pytest

from llmkit.errors import ConfigError
from tests.support.virtual_bench import virtual_mock_server

SMALL = "--dataset-name random-mm --input-len 8 --output-len 4"
SIZE = ("--random-mm-bucket-config", "{(16, 16, 1): 1}")


def test_no_cell_or_repeat_sends_an_image_twice(sweep):
    grid = "--num-prompts 2 --num-runs 2 --seed 1 --random-mm-base-items-per-request 1,2"
    with virtual_mock_server() as mock:
        done = sweep(f"--base-url {mock.url} {SMALL} {grid} --warmup-num-prompts 1", *SIZE)
    assert list(done.summary.status) == ["ok"] * 4
    contents = [each.body["messages"][0]["content"] for each in mock.served]
    contents = [each for each in contents if isinstance(each, list)]  # not the readiness probe
    urls = [part["image_url"]["url"] for content in contents for part in content[1:]]
    assert len(set(urls)) == len(urls) == 1 + 2 * 2 * (1 + 2)


def test_a_sweep_file_may_list_buckets_as_text_or_as_objects(plan):
    cells = plan(
        "model: M\ndataset-name: random-mm\n"
        """random-mm-bucket-config: ["{(8,8,1): 1}", {"(9,9,1)": 1}]"""
    )
    found = [cell.config.workload.random_mm_bucket_config for cell in cells]
    assert found == ["{(8, 8, 1): 1.0}", "{(9, 9, 1): 1.0}"]


def test_too_many_images_are_refused_before_the_sweep_starts(plan):
    with pytest.raises(ConfigError, match="the limit is 2 GiB"):
        plan(model="M", dataset_name="random-mm", num_prompts="10,10000")


def test_a_search_that_reaches_the_memory_limit_says_so(sweep, monkeypatch):
    monkeypatch.setattr("llmkit.bench.serve.images._MAX_GIB", 50_000 / 2**30)
    with virtual_mock_server() as mock:
        done = sweep(f"--base-url {mock.url} {SMALL} --slo ttft:p50:500 --duration 5", *SIZE)
    assert mock.served and "skipped" in list(done.summary.status)
    assert "Images are made before the run" in done.out + done.err

"""Which requests wait for a fetch from the tiers, and which are scheduled meanwhile."""

from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler


def scheduler_with(prompts, blocks, windows=(0,)):
    sizes = {"block_size": 4, "max_model_len": 99, "max_seqs": 8, "max_tokens": 99, "max_span": 99}
    limits = Limits(num_blocks=blocks, windows=windows, **sizes)
    scheduler = Scheduler(limits, b"", compare_checksums=True, tiered=True)
    for name, prompt in prompts.items():
        scheduler.add(Request(name, prompt, TokenParams(max_tokens=1)))
    return scheduler, scheduler.kv_cache.transfers


def complete_fetch(transfers):
    fetch = transfers.unstarted.popleft()
    transfers.end_import(transfers.begin_import("block", fetch.hashes))
    transfers.end_fetch(fetch)


def test_equal_prompts_share_a_fetch_and_other_requests_run_meanwhile():
    scheduler, transfers = scheduler_with({"a": [1] * 41, "b": [1] * 41, "c": [2]}, blocks=15)
    scheduler.schedule()
    assert [request.id for request in scheduler.running] == ["c"] and transfers.fetching == 1
    complete_fetch(transfers)
    assert scheduler.schedule().starts.tolist() == [40, 40]


def test_fetches_do_not_evict_each_other():
    scheduler, transfers = scheduler_with({"a": [1] * 41, "b": [2] * 41}, blocks=15)
    assert scheduler.schedule() is None and transfers.fetching == 1
    complete_fetch(transfers)
    assert scheduler.schedule().starts.tolist() == [40] and not transfers.fetching


def test_a_fetch_that_ends_early_gets_the_window_of_the_shorter_hit():
    scheduler, transfers = scheduler_with({"a": [1] * 41}, blocks=30, windows=(0, 8))
    assert scheduler.schedule() is None
    fetch = transfers.unstarted.popleft()
    present = {(part, key) for part, keys in transfers.keys_to_look_up(fetch) for key in keys}
    for part, keys in transfers.plan_imports(fetch, present):
        arrived = [key for key in keys if key not in fetch.hashes[7:]]
        transfers.end_import(transfers.begin_import(part, arrived))
    transfers.end_fetch(fetch)
    assert scheduler.schedule().starts.tolist() == [28]

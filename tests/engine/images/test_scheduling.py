"""How the scheduler paces the vision encoder, and reuses its outputs."""

import pytest
from msgspec.structs import replace

from llmkit.engine.crops import Crop, PlacedCrop
from llmkit.engine.limits import ImageLimits, Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from tests.support.fake_worker import FakeWorker

IMAGES = ImageLimits(cache_tokens=100, most_tokens=40, layers=12, token_cost=0.5, pair_cost=0.0)


def scheduler_with(images=IMAGES, **changes):
    sizes = {"num_blocks": 64, "block_size": 16, "max_model_len": 256, "max_seqs": 4}
    limits = Limits(**sizes | {"max_tokens": 64, "max_span": 64} | changes, images=images)
    return Scheduler(limits, b"", compare_checksums=False)


def asking(name, colour, before=3, salt=""):
    crop = PlacedCrop(before, 40, 0, Crop.of(1, 40, bytes([colour]) * 40))
    tokens = [1] * before + [11] * 40 + [2] * 10
    return Request(name, tokens, TokenParams(max_tokens=2), salt, crops=[crop])


def run(scheduler, *requests, worker=None):
    worker, steps = worker or FakeWorker(scheduler.limits), []
    for request in requests:
        scheduler.add(request)
    while step := scheduler.schedule():
        worker.crops[step.id] = [
            x.placement.request.crops for x in scheduler.inflight_steps[0].spans
        ]
        scheduler.commit(worker.run(step))
        steps.append(step)
    return steps


def encodes(steps):
    """With the default costs, a crop takes several steps unless it is cached."""
    return any((step.crop_layers < IMAGES.layers).any() for step in steps)


def test_a_large_crop_is_spread_over_steps_in_which_others_decode():
    text = Request("text", [1], TokenParams(max_tokens=20))
    steps = run(scheduler_with(), text, asking("image", 5))
    assert [step.crop_layers.tolist() for step in steps[:4]] == [[3], [6], [9], [12]]
    assert [step.lengths.tolist() for step in steps[:4]] == [[1, 3], [1, 0], [1, 0], [1, 40 + 10]]


@pytest.mark.parametrize(("size", "encoded"), [(80, 2), (79, 4)])
def test_the_cache_keeps_what_fits_its_budget(size, encoded):
    scheduler = scheduler_with(replace(IMAGES, cache_tokens=size), prefix_caching=False)
    requests = [asking(str(n), colour, before=n) for n, colour in enumerate([5, 6, 5, 6])]
    assert sum(encodes(run(scheduler, each)) for each in requests) == encoded


def test_a_salt_or_a_reset_keeps_outputs_apart():
    scheduler = scheduler_with(prefix_caching=False)
    assert encodes(run(scheduler, asking("a", 5))) and not encodes(run(scheduler, asking("b", 5)))
    assert encodes(run(scheduler, asking("c", 5, salt="other")))
    scheduler.encoder_cache.invalidate()
    assert encodes(run(scheduler, asking("d", 5)))


def test_a_half_encoded_crop_is_dropped_with_its_request():
    scheduler = scheduler_with()
    scheduler.add(asking("a", 5))
    assert scheduler.schedule().crop_layers.tolist() == [3]
    scheduler.abort("a")
    assert not scheduler.schedule() and not scheduler.encoder_cache.keys


def test_later_crops_do_not_overtake_one_that_waits_for_room():
    scheduler = scheduler_with(replace(IMAGES, cache_tokens=60, token_cost=0.01), max_span=16)
    small = Request("small", [11] * 4 + [2], TokenParams(max_tokens=1))
    small.crops = [PlacedCrop(0, 4, 0, Crop.of(1, 4, bytes([7]) * 4))]
    steps = run(scheduler, asking("first", 5, before=0), asking("large", 6, before=0), small)
    started = [slot for step in steps for slot in step.slots[step.lengths > 0].tolist()]
    assert list(dict.fromkeys(started)) == [0, 1, 2]


@pytest.mark.parametrize(("whole_crops", "cached"), [(False, 48), (True, 16)])
def test_a_prefix_hit_ends_at_another_image_and_never_inside_a_whole_crop(whole_crops, cached):
    scheduler = scheduler_with(replace(IMAGES, whole_crops=whole_crops))
    worker = FakeWorker(scheduler.limits)
    first, other, same = (
        asking("a", 5, before=20),
        asking("b", 6, before=20),
        asking("c", 5, before=20),
    )
    same.tokens[61] = 3  # the block that has the crop's end differs
    for request in (first, other, same):
        run(scheduler, request, worker=worker)
    assert (other.cached_tokens, same.cached_tokens) == (16, cached)

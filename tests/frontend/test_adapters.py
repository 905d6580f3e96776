"""The adapter registry: what it reads, what it keeps, and what it refuses."""

import asyncio
import gc
import shutil
import time
import weakref

import pytest

from llmkit import LoRARequest, ModelError, RequestError, UnavailableError
from llmkit.checkpoint import open_models
from llmkit.config.engine import EngineConfig
from llmkit.config.lora import NamedAdapter
from llmkit.frontend import adapters
from llmkit.frontend.adapters import AdapterRegistry
from tests.support.adapters import build_adapter

run = asyncio.run


@pytest.fixture
def save(tiny_model, tmp_path):
    return lambda name, seed=0: str(build_adapter(tmp_path / name, tiny_model, seed=seed))


@pytest.fixture
def registry(tiny_model, save):
    def build(names="", **options):
        values = {"model": str(tiny_model), "enable_lora": True} | options
        config = EngineConfig.from_options(values)
        initial = [NamedAdapter(name, save(name, ord(name))) for name in names]
        return AdapterRegistry(config, open_models(config), initial)

    return build


@pytest.fixture
def reads(monkeypatch):
    """The name of each adapter that is read."""
    names, read = [], adapters.read_adapter
    monkeypatch.setattr(adapters, "read_adapter", lambda *a: names.append(a[0]) or read(*a))
    return names


def wait_until_freed(references):
    """The thread that read an adapter holds it until that thread next runs."""
    deadline = time.monotonic() + 10
    while any(each() for each in references) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.001)


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls)

    return run(gather())


def test_named_adapters_stay_in_memory_without_their_files(registry, tmp_path):
    loaded = registry("abc")
    shutil.rmtree(tmp_path)
    assert [run(loaded.find(name)).record.name for name in "abc"] == list("abc")
    assert run(loaded.find("d")) is None


def test_the_least_recently_used_is_evicted_and_read_again_once(registry, reads):
    loaded = registry("abc", max_cpu_loras=2)
    run(loaded.find("b"))
    first, second = together(loaded.find("a"), loaded.find("a"))
    assert first is second
    run(loaded.find("b"))
    assert reads == list("abca")
    run(loaded.find("c"))
    assert run(loaded.find("a")) is first  # it was evicted, but is in use
    assert reads == list("abcac")


def test_an_evicted_adapter_must_be_found_unchanged(registry, save, tmp_path):
    loaded = registry("ab", max_cpu_loras=1)
    save("a", seed=1)
    with pytest.raises(UnavailableError, match=r"adapter 'a' .* have changed.*--max-cpu-loras"):
        run(loaded.find("a"))
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(UnavailableError, match="There is no folder"):
        run(loaded.find("a"))
    save("a", seed=ord("a"))
    assert run(loaded.find("a")).record == loaded.named["a"].record


def test_changes_to_one_name_apply_in_order(registry, save):
    loaded, (first, second) = registry(), [NamedAdapter("x", save(n, ord(n))) for n in "ab"]
    loads = [loaded.load(each, replace=False) for each in (first, second)]
    assert together(*loads) == [True, False]
    assert loaded.named["x"].source == first
    old = weakref.ref(run(loaded.find("x")))
    changes = (loaded.load(second, replace=True), loaded.unload("x"), loaded.unload("x"))
    assert together(*changes) == [True, True, False]
    assert (run(loaded.find("x")), old()) == (None, None)


def test_a_request_follows_its_files(registry, save, reads, tmp_path):
    loaded, link = registry(), tmp_path / "latest"
    link.symlink_to(save("a"))

    def digest(**fields):
        request = LoRARequest("x", 1, link, **fields)
        first, none, second = run(loaded.resolve([request, None, request]))
        assert first is second
        assert none is None
        return first.record.digest

    original = digest()
    assert (digest(), len(reads)) == (original, 1)
    assert (digest(load_inplace=True), len(reads)) == (original, 2)
    save("a", seed=1)
    rewritten = digest()
    link.unlink()
    link.symlink_to(save("b", seed=2))
    assert len({original, rewritten, moved := digest()}) == 3
    link.unlink()
    assert digest() == moved


def test_requested_adapters_are_bounded_by_max_loras(registry, save, reads):
    loaded = registry(max_loras=2)
    requests = [LoRARequest(f"step-{i}", i, save(f"step-{i}", i)) for i in range(1, 6)]
    [in_use], [same] = together(*(loaded.resolve(requests[:1]) for _ in range(2)))
    others = [weakref.ref(run(loaded.resolve([each]))[0]) for each in requests[1:]]
    wait_until_freed(others[:2])
    assert [each() is not None for each in others] == [False, False, True, True]
    assert run(loaded.list_ids()) == {1, 4, 5}
    assert run(loaded.resolve(requests[:1])) == [in_use] == [same]
    assert len(reads) == 5
    assert [run(loaded.remove_id(5)) for _ in range(2)] == [True, False]
    wait_until_freed(others[2:3])
    assert run(loaded.list_ids()) == {1}


def test_files_that_change_during_the_read_are_refused(registry, save, monkeypatch):
    read = adapters.read_adapter
    monkeypatch.setattr(adapters, "read_adapter", lambda *a: (read(*a), save("a", seed=1))[0])
    with pytest.raises(ModelError, match="changed while they were read"):
        registry("a")


def test_a_request_needs_enable_lora(registry, save):
    with pytest.raises(RequestError, match="needs enable_lora=True"):
        run(registry(enable_lora=False).resolve([LoRARequest("a", 1, save("a"))]))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (("a", 0, "/a"), "lora_int_id"),
        (("a", "/a"), "lora_int_id"),
        (("a", 1), "lora_path"),
        (("a\n", 1, "/a"), "lora_name"),
        ((1, 1, "/a"), "lora_name"),
    ],
)
def test_a_bad_lora_request_names_its_field(fields, param):
    with pytest.raises(RequestError) as raised:
        LoRARequest(*fields)
    assert raised.value.param == param

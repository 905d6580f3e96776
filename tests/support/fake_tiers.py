"""A fake `KVTransferWorker` for the simulation. Copies take several turns, and entries get lost."""

from collections import Counter

from tests.support.fake_worker import DAMAGED


class FakeTransferWorker:
    """Like the real transfer worker, it serves one worker. `store` outlives both."""

    def __init__(self, store, transfers, worker, draw):
        self.store, self.transfers, self.worker, self.draw = store, transfers, worker, draw
        self.tasks, self.storing = [], None

    @property
    def busy(self):
        return bool(self.tasks or self.transfers.unstarted or self.transfers.has_offers)

    def turn(self):
        transfers = self.transfers
        while transfers.invalidated:
            part, keys = transfers.invalidated.pop()
            for key in keys:
                self.store.pop((part, key), None)
        while transfers.unstarted:
            self.tasks.append(self._fetch(transfers.unstarted.popleft()))
        if transfers.has_offers and self.storing not in self.tasks:
            self.storing = self._store()
            self.tasks.append(self.storing)
        if self.store and self.draw.random() < 0.02:
            del self.store[self.draw.choice(list(self.store))]
        for task in self.tasks[:]:
            if self.draw.random() < 0.7 and next(task, "ended"):
                self.tasks.remove(task)

    def _store(self):
        while copy := self.transfers.begin_export({"block": 3, "state": 1}):
            entries = [self.worker.read(copy.part, place) for place in copy.places]
            yield from [None] * self.draw.choice([1, 2, 15])
            again = [self.worker.read(copy.part, place) for place in copy.places]
            assert again == entries, "a step wrote to what was being copied"
            valid = self.transfers.end_export(copy)
            for block_hash, entry, ok in zip(copy.hashes, entries, valid, strict=True):
                if ok:
                    tokens = [token for _, token, _ in entry] if copy.part == "block" else []
                    assert self.worker.nan_token not in tokens
                    assert DAMAGED not in (entry if tokens else [entry]), "damage reached a tier"
                    self.store[copy.part, block_hash] = entry

    def _fetch(self, fetch):
        asked = self.transfers.keys_to_look_up(fetch)
        present = {(part, key) for part, keys in asked for key in keys} & set(self.store)
        for part, keys in self.transfers.plan_imports(fetch, present):
            for key in keys:
                if not (yield from self._import_entry(part, key)):
                    break
        self.transfers.end_fetch(fetch)

    def _import_entry(self, part, block_hash):
        yield
        entry = self.store.get((part, block_hash))
        if entry is None or not (copy := self.transfers.begin_import(part, [block_hash])):
            return False
        self.worker.write(part, copy.places[0], entry)
        yield
        self.transfers.end_import(copy)
        self.store.imported[part] += 1
        return True


class FakeStore(dict):
    """The entries of the fake tier, with a count of those that were imported."""

    def __init__(self):
        self.imported = Counter()

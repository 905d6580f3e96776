"""A fake `KVTransferWorker` for the simulation. Copies take several turns, and entries get lost."""

from collections import Counter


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
            block_hash = transfers.invalidated.pop()
            for part in ("block", "state"):
                self.store.pop((part, block_hash), None)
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
                    assert copy.part == "state" or self.worker.nan_token not in entry
                    self.store[copy.part, block_hash] = entry

    def _fetch(self, fetch):
        end, recurrent = len(fetch.hashes), self.worker.limits.snapshots
        while recurrent and end and ("state", fetch.hashes[end - 1]) not in self.store:
            end -= 1
        blocks = fetch.found
        while blocks < end and (yield from self._import_entry("block", fetch.hashes[blocks])):
            blocks += 1
        if recurrent and fetch.usable < end <= blocks:
            yield from self._import_entry("state", fetch.hashes[end - 1])
        self.transfers.end_fetch(fetch, blocks)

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

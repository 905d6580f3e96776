import itertools

from llmkit.engine.request import Request, TokenParams
from llmkit.frontend.inputs.request_ids import RequestIds


def submit(ids, name, count=1):
    requests = [Request(id_, [1], TokenParams(max_tokens=1)) for id_ in ids.propose(name, count)]
    ids.claim(requests)
    return requests


def test_ids_follow_the_name_and_never_collide():
    ids = RequestIds()
    asked = [("a", 2), ("a", 2), ("a-1", 1), ("a#2", 1), ("b\r\n\u202e", 1)]
    assert [[request.id for request in submit(ids, *each)] for each in asked] == [
        ["a", "a-1"],
        ["a#2", "a-1#2"],
        ["a-1#3"],
        ["a%232"],
        ["b%0D%0A%E2%80%AE"],
    ]


def test_long_names_are_cut_and_stay_apart():
    ids = RequestIds()
    [first], [second] = (submit(ids, "x" * 1000 + end) for end in "ab")
    assert (first.id, second.id) == ("x" * 128, "x" * 128 + "#2")


def test_an_old_id_is_free_again_only_if_its_request_is_gone():
    ids = RequestIds()
    [kept] = submit(ids, "kept")
    for name in itertools.chain(["gone"], map(str, range(5000))):
        submit(ids, name)
    assert ids.propose("gone", 1) == ["gone"]
    assert ids.propose("kept", 1) != [kept.id]

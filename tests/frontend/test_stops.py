from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.frontend.generation import StopMatcher

STOPS = st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3)


def cut_by_characters(text, stops, keep_stop):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=4)), STOPS, st.booleans())
def test_the_result_does_not_depend_on_the_pieces(pieces, stops, keep_stop):
    matcher, text = StopMatcher(stops, keep_stop=keep_stop), ""
    for piece in pieces:
        text += matcher.add(piece)
        if matcher.matched:
            break
    text += matcher.finish()
    assert (text, matcher.matched) == cut_by_characters("".join(pieces), stops, keep_stop)


def test_only_what_could_become_a_stop_is_held_back():
    matcher = StopMatcher(["END"], keep_stop=False)
    assert [matcher.add(piece) for piece in ("the E", "N", "E", "x")] == ["the ", "", "EN", "Ex"]


def test_a_stop_that_ended_too_early_is_not_found_later():
    matcher = StopMatcher(["ab", "abcd"], keep_stop=False)
    assert matcher.add("ab", may_stop=False) + matcher.add("x") == "abx"
    assert matcher.matched is None

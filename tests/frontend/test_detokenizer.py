from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import models
from transformers import PreTrainedTokenizerFast

from llmkit.frontend.inputs.prompts import Prompt, text_and_offsets
from llmkit.frontend.tokenization.detokenizer import Detokenizer
from llmkit.frontend.tokenization.tokenizer import Tokenizer

TEXTS = st.text("ab é\n你🙂\ufffd") | st.text(st.characters(codec="utf-8", exclude_characters="▁"))


def pieces(tokenizer, ids, prompt=(), skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


@given(text=TEXTS, skip=st.booleans())
def test_pieces_add_up_to_the_tokenizers_own_decoding(tokenizer, text, skip):
    ids = tokenizer.encode(text, add_special_tokens=True)
    expected = tokenizer.pretrained.decode(ids, skip_special_tokens=skip)
    assert "".join(pieces(tokenizer, ids, skip=skip)) == expected


@given(text=TEXTS, data=st.data())
def test_an_output_continues_its_prompt_wherever_that_ends(tokenizer, text, data):
    ids = tokenizer.encode(text, add_special_tokens=True)
    cut = data.draw(st.integers(0, len(ids)))
    assert pieces(tokenizer, ids[cut:], ids[:cut]) == pieces(tokenizer, ids)[cut:]


@given(ids=st.lists(st.integers(0, 520)), skip=st.booleans())
def test_any_ids_decode_as_a_whole_would_invalid_bytes_included(byte_level, ids, skip):
    expected = byte_level.pretrained.decode(ids, skip_special_tokens=skip)
    assert "".join(pieces(byte_level, ids, skip=skip)) == expected


def test_a_character_comes_with_the_token_that_completes_it(tokenizer):
    *prompt, a, b, c, d = tokenizer.encode("b🙂", add_special_tokens=False)
    assert pieces(tokenizer, [a, b, c, d], prompt) == ["", "", "", "🙂", ""]
    assert pieces(tokenizer, [a, b], prompt) == ["", "", "\ufffd"]


def test_the_first_space_stays_after_a_prompt_and_goes_at_the_start(sentencepiece):
    bos, word = sentencepiece.encode("ab", add_special_tokens=True)
    assert pieces(sentencepiece, [word], [bos, word]) == [" ab", ""]
    assert pieces(sentencepiece, [word], [bos]) == ["ab", ""]


def test_offsets_pass_over_what_tokenizing_added(sentencepiece):
    ids = sentencepiece.encode("ab a", add_special_tokens=True)
    assert text_and_offsets(sentencepiece, Prompt(ids, "ab a")) == ("ab a", [0, 0, 2])
    assert text_and_offsets(sentencepiece, Prompt(ids)) == ("<s> ab a", [0, 3, 6])


def test_the_spaces_that_a_tokenizer_puts_between_special_tokens_can_be_dropped():
    backend = Backend(models.WordLevel({"a": 0, "<x>": 1}, unk_token="a"))
    backend.add_special_tokens(["<x>"])
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    for spaces, expected in ((True, " <x> <x> a"), (False, " <x><x> a")):
        detokenizer = Detokenizer(
            tokenizer, [0], skip_special_tokens=False, spaces_between_special_tokens=spaces
        )
        assert "".join(map(detokenizer.add, [1, 1, 0])) == expected

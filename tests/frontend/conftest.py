import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from llmkit.frontend.tokenization.tokenizer import Tokenizer, load_tokenizer


@pytest.fixture(scope="session")
def byte_level(tiny_model):
    return load_tokenizer(tiny_model, trust_remote_code=False)


@pytest.fixture(scope="session")
def sentencepiece():
    """As Llama 2's: a BOS, a space added before the text, and bytes for unknown characters."""
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁"), ("▁a", "b"), ("▁", "é")]
    tokens = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé", *map("".join, merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = Backend(models.BPE(vocab, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>"))


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)

"""Every kind of tokenizer gives AutoTokenizer's ids, and loads without torch or a model."""

import random
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from llmkit import LLM, ModelError, SamplingParams
from llmkit.bench.options.serve import TargetConfig
from llmkit.bench.serve.tokenizer import find_tokenizer
from llmkit.frontend.tokenization import tokenizer_class
from llmkit.frontend.tokenization.detokenizer import Detokenizer
from llmkit.frontend.tokenization.tokenizer import load_tokenizer
from tests.frontend.tokenizer_folders import (
    byte_level,
    llama_2,
    sentencepiece_only,
    vocab_and_merges,
    write_tokenizer,
)
from tests.support.checkpoints import edit_json

PIECES = [
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "The",
    "a",
    "cat",
    "naïve",
    "nai\u0308ve",
    "你好",
    "🙂",
    "2024",
]
PIECES += ["3.14", "²", "don't", "▁", "<s>", "</s>", "<unk>", "<tool>", "def f(x):"]
LLAMA = (llama_2, "LlamaTokenizer")
KINDS = {
    "llama 2": (*LLAMA, "llama", {"legacy": False, "add_bos_token": True}),
    "vocab and merges": (vocab_and_merges, "GPT2Tokenizer", None, {}),
    "legacy": (*LLAMA, "llama", {"legacy": True}),
    "no prefix space": (*LLAMA, None, {"add_prefix_space": False}),
    "eos and no bos": (*LLAMA, None, {"add_bos_token": False, "add_eos_token": True}),
    "split special tokens": (*LLAMA, None, {"split_special_tokens": True}),
    "fast in the name": (llama_2, "LlamaTokenizerFast", None, {}),
    "mistral": (*LLAMA, "mistral", {}),
    "class overruled by the model": (*LLAMA, "phi3", {}),
    "unknown model": (*LLAMA, "unheard_of", {}),
    "unknown class": (llama_2, "UnheardOfTokenizer", None, {}),
    "code llama": (llama_2, "CodeLlamaTokenizer", "llama", {}),
    "gemma": (llama_2, "GemmaTokenizer", "gemma", {}),
    "generic": (llama_2, "PreTrainedTokenizerFast", "llama", {"add_eos_token": True}),
    "class chosen by the model": (byte_level, None, "qwen2", {}),
    "gpt-2 with a prefix space": (byte_level, "GPT2Tokenizer", "gpt2", {"add_prefix_space": True}),
    "gpt-neox": (byte_level, "GPTNeoXTokenizer", "gpt_neox", {}),
    "sentencepiece": (sentencepiece_only, "LlamaTokenizer", "llama", {"add_bos_token": True}),
}
QUICK = ("llama 2", "vocab and merges")


def write(folder, kind):
    *arguments, options = KINDS[kind]
    return write_tokenizer(folder, *arguments, **options)


def load(folder):
    return load_tokenizer(folder, trust_remote_code=False)


def texts():
    rng = random.Random(0)
    short = ["".join(rng.choices(PIECES, k=rng.randrange(9))) for _ in range(300)]
    long = " " + "".join(rng.choices(PIECES, k=15_000))  # long texts take another path
    return [" The", "<s> a", *short, long, long + "<FILL_ME>a"]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.full) for kind in KINDS]
)
def test_ids_are_those_of_auto_tokenizer(tmp_path, kind):
    ours, auto = load(write(tmp_path, kind)), AutoTokenizer.from_pretrained(tmp_path)
    assert type(ours.pretrained) is type(auto)
    for text in texts():
        for special in (False, True):
            wanted = auto.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == wanted, text[:80]


def test_llama_2_adds_no_second_leading_space_and_decodes_as_auto_tokenizer(tmp_path):
    ours, auto = load(write(tmp_path, "llama 2")), AutoTokenizer.from_pretrained(tmp_path)
    assert auto.convert_ids_to_tokens(ours.encode(" The", add_special_tokens=False)) == ["▁The"]
    for text in texts()[:100]:
        ids, detokenizer = auto.encode(text), Detokenizer(ours, skip_special_tokens=True)
        assert "".join(map(detokenizer.add, ids)) == auto.decode(ids, skip_special_tokens=True)


@pytest.mark.full
def test_a_byte_level_file_that_names_llamas_class_keeps_its_spaces(tmp_path):
    ours = load(write_tokenizer(tmp_path, byte_level, "LlamaTokenizerFast", "llama"))
    wanted = Backend.from_file(str(tmp_path / "tokenizer.json")).encode("The cat sat").ids
    assert ours.encode("The cat sat", add_special_tokens=False) == wanted


@pytest.mark.full
def test_a_class_that_transformers_corrects_by_the_hub_id(tmp_path):
    folder = tmp_path / "models--allenai--dolma2-tokenizer" / "snapshots" / "0"
    folder.mkdir(parents=True)
    ours = load(write_tokenizer(folder, byte_level, "GPT2Tokenizer"))
    assert type(ours.pretrained).__name__ == "TokenizersBackend"


@pytest.mark.full
def test_a_config_that_transformers_rejects_still_chooses_the_class(tmp_path):
    edit_json(write(tmp_path, "class chosen by the model") / "config.json", hidden_size="wide")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert type(load(tmp_path).pretrained).__name__ == "Qwen2Tokenizer"


@pytest.mark.full
def test_files_that_the_class_does_not_read_are_refused(tmp_path):
    (write(tmp_path, "llama 2") / "tokenizer.json").rename(tmp_path / "vocab.other")
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        load(tmp_path)


def test_the_choice_is_cached_until_a_file_changes(tmp_path, monkeypatch):
    def ask(question):
        raise tokenizer_class.TokenizerClassError("asked again")

    first = load(write(tmp_path, "llama 2"))
    monkeypatch.setattr(tokenizer_class, "_ask", ask)
    assert type(load(tmp_path).pretrained) is type(first.pretrained)
    edit_json(tmp_path / "config.json", model_type="gemma3")
    with pytest.raises(ModelError, match="asked again"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["llama 2", pytest.param("sentencepiece", marks=pytest.mark.full)])
def test_loading_imports_no_torch(tmp_path, kind):
    script = (
        "import pathlib, sys; from llmkit.frontend.tokenization.tokenizer import load_tokenizer; "
        "tokenizer = load_tokenizer(pathlib.Path(sys.argv[1]), trust_remote_code=False); "
        "tokenizer.encode('a' * 50_000, add_special_tokens=True); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, write(tmp_path, kind)]
    assert subprocess.check_output(command, text=True) == "False\n"


def test_a_folder_of_tokenizer_files_serves_a_model_and_a_benchmark(tmp_path, tiny_model):
    write(tmp_path, "no prefix space")
    assert not (tmp_path / "config.json").exists()
    wanted = AutoTokenizer.from_pretrained(tmp_path).encode(" The cat")
    options = {"kv_cache_memory_bytes": "16M", "spare_workers": False}
    with LLM(tiny_model, tokenizer=str(tmp_path), **options) as llm:
        [output] = llm.generate(" The cat", SamplingParams(max_tokens=2), use_tqdm=False)
    assert list(output.prompt_token_ids) == wanted
    found = find_tokenizer(TargetConfig(tokenizer=str(tmp_path)), "alias", pytest.fail)
    assert found.encode(" The cat", add_special_tokens=True) == wanted


def test_a_tokenizer_path_that_is_no_folder_is_refused(tmp_path, tiny_model):
    file = shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    for path, cause in ((file, "is a file"), (tmp_path / "absent", "There is no folder")):
        with pytest.raises(ModelError, match=cause):
            LLM(tiny_model, tokenizer=str(path))

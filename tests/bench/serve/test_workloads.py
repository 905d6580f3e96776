import itertools
import json
import math
from collections import Counter

import pytest

from llmkit.bench.options.workload import WorkloadConfig
from llmkit.bench.workloads.base import WorkloadContext
from llmkit.bench.workloads.files import samples_folder
from llmkit.bench.workloads.registry import open_workload
from llmkit.bench.workloads.words import COMMON_WORDS, WordList, words_of
from llmkit.errors import ConfigError
from llmkit.frontend.tokenization.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model, trust_remote_code=False)


def items(count=8, seed="1", tokenizer=None, warnings=None, **options):
    config, warn = WorkloadConfig(**options), ([] if warnings is None else warnings).append
    context = WorkloadContext(
        seed=seed,
        count=count,
        tokenizer=tokenizer,
        words=lambda: words_of(tokenizer) if tokenizer else WordList(COMMON_WORDS),
        is_chat=False,
        fresh=config.fresh_prompts,
        warn=warn,
    )
    return list(itertools.islice(open_workload(config, warn).items(context), count))


def turns(*args, **options):
    return [item.turns[0] for item in items(*args, **options)]


def saved(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("path", sorted(samples_folder().glob("*.[jc]s*")), ids=lambda p: p.name)
def test_each_sample_works_by_name_and_a_seed_fixes_its_prompts(path):
    kind = {"editing": "custom"}.get(path.stem, path.stem)
    first, same, other = (items(seed=s, dataset_name=kind, dataset_path=path.stem) for s in "112")
    assert len(first) == 8
    assert first == same
    assert not {(i.system, i.turns[0].text) for i in first} & {
        (i.system, i.turns[0].text) for i in other
    }


def assert_exact(tokenizer):
    found = turns(200, tokenizer=tokenizer, input_len=20, random_range_ratio=0.1, output_len=10)
    lengths = [len(tokenizer.encode(turn.text, add_special_tokens=True)) for turn in found]
    assert lengths == [turn.input_len for turn in found]
    assert set(lengths) == {18, 19, 20, 21, 22}
    assert {turn.output_len for turn in found} == {9, 10, 11}


def test_random_prompts_have_exact_lengths(tokenizer):
    assert_exact(tokenizer)


@pytest.mark.full
def test_random_prompts_have_exact_lengths_in_a_real_vocabulary(real_model):
    from llmkit.bench.options.serve import TargetConfig
    from llmkit.bench.serve.tokenizer import find_tokenizer

    tokenizer = find_tokenizer(TargetConfig(), real_model, pytest.fail)
    assert_exact(tokenizer)
    text = " ".join(COMMON_WORDS)
    assert len(tokenizer.encode(text, add_special_tokens=False)) == len(COMMON_WORDS)


def test_prefixes_are_shared_as_asked():
    found = [turn.text.split() for turn in turns(input_len=5, random_prefix_len=9)]
    assert {(tuple(words[:9]), len(words)) for words in found} == {(tuple(found[0][:9]), 14)}
    found = turns(12, dataset_name="prefix_repetition", prefix_repetition_num_prefixes=3)
    assert {turn.input_len for turn in found} == {512}
    assert list(Counter(tuple(turn.text.split()[:256]) for turn in found).values()) == [4, 4, 4]


def test_equal_hash_ids_give_equal_blocks_and_a_row_without_any_gets_a_prompt(tmp_path):
    rows = [
        {"timestamp": 5000, "input_length": 1100, "output_length": 3, "hash_ids": [7, 8, 9]},
        {"timestamp": 5250, "input_length": 600, "output_length": 4, "hash_ids": [7.0, 1]},
        {"timestamp": 6000, "input_length": 30, "output_length": 5},
    ]
    found = items(dataset_name="mooncake", dataset_path=saved(tmp_path, rows))
    prompts = [item.turns[0].text.split() for item in found]
    assert [item.at for item in found] == [0, 0.25, 1]
    assert list(map(len, prompts)) == [1100, 600, 30]
    assert prompts[0][:512] == prompts[1][:512]
    assert prompts[0][512:516] != prompts[1][512:516]


def trace(folder, block_size, count=math.ceil):
    lengths = (block_size // 2, 3 * block_size, 7 * block_size + 5)
    rows = [
        {"timestamp": 0, "input_length": n, "output_length": 1}
        | {"hash_ids": list(range(count(n / block_size)))}
        for n in lengths
    ]
    return saved(folder, rows)


@pytest.mark.parametrize("count", [math.ceil, math.floor])
@pytest.mark.parametrize(
    ("kind", "size"),
    [("mooncake", 16), ("mooncake", 256), ("mooncake", 1024), ("timed_trace", 512)],
)
def test_a_trace_of_another_block_size_is_refused_by_that_size(tmp_path, kind, size, count):
    options, warnings = {"dataset_name": kind, "dataset_path": trace(tmp_path, size, count)}, []
    with pytest.raises(ConfigError, match=rf"line [12]: .*--timed-trace-chunk-hash-size {size}\."):
        items(**options)
    _, second, third = turns(timed_trace_chunk_hash_size=size, warnings=warnings, **options)
    assert (second.text.split(), warnings) == (third.text.split()[: 3 * size], [])


def test_a_block_size_that_fits_only_by_chance_is_not_suggested(tmp_path):
    sizes = [(6755, 14), (512, 2)]  # 483 fits both
    rows = [{"input_length": length, "hash_ids": [*range(ids)]} for length, ids in sizes]
    path = saved(tmp_path, [row | {"timestamp": 0, "output_length": 1} for row in rows])
    with pytest.raises(ConfigError, match="No one block size fits every row"):
        items(dataset_name="mooncake", dataset_path=path)


def test_a_stated_block_size_is_used_with_a_warning_if_it_does_not_fit(tmp_path):
    options, warnings = {"dataset_name": "mooncake", "dataset_path": trace(tmp_path, 16)}, []
    assert len(items(timed_trace_chunk_hash_size=64, warnings=warnings, **options)) == 3
    assert "fits a block size of 16" in warnings[0]


def test_hash_ids_that_cover_only_a_prefix_get_a_warning(tmp_path):
    row = {"timestamp": 0, "output_length": 1, "hash_ids": [1, 2]}
    path, warnings = saved(tmp_path, [row | {"input_length": n} for n in (40, 900)]), []
    assert len(items(dataset_name="timed_trace", dataset_path=path, warnings=warnings)) == 2
    assert "line 2: the count of hash ids (2) does not fit 900 input tokens" in warnings[0]


def test_an_unknown_role_gets_a_warning(tmp_path):
    chat = [{"role": "User", "content": "a"}, {"role": "customer", "content": "b"}]
    path, warnings = saved(tmp_path, [{"messages": chat}] * 2), []
    items(dataset_name="multi_turn", dataset_path=path, output_len=1, warnings=warnings)
    assert warnings == [f'{path}, line 1: the role "customer" is taken for the assistant.']


def test_burstgpt_keeps_the_gpt_4_rows_that_got_an_answer(tmp_path):
    path = tmp_path / "burst.csv"
    header = "Timestamp,Session ID,Model,Request tokens,Response tokens"
    path.write_text(f"{header}\n5,a,GPT-4,10,3\n6,b,ChatGPT,9,9\n7,c,GPT-4,8,0\n9,d,GPT-4,7,2\n")
    options = {"dataset_name": "burstgpt", "dataset_path": str(path)}
    assert {(turn.output_len, turn.input_len) for turn in turns(**options)} == {(3, 10), (2, 7)}
    assert [item.at for item in items(self_timed=True, **options)] == [0, 4]


def test_sharegpt_keeps_what_vllm_keeps(tmp_path, tokenizer):
    def chat(*lengths):
        return {"conversations": [{"value": " e" * length} for length in lengths]}

    rows = [chat(4, 4), chat(3, 9), chat(9, 3), chat(1025, 9), chat(1024, 1025), chat(9), chat()]
    options = {"dataset_name": "sharegpt", "tokenizer": tokenizer, "fresh_prompts": False}
    found = turns(dataset_path=saved(tmp_path, rows), oversample=False, **options)
    assert [(turn.text, turn.output_len) for turn in found] == [(" e" * 4, 4)]
    with pytest.raises(ConfigError, match="no conversation has a prompt of 4 to 1024 tokens"):
        turns(dataset_path=saved(tmp_path, rows[1:]), **options)


def test_custom_prompts_get_the_template_their_lengths_and_a_new_tag_each_pass(tmp_path, tokenizer):
    path = saved(tmp_path, [{"prompt": "Hi", "output_tokens": 7}])
    options, warnings = {"dataset_name": "custom", "dataset_path": path}, []
    [turn] = turns(1, tokenizer=tokenizer, fresh_prompts=False, custom_output_len=-1, **options)
    assert turn.text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert turn.output_len == 7
    first, second = turns(2, skip_chat_template=True, input_len=5, warnings=warnings, **options)
    assert (first.text[-4:], first.output_len) == ("] Hi", 256)
    assert first.text != second.text
    assert "no use for --input-len" in warnings[0]
    assert "only with --custom-output-len -1" in warnings[1]


@pytest.mark.parametrize(
    ("kind", "rows", "expected_error"),
    [
        ("custom", [], "it holds no prompts"),
        ("sharegpt", [{"prompt": "a"}], "line 1: expected a list of messages"),
        ("multi_turn", [{"messages": [{"role": "user"}]}], "message 1 has neither"),
        ("timed_trace", [{"input_length": 1, "output_length": 1}], "'timestamp' is missing"),
        ("mooncake", [{"timestamp": 0, "input_length": -1}], "'input_length' must be a whole"),
        ("burstgpt", [{"Model": "ChatGPT"}], "no GPT-4 row"),
    ],
)
def test_a_file_of_the_wrong_shape_is_refused(tmp_path, kind, rows, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        items(dataset_name=kind, dataset_path=saved(tmp_path, rows))

"""Images through `LLM`, `AsyncLLM` and `llmkit run`."""

import asyncio
import json
import subprocess

import pytest
from PIL import Image, ImageDraw

from llmkit import LLM, AsyncLLM, RequestError, SamplingParams
from llmkit.checkpoint.download import fetch_model
from llmkit.config.engine import ModelConfig
from tests.support.pictures import SMOLVLM, noise, square, user, with_image_tokens
from tests.support.servers import LLMKIT

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SMALL = {"max_model_len": 512, "num_gpu_blocks_override": 128, "spare_workers": False}


def full(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


@pytest.mark.parametrize("name", ["qwen3_5", *full("idefics3", "gemma3", "gemma4")])
def test_chat_and_generate_agree(vision_model, tmp_path, name):
    folder, images = (
        with_image_tokens(vision_model(name), tmp_path, name),
        [noise(50, 30), square(9)],
    )
    with LLM(folder, **SMALL) as llm:
        [chat] = llm.chat([user("a", images[0], "b", images[1])], GREEDY, use_tqdm=False)
        media = {"multi_modal_data": {"image": images}}
        prompts = [{"prompt": chat.prompt}, {"prompt_token_ids": chat.prompt_token_ids}]
        *same, _ = llm.generate([*(each | media for each in prompts), "text"], GREEDY)
        assert [each.outputs[0].token_ids for each in same] == [chat.outputs[0].token_ids] * 2
        with pytest.raises(RequestError, match="no video"):
            llm.generate({"prompt": "a", "multi_modal_data": {"video": []}})
        with pytest.raises(RequestError, match=r"index 1 .* cannot set 'image_std'"):
            llm.generate(["text", prompts[0] | media], mm_processor_kwargs={"image_std": 1})


@pytest.mark.full
def test_streams_files_and_the_command_line_agree(vision_model, tmp_path):
    folder = with_image_tokens(vision_model("idefics3"), tmp_path / "model", "idefics3")
    (image := noise(50, 30)).save(tmp_path / "a.png")
    prompt = "<|im_start|>user\n<image>What?<|im_end|>\n<|im_start|>assistant\n"

    async def stream():
        async with AsyncLLM(folder, **SMALL) as llm:
            given = {"prompt": prompt, "multi_modal_data": {"image": image}}
            params = SamplingParams(temperature=0, max_tokens=8)
            return [each async for each in llm.generate(given, params, "a")][-1].outputs[0].text

    def run(*flags):
        command = [*LLMKIT, "run", folder, "--temperature", "0", "--max-tokens", "8", *flags]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout

    expected = asyncio.run(stream())
    assert run("--image", "a.png", "-p", "What?").decode() == expected + "\n"
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": [user(image, "What?")]}))
    run("-i", "in.jsonl", "-o", "out.jsonl")
    assert expected in json.loads((tmp_path / "out.jsonl").read_text()).values()


def drawing(size, shape, colour):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)((40, 40, size[0] - 40, size[1] - 40), fill=colour)
    return image


@pytest.mark.full
def test_smolvlm_gives_the_greedy_tokens_of_transformers():
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    folder = fetch_model(ModelConfig(model=SMOLVLM), weights=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    circle, box = drawing((300, 300), "ellipse", "red"), drawing((500, 200), "rectangle", "blue")
    cases = [
        ([circle], {"size": {"longest_edge": 512}}),
        ([box, circle], {"do_image_splitting": False}),
        ([box], {"size": {"longest_edge": 1024}}),
    ]
    with LLM(SMOLVLM, dtype="float32", **SMALL) as llm:
        for images, options in cases:
            params = SamplingParams(temperature=0, max_tokens=12)
            [ours] = llm.chat([user(*images, "What is it?")], params, mm_processor_kwargs=options)
            parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": "What is it?"}]
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
            )
            inputs = processor(images=[images], text=text, return_tensors="pt", **options)
            assert ours.prompt_token_ids == inputs["input_ids"][0].tolist()
            tokens = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0].tolist()
            assert [*ours.prompt_token_ids, *ours.outputs[0].token_ids] == tokens

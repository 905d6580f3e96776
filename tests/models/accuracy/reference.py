"""Gets prompt logprobs and greedy tokens from both transformers and llmkit, for comparison."""

import numpy as np

from llmkit import SamplingParams


def load_transformers(model, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()


def transformers_logprobs(model, prompts):
    """The log probability of each token but the first, prompt after prompt."""
    import torch

    parts = []
    for prompt in prompts:
        tokens = torch.tensor(prompt)
        with torch.inference_mode():
            logprobs = model(tokens[None]).logits[0, :-1].float().log_softmax(-1)
        parts.append(logprobs.gather(1, tokens[1:, None])[:, 0].numpy())
    return np.concatenate(parts)


def transformers_greedy(model, prompts, length):
    """A plain loop, because `generate` would apply the model's own sampling defaults."""
    import torch

    answers = []
    for prompt in prompts:
        answer, unread, cache = [], prompt, None
        while len(answer) < length:
            with torch.inference_mode():
                output = model(torch.tensor([unread]), cache=cache, logits_to_keep=1)
            unread, cache = [int(output.logits[0, -1].argmax())], output.cache
            answer += unread
        answers.append(answer)
    return answers


def llmkit_logprobs(llm, prompts):
    results = _generate(llm, prompts, max_tokens=1, prompt_logprobs=0)
    return np.array(
        [
            entry[token].logprob
            for prompt, result in zip(prompts, results, strict=True)
            for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        ]
    )


def llmkit_greedy(llm, prompts, length):
    results = _generate(llm, prompts, max_tokens=length, ignore_eos=True)
    return [list(result.outputs[0].token_ids) for result in results]


def _generate(llm, prompts, **params):
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, SamplingParams(temperature=0, **params), use_tqdm=False)

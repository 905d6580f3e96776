import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import ints, sample, sampling_settings, score


@given(sampling_settings)
def test_both_back_ends_draw_the_same_tokens(cpu, reference, chosen):
    torch.manual_seed(0)
    logits = torch.randn(8, 101) * 2
    before = logits.clone()
    assert sample(cpu, logits, **chosen) == sample(reference, logits, **chosen)
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    ("chosen", "weights"),
    [
        ({}, [8, 6, 3, 2, 1]),
        ({"temperature": 0.5}, [64, 36, 9, 4, 1]),
        ({"top_k": 3}, [8, 6, 3, 0, 0]),
        ({"top_p": 0.69}, [8, 6, 0, 0, 0]),
        ({"top_p": 0.71}, [8, 6, 3, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [8, 6, 0, 0, 0]),  # of what top-k left
        ({"min_p": 0.2}, [8, 6, 3, 2, 0]),
        ({"bias": {0: -torch.inf}}, [0, 6, 3, 2, 1]),
    ],
)
def test_draws_follow_the_filtered_distribution(cpu, chosen, weights):
    draws = 20_000
    logits = torch.tensor([8.0, 6, 3, 2, 1]).log().expand(draws, 5)
    shares = torch.tensor(sample(cpu, logits, **chosen)).bincount(minlength=5) / draws
    wanted = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, wanted, atol=0.012, rtol=0)
    assert torch.equal(shares == 0, wanted == 0)


@pytest.mark.parametrize(
    ("chosen", "winner"),
    [
        ({}, 1),  # the lowest of a tie
        ({"prompt": [1], "repetition": 1.1}, 2),
        ({"prompt": [1], "presence": 2, "frequency": 2}, 1),  # these two ignore the prompt
        ({"output": [1, 1, 2, 2], "presence": 0.6}, 1),
        ({"output": [1, 1, 2, 2], "frequency": 0.6}, 3),
        ({"bias": {0: 4.5}}, 0),
        ({"bias": {1: 9.0}, "allowed": [0, 3]}, 3),
    ],
)
def test_greedy_choice_under_penalties(kernels, chosen, winner):
    assert sample(kernels, torch.tensor([[0.0, 4, 4, 3]]), temperature=0, **chosen) == [winner]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_non_finite_logits_still_give_a_valid_token(kernels, bad, temperature):
    logits = torch.full((2, 11), bad)
    logits[1, 3:] = 0
    tokens = sample(kernels, logits, temperature=temperature, top_k=3, top_p=0.5)
    assert all(0 <= token < 11 for token in tokens)


@given(st.integers(1, 90), st.data())
def test_scores_match_the_reference_with_ties(cpu, reference, vocab, data):
    torch.manual_seed(vocab)
    width = data.draw(st.integers(0, vocab))
    logits, tokens = (torch.randn(3, vocab) * 5).round() + 0.0, torch.randint(vocab, (3,)).int()
    torch.testing.assert_close(*(score(k, logits, tokens, width) for k in (cpu, reference)))


def test_a_checksum_changes_with_any_bit(cpu, reference):
    torch.manual_seed(0)
    logits = torch.randn(50_001).repeat(33, 1)
    for bit in range(32):
        logits.view(torch.int32)[bit, bit * 1500] ^= ints(1) << bit
    ours, theirs = torch.empty(33, dtype=torch.int64), torch.empty(33, dtype=torch.int64)
    cpu.checksum(logits, ours)
    reference.checksum(logits, theirs)
    assert torch.equal(ours, theirs)
    assert len(ours.unique()) == 33

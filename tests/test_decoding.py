import pytest
import torch

from helpers import settings_of
from hrope.model.capture import NextToken
from hrope.model.transformer import Transformer

CACHED = ["hierarchical", "nope", "alibi", "learned", "sinusoidal", "t5", "fire", "p_rope", "bipe", "rope_2d"]


def feed(model, tokens, coords):
    """The logits after each token from the tenth on, and how many tokens were embedded for each."""
    decoder, lengths = NextToken(model), []
    hook = model.embedding.register_forward_hook(lambda _, given, __: lengths.append(given[0].shape[1]))
    logits = [decoder.logits(tokens[:stop], coords[:stop]) for stop in range(10, len(tokens) + 1)]
    hook.remove()
    return decoder, torch.stack(logits), lengths


@pytest.mark.parametrize("name", [*CACHED, "fox", "pope"])
def test_the_kv_cache_gives_the_logits_of_a_whole_pass_and_runs_each_token_once(name):
    torch.manual_seed(0)
    model = Transformer(settings_of("scale=tiny", f"model={name}").model, 50).eval()
    for weight in model.parameters():
        weight.data *= 8 if weight.ndim == 2 else 1
    tokens, coords = torch.randint(50, (24,)), torch.arange(24)[:, None] // torch.tensor([7, 3, 1])
    decoder, logits, lengths = feed(model, tokens, coords)
    torch.testing.assert_close(logits, model(tokens[None], coords[None])[0, 9:], atol=1e-4, rtol=0)
    assert lengths == ([10] + [1] * 14 if name in CACHED else list(range(10, 25)))

    # A change of an earlier coordinate or token ends the part of the cache that holds.
    moved = coords + torch.tensor([1, 1, 0]) * (torch.arange(24) >= 12)[:, None]
    for other in (tokens, tokens.index_fill(0, torch.tensor(5), (tokens[5] + 1) % 50)):
        torch.testing.assert_close(
            decoder.logits(other, moved), model(other[None], moved[None])[0, -1], atol=1e-4, rtol=0
        )

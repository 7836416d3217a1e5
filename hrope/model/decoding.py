"""The logits of the next token for a text that grows, with a KV cache where the encoding allows one."""

import torch
from torch import Tensor

from hrope.model.attention import Logits, mask_later_keys
from hrope.model.capture import KVCache
from hrope.model.decoder import Decoder, prepend_start


class NextToken:
    """Each call runs only the tokens after those that it shares, with their coordinates, with the call before."""

    def __init__(self, model: Decoder) -> None:
        self.model, self._cache = model, KVCache()
        self._fed: Tensor | None = None  # [time, 1 + axes]: the tokens and coordinates that the cache holds

    @torch.no_grad()
    def logits(self, tokens: Tensor, coords: Tensor, use_cache: bool = True) -> Tensor:
        """Return [vocab] for tokens [time] and their coords [time, axes]."""
        model = self.model
        hidden = self._cached_hidden if use_cache and model.allows_cache else model.hidden
        return model.head[: model.vocab_size] @ hidden(tokens[None], coords[None])[0, -1]

    def _cached_hidden(self, tokens: Tensor, coords: Tensor) -> Tensor:
        tokens, coords = prepend_start(self.model.start_token, tokens, coords)
        fed, kept, cache = torch.cat((tokens[0, :, None], coords[0]), dim=1), 0, KVCache()
        if self._fed is not None:
            length = min(len(self._fed), len(fed) - 1)
            kept = int((self._fed[:length] == fed[:length]).all(dim=1).cumprod(0).sum())

        def attend(logits: Logits, values: Tensor) -> Tensor:
            keys = logits.keys
            if kept:
                keys, values = self._cache.before(len(cache.keys), kept, keys, values)
            cache.keys.append(keys)
            cache.values.append(values)
            return mask_later_keys(logits._replace(keys=keys).block()).softmax(dim=-1) @ values

        *_, last = self.model.residual_stream(tokens[:, kept:], coords, attend)
        self._cache, self._fed = cache, fed
        return self.model.final_norm(last)

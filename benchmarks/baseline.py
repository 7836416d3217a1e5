"""transformers' GPT-NeoX in the shape of one of our models."""

from typing import Any

from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from hrope.config import ModelSettings

GPT2_VOCAB = 50_257


def neox(shape: ModelSettings, vocab_size: int, attention: str) -> Any:
    config = GPTNeoXConfig(
        vocab_size=vocab_size,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        intermediate_size=4 * shape.width,
        max_position_embeddings=shape.context,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 1.0},
        hidden_dropout=shape.dropout,
        use_parallel_residual=False,
        tie_word_embeddings=True,
        use_cache=False,
        attn_implementation=attention,
    )
    return GPTNeoXForCausalLM(config)

"""transformers' GPT-NeoX and Llama in the shape of one of our models."""

from typing import Any

from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, LlamaConfig, LlamaForCausalLM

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


def llama(shape: ModelSettings, vocab_size: int, attention: str) -> Any:
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        intermediate_size=shape.mlp_width,
        max_position_embeddings=shape.context,
        tie_word_embeddings=True,
        use_cache=False,
        attn_implementation=attention,
    )
    return LlamaForCausalLM(config)

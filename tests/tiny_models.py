"""Small transformers models with random weights, and a tokenizer in the style of Llama 2's."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

ROPE = {"rope_type": "default", "rope_theta": 1e4}
SHAPE = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
START = 1  # the id of <s> in `llama2_tokenizer`


def llama2_tokenizer(special=("<unk>", "<s>", "</s>"), plain=(), template="<s> $A"):
    """It adds a space before a text, and spells what is no lower-case letter in bytes. Ids begin with `special`."""
    pieces = [*special, *plain, "▁", *string.ascii_lowercase, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(list(special))
    if template:
        tokens = [(token, index) for index, token in enumerate(special)]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=tokens)
    return tokenizer


def save_tokenizer(folder, tokenizer, **configs):
    """Each of `configs`, such as tokenizer_config, becomes a JSON file beside the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def save_model(folder, family, tokenizer, shard_size="1GB", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder, tokenizer)


def plain_model(location, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32, **options).eval()

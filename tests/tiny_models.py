"""A pretrained model's folder, small enough for any test."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def save_tiny_llama(folder):
    """With a byte-level tokenizer and a chat template."""
    symbols = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(symbols), **sizes, pad_token_id=0, eos_token_id=1, bos_token_id=None
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder

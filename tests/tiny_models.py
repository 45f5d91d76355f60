"""Tiny configurations of real model families, with dropout off."""

import importlib

import torch
from torch import nn

VOCAB = 23
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class _Transformers:
    """Imported on first use, so that a plugin's suite also runs where only its own dependencies are installed."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return getattr(importlib.import_module("transformers"), name)
        except ModuleNotFoundError:  # `make gpu-check` uses these models too, and needs no pytest.
            return getattr(importlib.import_module("pytest").importorskip("transformers"), name)


hf = _Transformers()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        layer = nn.TransformerEncoderLayer(16, 4, 24, dropout=0.0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, VOCAB)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.layers(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)
        return nn.functional.cross_entropy(self.head(hidden).mT, labels)


def gpt2():
    config = hf.GPT2Config(
        vocab_size=VOCAB, n_embd=16, n_layer=2, n_head=4, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return hf.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=VOCAB, decoder_start_token_id=0, dropout_rate=0.0, **sizes)
    )


MODELS = {
    "gpt2": gpt2,
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCAB, num_key_value_heads=2, **SIZES)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCAB, **SIZES, **NO_DROPOUT)),
    "t5": t5,
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(image_size=16, patch_size=8, num_labels=3, **SIZES, **NO_DROPOUT)
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    ),
    "encoder": Encoder,
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(vocab_size=VOCAB, num_key_value_heads=2, num_local_experts=4, **SIZES)
    ),
}

# These cast to float32 themselves, in their norms or their loss.
TOLERANCE = dict.fromkeys(MODELS, 1e-9) | dict.fromkeys(("gpt2", "llama", "t5", "mixtral"), 1e-5)


def job(name):
    """A function that makes the model, no loss, and SGD."""

    def make():
        # torch's grouped matmul has no float64 kernel.
        model = MODELS[name]().to(torch.float32 if name == "mixtral" else torch.float64).train()
        return model, None, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    return make


def batches(name, size=5, count=3):
    """Padded rows with ignored labels for the text models, and images for the others."""
    generator, made = torch.Generator().manual_seed(1), []
    for _ in range(count):
        if name in ("vit", "resnet"):
            pixels = torch.randn(size, 3, 16, 16, dtype=torch.float64, generator=generator)
            made.append({"pixel_values": pixels, "labels": torch.randint(3, (size,), generator=generator)})
        else:
            ids = torch.randint(1, VOCAB, (size, 8), generator=generator)
            mask = torch.arange(8) < torch.randint(3, 9, (size, 1), generator=generator)
            made.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return made


def save_tiny_llama(folder):
    """A pretrained model's folder, with a byte-level tokenizer and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    symbols = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(symbols), **sizes, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    return folder

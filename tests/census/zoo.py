"""One model of each kind whose batches or Python are irregular."""

import copy
import warnings

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from census.architectures import STRATEGIES
from census.judge import Verdict, first_line, judge, train_plainly

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE, START, END = 30, 31, 29


def tokens(rows, length):
    return torch.randint(3, 28, (rows, length))


def with_images(counts, each):
    """Rows that start with a place for each of their images, and are padded."""
    rows = [
        [token for _ in range(n) for token in (START, *[IMAGE] * each, END)] + tokens(1, 4)[0].tolist() for n in counts
    ]
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill((ids == 0) | (ids > 28), -100),
    }


def llava():
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **SMALL)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(vocab_size=32, **SMALL), image_token_index=IMAGE
    )
    batches = [
        {**with_images(n, 4), "pixel_values": torch.randn(sum(n), 3, 8, 8)}
        for n in ([2, 1, 0, 2], [1, 0, 1, 1], [3, 1, 1, 2])
    ]
    return hf.LlavaForConditionalGeneration(config), batches


def qwen2_vl():
    text = {
        "vocab_size": 32,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]},
        **SMALL,
    }
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    ids = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": 2}
    batches = []
    for counts in ([2, 1, 0, 2], [1, 0, 1, 1]):
        batch = with_images(counts, 2)
        images = {
            "pixel_values": torch.randn(8 * sum(counts), 24),
            "image_grid_thw": torch.tensor([[1, 2, 4]] * sum(counts)),
        }
        batches.append({**batch, **images, "mm_token_type_ids": (batch["input_ids"] == IMAGE).int()})
    return hf.Qwen2VLForConditionalGeneration(hf.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)), batches


def text_batches():
    return [{"input_ids": (ids := tokens(4, length)), "labels": ids} for length in (6, 9, 7)]


def opt_with_layer_drop():
    sizes = {**SMALL, "num_hidden_layers": 4, "ffn_dim": 24, "word_embed_proj_dim": 16}
    return hf.OPTForCausalLM(hf.OPTConfig(vocab_size=32, layerdrop=0.4, dropout=0.0, **sizes)), text_batches()


def whisper():
    halves = {
        f"{half}_{key}": n
        for half in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    }
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = hf.WhisperConfig(vocab_size=32, d_model=16, num_mel_bins=4, max_source_positions=6, **halves, **ids)
    batches = [{"input_features": torch.randn(4, 4, 12), "labels": tokens(4, length)} for length in (5, 7, 4)]
    return hf.WhisperForConditionalGeneration(config), batches


def wav2vec2():
    front = {
        "conv_dim": (8, 8),
        "conv_kernel": (4, 3),
        "conv_stride": (3, 2),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    }
    calm = dict.fromkeys(
        ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop", "mask_time_prob"),
        0.0,
    )
    batches = []
    for length in (90, 120):
        mask = torch.arange(length) < torch.tensor([[length], [70], [80], [60]])
        labels = tokens(4, 4).masked_fill(torch.arange(4) >= torch.tensor([[4], [2], [3], [1]]), -100)
        batches.append({"input_values": torch.randn(4, length), "attention_mask": mask.long(), "labels": labels})
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=32, **SMALL, **front, **calm)), batches


def detr():
    backbone = hf.ResNetConfig(depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8, out_features=["stage2"])
    halves = {
        f"{half}_{key}": n
        for half in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    }
    config = hf.DetrConfig(backbone_config=backbone, d_model=16, num_queries=5, num_labels=3, dropout=0.0, **halves)

    def batch(counts):
        labels = [{"class_labels": torch.randint(3, (n,)), "boxes": torch.rand(n, 4) * 0.4 + 0.2} for n in counts]
        return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": labels}

    return hf.DetrForObjectDetection(config), [batch([2, 1, 3, 1]), batch([1, 2, 2, 3])]


def mamba():
    return hf.MambaForCausalLM(
        hf.MambaConfig(vocab_size=32, hidden_size=16, state_size=4, num_hidden_layers=2)
    ), text_batches()[:2]


class Denoiser(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, noisy, steps, noise, **conditions):
        return F.mse_loss(self.network(noisy, steps, **conditions).sample, noise)


def noised(size):
    return {
        "noisy": torch.randn(4, 2, size, size),
        "steps": torch.randint(1000, (4,)),
        "noise": torch.randn(4, 2, size, size),
    }


def unet():
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    network = diffusers.UNet2DModel(8, 2, 2, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    return Denoiser(network), [noised(8), noised(12), noised(16)]


def dit():
    import diffusers

    network = diffusers.DiTTransformer2DModel(
        2, 8, 2, num_layers=2, sample_size=8, num_embeds_ada_norm=4, norm_num_groups=2
    )
    return Denoiser(network.eval()), [{**noised(8), "class_labels": torch.randint(4, (4,))} for _ in range(2)]


class PackedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(32, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, ids, lengths, labels):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(ids), lengths, batch_first=True, enforce_sorted=False)
        return F.cross_entropy(self.head(self.lstm(packed)[1][0][-1]), labels)


def packed_lstm():
    return PackedLstm(), [
        (tokens(4, max(n)), torch.tensor(n), torch.randint(3, (4,))) for n in ([5, 2, 4, 3], [3, 7, 1, 6])
    ]


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(8, 4), nn.Linear(4, 3)

    def forward(self, nodes, edges, graph_of_node, labels):
        messages = self.message(torch.cat([nodes[edges[0]], nodes[edges[1]]], 1)).relu()
        nodes = nodes.index_add(0, edges[1], messages)
        pooled = nodes.new_zeros(int(graph_of_node.max()) + 1, 4).index_add(0, graph_of_node, nodes)
        return F.cross_entropy(self.head(pooled), labels)


def graph_network():
    def batch(nodes):
        return (
            torch.randn(nodes, 4),
            torch.randint(nodes, (2, 2 * nodes + 1)),
            torch.arange(nodes) % 3,
            torch.randint(3, (3,)),
        )

    return GraphNetwork(), [batch(9), batch(14), batch(11)]


MODELS = [llava, qwen2_vl, opt_with_layer_drop, whisper, wav2vec2, detr, unet, dit, mamba, packed_lstm, graph_network]
NAMES = [make.__name__ for make in MODELS]


def verdicts(name, strategies=("data parallel", "stage 3")):
    """For each strategy."""
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model, batches = MODELS[NAMES.index(name)]()
        except ModuleNotFoundError as error:
            return dict.fromkeys(strategies, Verdict("skipped", first_line(error)))

        def make():
            torch.manual_seed(0)  # For layer drop.
            return copy.deepcopy(model)

        expected = train_plainly(make, batches)
        return {title: judge(make, batches, STRATEGIES[title], expected, 1e-3) for title in strategies}

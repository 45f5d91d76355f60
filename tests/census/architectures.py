"""Every architecture that transformers lists for four tasks, shrunk, on padded batches."""

import copy
import inspect
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

from census.judge import Verdict, first_line, judge, train_plainly

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
NAMES = [f"{task}:{name}" for task, mapping in TASKS.items() for name in mapping]
LESS_WORK = {"unpad": {}, "fusion": {}}
STRATEGIES = {
    "data parallel": {},
    "stage 3": {"sharding": {"stage": 3}, **LESS_WORK},
    "tensor parallel": {"mesh": {"mp": 2}, "mpu": {}, **LESS_WORK},
    "pipeline": {"mesh": {"pp": 2}, "pipeline": {}, **LESS_WORK},
}
VOCABULARY, ROWS, LENGTH, PIXELS, MOST_WEIGHTS = 96, 4, 12, 64, 12_000_000
SMALL = {
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim
        attention_hidden_size lru_width d_embed input_embedding_size output_embedding_size true_hidden_size""",
    48: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size d_inner dff
        intermediate_size_mlp dense_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank
        expert_ffn_hidden_size hidden_size_per_layer_input""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers num_experts_per_tok moe_topk moe_k""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim
        linear_num_key_heads linear_num_value_heads
        num_encoder_attention_heads num_decoder_attention_heads""",
    8: """head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim
        state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size kv_channels""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    PIXELS: "image_size",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
DEPTHS = {name for name in SMALL[2].split() if "layer" in name}


def shrunk(config, only_depth):
    """Settings for a small model of the same kind that draws no random numbers."""
    settings, given = {}, vars(config)
    depth = next((given[name] for name in DEPTHS if isinstance(given.get(name), int)), None)
    for name, value in given.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {**shrunk(value, only_depth), "model_type": value.model_type}
        elif type(value) is int and name in SIZES and (not only_depth or name in DEPTHS or SIZES[name] >= PIXELS):
            settings[name] = min(value, SIZES[name])
        elif type(value) is float and any(part in name for part in ("drop", "jitter", "noise")):
            settings[name] = 0.0
        elif type(value) is int and name.endswith(("token_id", "_index")) and value >= VOCABULARY:
            settings[name] = 1 if "pad" in name else VOCABULARY - 1
        elif isinstance(value, list | tuple) and name == "depths":
            settings[name] = [1] * len(value)
        elif isinstance(value, list | tuple) and name in ("hidden_sizes", "embed_dims") and not only_depth:
            settings[name] = [max(size // 8, 8) for size in value]
        elif isinstance(value, list | tuple) and depth and len(value) == depth > 2 and name != "architectures":
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return settings | ({"use_cache": False} if "use_cache" in given else {})


def batches_for(task, model):
    generator, made = torch.Generator().manual_seed(0), []
    for is_left_padded in (False, task == "causal"):
        if task == "image":
            shape = (ROWS, getattr(model.config, "num_channels", 3), PIXELS, PIXELS)
            made.append({"pixel_values": torch.randn(shape, generator=generator), "labels": torch.arange(ROWS) % 2})
            continue
        mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [7], [9], [4]])
        mask = mask.flip(1) if is_left_padded else mask
        tokens = torch.randint(3, VOCABULARY - 1, mask.shape, generator=generator)
        batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
        taken = inspect.signature(model.forward).parameters
        made.append({key: entry for key, entry in batch.items() if key in taken or key == "labels"})
    return made


def class_of(name):
    task, _, kind = name.partition(":")
    listed = TASKS[task][kind]
    return getattr(transformers, listed if isinstance(listed, str) else listed[0])


def build(name, overrides=None):
    """A function that makes the model, its batches and plain PyTorch's result. It `overrides` the settings it has."""
    task, model_class = name.partition(":")[0], class_of(name)
    config_class, failure = model_class.config_class, None
    for only_depth in (False, True):
        try:
            config = config_class(**shrunk(config_class(), only_depth))
            for key, value in {"pad_token_id": 1, "decoder_start_token_id": 2}.items():
                if getattr(config, key, None) is None:
                    setattr(config, key, value)
            for key, value in (overrides or {}).items():
                if hasattr(config, key):
                    setattr(config, key, value)
            with torch.device("meta"):
                if sum(weight.numel() for weight in model_class(config).parameters()) > MOST_WEIGHTS:
                    raise MemoryError("it does not shrink")
            torch.manual_seed(0)
            model = model_class(config).float().train()
            make, batches = (lambda model=model: copy.deepcopy(model)), batches_for(task, model)
            expected, again = (train_plainly(make, batches) for _ in range(2))
            if not (expected[0].isfinite().all() and torch.equal(expected[0], again[0])):
                raise ArithmeticError("its loss is not finite, or is random")
            return make, batches, expected
        except Exception as error:
            failure = failure or error
    raise failure


def verdicts(name, strategies=tuple(STRATEGIES)):
    """For each strategy."""
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            make, batches, expected = build(name)
        except Exception as error:
            return dict.fromkeys(strategies, Verdict("skipped", first_line(error)))
        found, captures = {}, []
        for title in strategies:
            found[title] = judge(make, batches, STRATEGIES[title], expected, 1e-3, captures)
            if found[title].kind == "wrong":
                found[title] = in_float64(make, batches, STRATEGIES[title], found[title])
    return found


def in_float64(make, batches, strategy, verdict):
    """Deep untrained networks blow up float32's rounding. Most models still compute their norms and losses in it."""
    wide = [{key: t.double() if t.is_floating_point() else t for key, t in batch.items()} for batch in batches]
    try:
        expected = train_plainly(lambda: make().double(), wide)
    except Exception:
        return verdict
    return judge(lambda: make().double(), wide, strategy, expected, 1e-5)

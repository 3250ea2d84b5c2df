"""Builds a small model of any architecture that transformers has, and inputs for it. It knows none by name."""

import inspect
import re

import torch

from tiny_models import transformers

AUTO = transformers.models.auto.modeling_auto
TASKS = [
    AUTO.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    AUTO.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    AUTO.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    AUTO.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    AUTO.MODEL_MAPPING_NAMES,
]
TASKS += [value for name, value in vars(AUTO).items() if re.fullmatch(r"MODEL_\w+_NAMES", name) and value not in TASKS]
MOST_PARAMETERS = 40e6
VOCABULARY, TOKENS, WIDTH = 256, 16, 128

# The most that a setting may be, by its name.
COUNTS = {
    r"(\w+_)?vocab(_size)?(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|top_k|num_selected_experts": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|num_shared_experts": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(\w+_)?(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|inner_dim)(_mlp)?|d_ff|n_inner|dff": 160,
    r"max_position_embeddings|n_positions": 512,
}
DEPTHS = COUNTS | {r"(\w+_)?(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?|layers": 2}
WIDTHS = {
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim|embedding_size|embedding_dim)|d_model|n_embd|dim|emb_dim": WIDTH,
    r"(\w+_)?lora_rank": 32,
}
HEADS = r"(\w+_)?(num|n)_(\w+_)?heads?|(en|de)coder_attention_heads|n_groups"
HEAD_WIDTHS = {r"(?!qk_|v_|index_)(\w+_)?head_dim|d_kv|d_head|kv_channels": 64}
# For the settings that a config's defaults leave open, under limits that have this key.
FILLED = "filled"
OPEN = {"num_key_value_heads": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
OPEN |= {"vocab_size": VOCABULARY, "head_dim": 64, "prediction_length": 4}


def names():
    return sorted({name for task in TASKS for name in task})


def model_class(name):
    found = next(task[name] for task in TASKS if name in task)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def shrunk(settings, limits):
    depth = settings.get("num_hidden_layers") if limits.keys() >= DEPTHS.keys() else None
    result = {}
    for key, value in settings.items():
        limit = next((most for pattern, most in limits.items() if re.fullmatch(pattern, str(key))), None)
        if key in ("_name_or_path", "output_attentions") or (key == "per_layer_config" and depth):
            continue
        if value is None and FILLED in limits:
            value = OPEN.get(key)
        elif isinstance(value, dict):
            value = shrunk(value, limits)
        elif type(value) is int and limit is not None:
            value = min(value, limit)
        elif type(value) is int and re.search(r"token(_id|_index)$|^pad_", str(key)):
            value = value if value < VOCABULARY else VOCABULARY - 1 - value % 100
        elif isinstance(value, (list, tuple)) and len(value) == depth and depth > 2:  # one of each kind of layer
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif isinstance(value, (list, tuple)) and limit is not None and all(type(each) is int for each in value):
            value = [min(each, limit) for each in value]
        result[key] = value
    return result


def small_models(name):
    """Ever less is shrunk, since sizes may depend on each other."""
    kind = model_class(name)
    defaults = kind.config_class().to_dict()
    narrow = [WIDTHS | {HEADS: 2} | HEAD_WIDTHS, WIDTHS | {HEADS: 4} | HEAD_WIDTHS, WIDTHS | {HEADS: 2}]
    narrow += [narrow[0] | {FILLED: 0}, dict.fromkeys(WIDTHS, 2 * WIDTH) | {HEADS: 2}]  # The last has heads of 128.
    for limits in (*(DEPTHS | each for each in narrow), DEPTHS, COUNTS | narrow[0], COUNTS, {}):
        try:
            settings = shrunk(defaults, limits) if limits else defaults
            with torch.device("meta"):
                if kind(kind.config_class.from_dict(settings)).num_parameters() > MOST_PARAMETERS:
                    continue
            yield kind(kind.config_class.from_dict(settings)).eval()
        except Exception:
            continue


def _setting(config, name, default):
    parts = [config, *(getattr(config, key, None) for key in config.sub_configs)]
    return next((value for part in parts if (value := getattr(part, name, None)) is not None), default)


def _guesses(model):
    config = model.config
    side, channels = _setting(config, "image_size", 64), _setting(config, "num_channels", 3)
    image = torch.randn(1, channels, *(side if isinstance(side, (list, tuple)) else (side, side)))
    ids = {"input_ids": torch.arange(TOKENS)[None] * 7 % 23 + 4}
    bins = _setting(config, "num_mel_bins", _setting(config, "input_feat_per_channel", 80))
    video = image[:, None].expand(-1, _setting(config, "num_frames", 2), -1, -1, -1)
    yield from (ids, {"pixel_values": image}, ids | {"pixel_values": image})
    yield from ({"pixel_values": video}, {"pixel_values_videos": video})
    yield from ({"input_values": torch.randn(1, 4000)}, {"input_values": torch.randn(1, 1, 4000)})
    yield {"input_features": torch.randn(1, bins, 2 * _setting(config, "max_source_positions", 32))}
    yield {"input_features": torch.randn(1, 64, _setting(config, "feature_projection_input_dim", bins))}


@torch.no_grad()
def result(model, inputs):
    """The first floating-point output, as rows."""
    torch.manual_seed(0)
    out = model(**inputs)
    if getattr(out, "last_hidden_state", None) is not None and getattr(out, "logits", None) is None:
        out = out.last_hidden_state
    leaves = [each for each in torch.utils._pytree.tree_leaves(out) if torch.is_tensor(each)]
    return next(each for each in leaves if each.is_floating_point() and each.numel() > 1).unsqueeze(0).flatten(0, -2)


def _inputs(model):
    parameters = inspect.signature(model.forward).parameters
    extra = {"decoder_input_ids": torch.arange(TOKENS)[None] + 4, "use_cache": False}
    for guess in _guesses(model):
        if guess.keys() <= parameters.keys():
            inputs = guess | {name: value for name, value in extra.items() if name in parameters}
            try:
                if result(model, inputs).isfinite().all():
                    return inputs
            except Exception:
                continue
    return None


def build(name):
    """A model and inputs that it runs on, or a model and None, or two of None."""
    first = None
    for model in small_models(name):
        if (inputs := _inputs(model)) is not None:
            return model, inputs
        first = first or model
    return first, None

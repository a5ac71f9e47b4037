"""Tiny random models and tokenizers, and plain transformers as the oracle."""

from copy import deepcopy
from functools import cache

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

VOCABULARY = 420
_TEXT = (
    "Okay, so the answer is 12.\n\nOkay.\n\nGo.\n\nQuestion: How many apples does Ada have now? "
    "Answer: Work through the problem below one step at a time. Be sure that the result stands."
)


def _wrap(backend, **tokens):
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


@cache
def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|\d|[^\w\s]\n*"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_end|>", "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_TEXT], trainer)
    return backend.to_str()


def byte_tokenizer(**settings):
    """Adds no start token, and has ".\\n\\n" as one token, like Qwen's and Olmo's."""
    return _wrap(Tokenizer.from_str(_byte_level()), **{"eos_token": "<|endoftext|>", **settings})


def sentencepiece_tokenizer():
    """Adds a start token and a leading space, like Llama 2's."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([_TEXT], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return _wrap(backend, bos_token="<s>", eos_token="</s>")


_TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 0,
    "bos_token_id": None,
    "pad_token_id": 0,
    "initializer_range": 0.08,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
# Architectures with more than plain attention. Their windows, chunks and intervals are short
# enough for the tests' sequences to cross them.
FAMILIES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {
        **_QWEN3_5,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {
        "head_dim": 32,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 11,
        "max_position_embeddings": 131_072,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 11,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "final_logit_softcapping": 5.0,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 32,
    },
    "llama4_text": {
        "head_dim": 32,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 11,
        "floor_scale": 10,
        "attn_scale": 0.5,
    },
}
_VISION = {"hidden_size": 32, "intermediate_size": 32}
# Models for images and text, with the settings of their two parts.
MULTIMODAL = {
    "mistral3": {
        "text_config": {"model_type": "ministral3", "head_dim": 32},
        "vision_config": {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "qwen3_vl": {
        "text_config": {
            "head_dim": 32,
            "rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]},
        },
        "vision_config": {
            **_VISION,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 128,
            "deepstack_visual_indexes": [0],
        },
    },
    "qwen3_5": {
        "text_config": _QWEN3_5,
        "vision_config": {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 128},
    },
    "gemma4": {"text_config": FAMILIES["gemma4_text"]},
}


def family(kind, **overrides):
    """A tiny model of one of the `FAMILIES`, or of the `MULTIMODAL` ones."""
    if kind in FAMILIES:
        return tiny(kind, **deepcopy(FAMILIES[kind]) | overrides)
    settings = deepcopy(MULTIMODAL[kind])
    settings["text_config"] = _TINY | settings["text_config"] | overrides
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings)
    return _unsettled(AutoModelForImageTextToText.from_config(config))


def tiny(kind, seed=0, **overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_TINY | overrides)
    return _unsettled(AutoModelForCausalLM.from_config(config))


def _unsettled(model):
    with torch.no_grad():  # norms start at one and biases at zero, which would hide mistakes
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # a state that decays at once would hide mistakes too
                parameter -= 6
    return model.eval()


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_adapter(base_folder, folder, rank=4, scale=0.3):
    """Returns the merged model, as the oracle."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    base = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=["q_proj", "v_proj", "down_proj"])
    adapted = get_peft_model(base, config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=scale)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()


@torch.no_grad()
def logprobs(model, ids):
    """[T, V] from one uncached forward pass."""
    ids = torch.tensor([list(ids)], device=model.device)
    return model(ids, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def continuation_logprobs(model, prompt, rest):
    rows = logprobs(model, [*prompt, *rest])[len(prompt) - 1 : -1]
    return rows[range(len(rest)), list(rest)].tolist()


def greedy_regret(model, prompt, generated):
    """The most by which any generated token's log-probability is below the best; 0 if greedy."""
    rows = logprobs(model, [*prompt, *generated])[len(prompt) - 1 : -1]
    return float((rows.max(-1).values - rows[range(len(generated)), list(generated)]).max())

"""The configurations of published models, for tests that need their sizes and no weights."""

from transformers import AutoConfig

_SETTINGS = {
    "Qwen3-4B": {
        "model_type": "qwen3",
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
        "max_position_embeddings": 40_960,
    },
    "Olmo-3-7B": {
        "model_type": "olmo3",
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "vocab_size": 100_278,
        "max_position_embeddings": 65_536,
    },
}
# The most that torch may allocate. A "24 GB" card has 24.1 to 25.7, less its CUDA context.
GPU_BYTES = {"Qwen3-4B": 23.5e9, "Olmo-3-7B": 80e9}


def published(name, **changes):
    tokens = {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
    return AutoConfig.for_model(**_SETTINGS[name] | tokens | changes)

"""The standard transformer as a stock Hugging Face model."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arguments.limits import require
from ..._text.vocabulary import Vocabulary
from .forward import applied
from .layers import NORM_EPSILON, ROTARY_BASE
from .transformer import Transformer, settings_of

_START = "<start>"


def to_transformers(model: Transformer) -> Any:
    """Copy a model to PyTorch, for TransformerLens or any tool that reads Hugging Face models.

    The copy has one more token, the start token, whose id is `model.vocab_size`. Put it before
    every text, and drop its column from the logits: `logits[..., :-1]` are then the model's.

    Args:
        model: Of the standard variant, with rotary positions. It needs the extra `pretrained`.

    Returns:
        An `ArceeForCausalLM`, which is that architecture exactly. `save_pretrained` saves it.
    """
    require(model, Transformer, "model")
    settings = settings_of(model)
    for name, wanted in (("variant", "standard"), ("positions", "rotary")):
        if settings[name] != wanted:
            raise ValueError(
                f"No stock architecture fits {name}={settings[name]!r}. Only a model with "
                f"{name}={wanted!r} can be exported."
            )
    if model.width % model.heads:
        raise ValueError(f"transformers needs heads={model.heads} to divide width={model.width}.")
    try:
        import torch
        import transformers
    except ImportError as error:
        raise ImportError(f"Run `pip install torch transformers` first ({error}).") from None
    options: dict[str, Any] = {
        "vocab_size": model.vocab_size + 1,
        "hidden_size": model.width,
        "intermediate_size": max(model.hidden, 1),
        "num_hidden_layers": model.depth,
        "num_attention_heads": model.heads,
        "head_dim": settings["head_size"],
        "hidden_act": "relu",
        "mlp_bias": True,
        "max_position_embeddings": model.max_length + 1,
        "rms_norm_eps": NORM_EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROTARY_BASE},
        "bos_token_id": model.vocab_size,
        "eos_token_id": None,
    }
    with torch.random.fork_rng(devices=[]):  # Its random first weights must not use the user's.
        network: Any = transformers.ArceeForCausalLM(transformers.ArceeConfig(**options))
    weights = {name: torch.tensor(np.asarray(x)) for name, x in _weights(model).items()}
    network.to(weights["lm_head.weight"].dtype).load_state_dict(weights)
    network.generation_config.suppress_tokens = [model.vocab_size]
    return network.eval()


def to_tokenizer(vocabulary: Sequence[str]) -> Any:
    """A Hugging Face tokenizer to save beside an exported model, as TransformerLens needs one.

    Args:
        vocabulary: The names of the tokens, such as `language.vocabulary`.

    Returns:
        A tokenizer that splits a text into words or characters, as the language does, and puts the
        start token before it.
    """
    import transformers
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

    own = Vocabulary.of(vocabulary)
    names = Vocabulary.of([*own, _START], own.unit).spellings
    core: Any = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unknown>"))
    steps: list[Any] = [] if own.keeps_spaces else [pre_tokenizers.WhitespaceSplit()]
    if own.unit == "characters":
        marks = [re.escape(name) for name in names if len(name) > 1]
        steps.append(pre_tokenizers.Split(Regex("|".join([*marks, r"[\s\S]"])), "isolated"))
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    start = [(_START, len(names) - 1)]
    core.post_processor = processors.TemplateProcessing(f"{_START} $A", special_tokens=start)
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), _START)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def _weights(model: Transformer) -> dict[str, Any]:
    weights = {
        "model.embed_tokens.weight": model.embedding,
        "model.norm.weight": model.output_gain,
        "lm_head.weight": np.pad(np.asarray(model.unembedding).T, ((0, 1), (0, 0))),
    }
    nothing = np.zeros(model.width)
    for i, block in enumerate(applied(model)):
        attention, layer = block.attention, block.feed_forward
        matrices = attention.query, attention.key, attention.value, attention.output
        own = {f"self_attn.{x}_proj.weight": y.T for x, y in zip("qkvo", matrices, strict=True)}
        own |= {
            "input_layernorm.weight": block.attention_gain,
            # An attention-only block gets a feed-forward layer of one unit that adds nothing.
            "post_attention_layernorm.weight": block.feed_forward_gain if layer else nothing + 1,
            "mlp.up_proj.weight": layer.first.T if layer else nothing[None],
            "mlp.up_proj.bias": layer.first_bias if layer else nothing[:1],
            "mlp.down_proj.weight": layer.second.T if layer else nothing[:, None],
            "mlp.down_proj.bias": layer.second_bias if layer else nothing,
        }
        weights |= {f"model.layers.{i}.{name}": x for name, x in own.items()}
    return weights

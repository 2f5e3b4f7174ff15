"""Tiny Hugging Face models with random weights, and a tokenizer of each family to go with them."""

import importlib.util
import string

import numpy as np
import pytest

import lmtheory as lt

needs_torch = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs the extra"),
]

CHATML = (
    "{% for m in messages %}<u>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<u>assistant\n{% endif %}"
)
NO_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}"
    "{% elif m.role == 'user' %}[I] {{ m.content | trim }} [/I]"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)

TOKENIZERS = [
    "bytes",
    "bytes-bos",
    "bytes-prefix",
    "metaspace",
    "metaspace-always",
    "legacy",
    "gemma",
]


def tokenizer(family, template=None):
    """Byte-level as GPT-2 and Llama 3 have, or SentencePiece as Llama 2, Mistral and Gemma have."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    bytes_ = family.startswith("bytes")
    space = "Ġ" if bytes_ else "▁"
    merges = [("w", "a"), ("l", "k"), ("wa", "lk"), ("i", "n"), ("in", "g"), ("walk", "ing")]
    merges += [(space, word) for word in ("walking", "walk", "ing", "a", "b", "c")]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if not bytes_:
        alphabet = [f"<0x{i:02X}>" for i in range(256)] + [space, *string.ascii_letters, *":."]
    words = ["<unk>", "<s>", "</s>", "<u>", *alphabet, *map("".join, merges)]
    vocabulary = {word: i for i, word in enumerate(words)}
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=not bytes_))
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1, 0)] * (family != "gemma"))
    if bytes_:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=family == "bytes-prefix")
        core.decoder = decoders.ByteLevel()
    elif family.startswith("metaspace"):
        scheme = "first" if family == "metaspace" else "always"
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁")] * (family == "legacy") + [normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    if opens_with_bos(family):
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)
    result.add_tokens(["<u>"], special_tokens=True)
    result.chat_template = template
    return result


def opens_with_bos(family):
    return family not in ("bytes", "bytes-prefix")


def save(folder, kind="llama", family="metaspace", template=None, **options):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 340}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **(sizes | ids | options))
    # Otherwise some architectures would put their own tokenizer in place of this one.
    config.tokenizer_class = "PreTrainedTokenizerFast"
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer(family, template).save_pretrained(folder)
    return folder


def model(folder, *args, start=None, dtype="float32", **options):
    return lt.pretrained.Model(save(folder, *args, **options), start=start, dtype=dtype)


def eager(folder, dtype="float32"):
    """A function from ids to the log-law after each, by one plain pass of a network of its own."""
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", dtype=dtype
    )

    @torch.no_grad()
    def laws(ids):
        logits = network(torch.tensor([list(ids)]), use_cache=False).logits
        return logits[0].double().log_softmax(-1).numpy()

    return laws


def taken(laws, ids):
    """The log-probability of each id, with 0 for the first."""
    return np.append(0, laws(ids)[np.arange(len(ids) - 1), ids[1:]])


def ids_read(model, header, text):
    """What the network is given for one pair. A last character is added, as that is not read."""
    seen = []
    embedding = model.network.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, x, __: seen.extend(x[0][0].tolist())):
        model.log_probs([header], [text + "."])
    return seen


def near(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)

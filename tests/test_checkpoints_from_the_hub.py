"""Opening quantised checkpoints and Mistral's tokenizers, on tiny ones that are made here."""

import json
import os
import subprocess
import sys

import pytest

import lmtheory as lt

from . import networks
from .networks import near

pytestmark = networks.needs_torch


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that were asked of the Hub, on a machine that seems able to run them."""
    from transformers.integrations import hub_kernels
    from transformers.quantizers import quantizer_mxfp4

    names = []

    def fetch(name, **_):
        names.append(name)
        raise ConnectionError(name)

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch, raising=False)
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    for check in ("is_accelerate_available", "is_triton_available", "is_kernels_available"):
        monkeypatch.setattr(quantizer_mxfp4, check, lambda *_: True)
    return names


def scores(folder):
    return lt.pretrained.Model(folder).log_probs(["a b"], [" walk c"])


def test_mxfp4_is_unpacked_and_fetches_no_kernel(fetched, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    options = sizes | {"num_local_experts": 2, "num_experts_per_tok": 1}
    plain, packed = (networks.save(tmp_path / x, "gpt_oss", **options) for x in ("plain", "packed"))
    weights, stored = (load_file(x / "model.safetensors") for x in (plain, packed))
    # Four bits are a sign and one of these. Two share a byte, and 32 share a power of two.
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [x for x in weights if x.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes = torch.randint(16, stored.pop(name).mT.shape, dtype=torch.uint8)
        weights[name] = (torch.cat([sizes, -sizes])[codes.long()] / 4).mT.contiguous()
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2])[:, :, None]
        stored[f"{name}_scales"] = torch.full_like(codes[..., :1], 127 - 2)
    for folder, tensors in ((plain, weights), (packed, stored)):
        save_file({x: y.clone() for x, y in tensors.items()}, folder / "model.safetensors")
    edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    near(scores(packed), scores(plain))
    assert fetched == []


def test_fp8_is_unpacked_on_a_gpu_too(fetched, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.quantizers import quantizer_finegrained_fp8 as fp8

    plain, packed = (networks.save(tmp_path / x) for x in ("plain", "packed"))
    weights, stored = (load_file(x / "model.safetensors") for x in (plain, packed))
    for name in [x for x in weights if x.endswith("_proj.weight")]:
        stored[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([x // 8 for x in weights[name].shape], 0.25)
        weights[name] = stored[name].float() / 4
    for folder, tensors in ((plain, weights), (packed, stored)):
        save_file({x: y.clone() for x, y in tensors.items()}, folder / "model.safetensors")
    edit_config(packed, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    monkeypatch.setattr(fp8, "is_accelerate_available", lambda: True)
    monkeypatch.setattr(fp8, "is_torch_xpu_available", lambda: True)
    near(scores(packed), scores(plain))
    assert fetched == []


def test_a_layer_that_asks_for_a_kernel_runs_without(fetched, tmp_path, monkeypatch):
    from transformers.models.rwkv import modeling_rwkv

    expected = scores(networks.save(tmp_path, "rwkv", attention_hidden_size=16))
    for check in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, check, lambda: True)
    near(scores(tmp_path), expected)
    assert fetched == []


def test_an_unknown_quantisation_is_refused(tmp_path):
    edit_config(networks.save(tmp_path), quantization_config={"quant_method": "homemade"})
    with pytest.raises(ValueError, match="quantised by 'homemade'"):
        lt.pretrained.Model(tmp_path)


@pytest.mark.parametrize(("kind", "words"), [("mistral", ["'The", "'"]), ("llama", ["'", "The'"])])
def test_mistral_s_wrong_pattern_is_replaced(kind, words, tmp_path):
    """transformers mends only a large vocabulary, in a file from before its version 5."""
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    networks.save(tmp_path, kind)
    names = ["</s>", *pre_tokenizers.ByteLevel.alphabet(), *(f"<{i}>" for i in range(100_000))]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    steps = (
        pre_tokenizers.Split(Regex(r"^'"), "isolated"),
        pre_tokenizers.ByteLevel(False, True, False),
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(list(steps)), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    edit_config(tmp_path, transformers_version="4.50.0")
    splitter = lt.pretrained.Model(tmp_path).tokenizer.backend_tokenizer.pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("'The'")] == words


def test_mistral_common_s_tokenizer_is_never_picked(tmp_path, monkeypatch):
    from transformers.models.auto import tokenization_auto as auto

    class Native:
        """Like mistral-common's, it lacks the parts of a tokenizer that scoring needs."""

        from_pretrained = classmethod(lambda cls, *_, **__: cls())

    expected, usual = scores(networks.save(tmp_path, "mistral")), auto.tokenizer_class_from_name
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(auto, "_use_mistral_format", lambda *_, **__: True, raising=False)
    monkeypatch.setattr(
        auto, "tokenizer_class_from_name", lambda x: Native if "Mistral" in x else usual(x)
    )
    near(scores(tmp_path), expected)


def test_a_mistral_tokenizer_that_names_no_start_token_opens_with_its_own(tmp_path):
    import transformers

    networks.save(tmp_path, "mistral")
    core = networks.tokenizer("bytes").backend_tokenizer
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    assert networks.ids_read(lt.pretrained.Model(tmp_path), "a", "b")[0] == 1


def test_jax_leaves_room_on_a_gpu(tmp_path):
    """JAX reads the setting when it starts, which must not be before the model is made."""
    code = (
        "import os, sys, lmtheory as lt; from jax._src import xla_bridge\n"
        "lt.pretrained.Spec({'x': 'a'}, prior=[1]); lt.pretrained.Model(sys.argv[1])\n"
        "print(xla_bridge.backends_are_initialized(), os.getenv('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    )
    env = {name: x for name, x in os.environ.items() if "PREALLOCATE" not in name}
    command = [sys.executable, "-c", code, networks.save(tmp_path)]
    run = subprocess.run(command, capture_output=True, text=True, env=env, check=True)
    assert run.stdout.split() == ["False", "false"]

"""Opening a Hugging Face model without running any of its repository's code."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from .._text.names import quote
from ._config import stated

_MISTRAL = re.compile("mistral|ministral|mixtral|pixtral|voxtral")
_UNPACKED = ("mxfp4", "fp8", "metal")
"""The quantisations that run on kernels from the Hub, unless they are made into plain weights."""


def require_extra() -> None:
    try:
        import torch  # noqa: F401
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"Pretrained models need the extra 'pretrained' ({error}). Run `pip install torch "
            'transformers`, or `pip install ".[pretrained]"` in a clone of lmtheory.'
        ) from None


def load(name: str | os.PathLike[str], dtype: str) -> tuple[Any, Any]:
    """The network and its tokenizer, from a local folder or from the Hub."""
    import transformers

    folder = Path(name).expanduser()
    source = str(folder) if folder.is_dir() else os.fspath(name)
    # transformers would take a missing folder for a name on the Hub, and report that instead.
    looks_local = not isinstance(name, str) or source.startswith((".", "/", "~")) or folder.exists()
    if looks_local and not (folder / "config.json").is_file():
        raise ValueError(f"{source} is not a model's folder: it has no config.json.")
    try:
        with _quietly(), without_kernels():
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                source,
                quantization_config=_unpacking(config),
                dtype=dtype,
                trust_remote_code=False,
                # A pickled checkpoint could run code too.
                weights_only=True,
                attn_implementation=None,  # A config could name a kernel to download instead.
                # The grouped kernels for experts know only some dtypes and sizes.
                experts_implementation=None if dtype in ("bfloat16", "float16") else "eager",
                use_kernels=False,  # They are code from the Hub.
                output_loading_info=True,
            )
            tokenizer = _tokenizer(source, config)
    except Exception as error:  # The Hub, safetensors and each architecture raise their own kinds.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "custom code" in str(error):
            cause = "it needs code from its own repository, which lmtheory never runs."
        raise ValueError(
            f"Cannot load the causal language model {quote(source)}: {cause}"
        ) from error
    network, report = loaded
    if report["missing_keys"]:
        raise ValueError(
            f"{quote(source)} is not a whole causal language model: it has no weights for "
            f"{min(report['missing_keys'])}, which would be random."
        )
    if stated(network.config.get_text_config(), "attn_logit_softcapping"):
        network.set_attn_implementation("eager")  # Torch's fused attention drops the cap.
    return network, tokenizer


def without_kernels() -> contextlib.AbstractContextManager[Any]:
    """Refuse every request for a kernel from the Hub, which is code that would be run.

    Quantisers and layers such as RWKV's ask for theirs whatever `use_kernels` says, and no setting
    stops them all. Those that have a plain form fall back on it at this kind of error.
    """

    def refuse(name: str, *_: Any, **__: Any) -> NoReturn:
        raise FileNotFoundError(
            f"it needs the kernel {quote(name)} from the Hub, which lmtheory never fetches."
        )

    return mock.patch("transformers.integrations.hub_kernels.get_kernel_hub", refuse, create=True)


def _unpacking(config: Any) -> Any:
    """The settings that make a quantised checkpoint into plain weights, if it needs them."""
    from transformers.quantizers.auto import AutoHfQuantizer, AutoQuantizationConfig

    holders = config, config.get_text_config(decoder=True)
    stored = next(filter(None, (stated(x, "quantization_config") for x in holders)), None)
    if stored is None:
        return None
    method = stored.get("quant_method")
    if not AutoHfQuantizer.supports_quant_method(stored):  # It would be read without its scales.
        raise ValueError(f"it is quantised by {method!r}, which transformers does not know.")
    if method not in _UNPACKED:
        return None
    return AutoQuantizationConfig.from_dict(stored | {"dequantize": True})


def _tokenizer(source: str, config: Any) -> Any:
    import transformers

    if not _MISTRAL.search(config.model_type):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Some of Mistral's files hold a wrong pattern for splitting text. Where mistral-common is
    # installed, AutoTokenizer would pick its class, which has neither offsets nor a template.
    tokenizer = transformers.TokenizersBackend.from_pretrained(source, fix_mistral_regex=True)
    if tokenizer.bos_token is None and "<s>" in tokenizer.get_added_vocab():
        tokenizer.bos_token = "<s>"  # A tekken.json alone does not name its start token.
    return tokenizer


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What matters in the loader's report is raised, so the rest is not printed."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    hide_bars = logging.is_progress_bar_enabled() and not os.isatty(2)
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hide_bars:
            logging.enable_progress_bar()

"""Opening a Hugging Face model without running any of its repository's code."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._text.names import quote


def require_extra() -> None:
    try:
        import torch  # noqa: F401
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"Pretrained models need the extra 'pretrained' ({error}). Run `pip install torch "
            'transformers`, or `pip install ".[pretrained]"` in a clone of lmtheory.'
        ) from None


def load(name: str | os.PathLike[str], dtype: Any) -> tuple[Any, Any]:
    """The network and its tokenizer, from a local folder or from the Hub."""
    import transformers

    folder = Path(name).expanduser()
    source = str(folder) if folder.is_dir() else os.fspath(name)
    looks_local = not isinstance(name, str) or source.startswith((".", "/", "~")) or folder.exists()
    if looks_local and not (folder / "config.json").is_file():
        raise ValueError(f"{source} is not a model's folder: it has no config.json.")
    try:
        with _quietly():
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                source,
                dtype=dtype,
                trust_remote_code=False,
                weights_only=True,
                attn_implementation=None,  # A config could name a kernel to download instead.
                # The grouped kernels for experts know only some dtypes and sizes.
                experts_implementation=None if dtype.itemsize == 2 else "eager",
                use_kernels=False,  # They are code from the Hub.
                output_loading_info=True,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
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
    if getattr(network.config.get_text_config(), "attn_logit_softcapping", None):
        network.set_attn_implementation("eager")  # Torch's fused attention drops the cap.
    return network, tokenizer


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What matters in the loader's report is raised, so the rest is not printed."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if bars and not os.isatty(2):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars and not os.isatty(2):
            logging.enable_progress_bar()

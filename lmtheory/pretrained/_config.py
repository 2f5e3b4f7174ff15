"""What a network's configuration says about long texts, attention and quantisation."""

import math
from typing import Any


def stated(config: Any, name: str) -> Any:
    """A setting, or None. Each architecture has its own, some under an alias that no dict shows."""
    return getattr(config, name, None)


def context(config: Any) -> int | None:
    """The most tokens that the network can read, or None if it states no limit."""
    config = config.get_text_config()
    limits = (stated(config, x) for x in ("max_position_embeddings", "max_seq_len"))
    limit = next((x for x in limits if x is not None and x > 0), None)
    if limit is None:
        return None
    # Users switch YaRN on by adding its factor, and leave the stated limit as it was.
    stretched = [
        int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or limit))
        for rope in _ropes(config, "yarn")
    ]
    return max(limit, min(stretched, default=0))


def switch(config: Any) -> float:
    """The length past which LongRoPE turns all positions by other angles, or infinity."""
    ropes = _ropes(config.get_text_config(), "longrope")
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=math.inf)


def _ropes(config: Any, kind: str) -> list[dict[str, Any]]:
    """The rotary settings of a kind. A network has one, or one for each type of layer."""
    settings = stated(config, "rope_parameters") or {}
    each = [settings, *(x for x in settings.values() if isinstance(x, dict))]
    return [rope for rope in each if rope.get("rope_type") == kind]

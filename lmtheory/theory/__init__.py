"""The theorems of Jiao et al. (2026) and Snoeck (2025), as checks that run. They need float64."""

from ._ambiguity import ambiguity_bounds
from ._chain_of_thought import (
    check_compositional_shift,
    check_cot,
    check_evidence_shift,
    check_path_inference,
)
from ._check import Check
from ._complexity import covering_bound, dudley_bound, transformer_capacity, vc_bound
from ._conjectures.draw import Draw
from ._conjectures.search import search
from ._history import history_leak
from ._in_context import check_icl, check_zero_shot
from ._information import split_loss
from ._planning import choose_demonstrations, demonstrations_needed
from ._pretraining import check_pretraining
from ._rademacher import memorizing_rademacher, rademacher
from ._risk_split import split_risk
from ._verify import verify

__all__ = [
    "Check",
    "Draw",
    "ambiguity_bounds",
    "check_compositional_shift",
    "check_cot",
    "check_evidence_shift",
    "check_icl",
    "check_path_inference",
    "check_pretraining",
    "check_zero_shot",
    "choose_demonstrations",
    "covering_bound",
    "demonstrations_needed",
    "dudley_bound",
    "history_leak",
    "memorizing_rademacher",
    "rademacher",
    "search",
    "split_loss",
    "split_risk",
    "transformer_capacity",
    "vc_bound",
    "verify",
]

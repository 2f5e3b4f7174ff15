"""The theorems of Jiao et al. (2026) and Snoeck (2025), as checks that run. They need float64."""

from .._searches.teaching import Lesson
from ._ambiguity import AmbiguityBounds, ambiguity_bounds
from ._chain_of_thought import (
    check_compositional_shift,
    check_cot,
    check_evidence_shift,
    check_path_inference,
)
from ._check import Check
from ._complexity import (
    Capacity,
    Covering,
    Dudley,
    covering_bound,
    dudley_bound,
    transformer_capacity,
    vc_bound,
)
from ._conjectures.draw import Draw
from ._conjectures.search import Finding, Witness, search
from ._history import Measured, history_leak
from ._in_context import check_icl, check_zero_shot
from ._information import split_loss
from ._planning import Plan, choose_demonstrations, demonstrations_needed
from ._pretraining import check_pretraining
from ._rademacher import Estimate, memorizing_rademacher, rademacher
from ._risk_split import RiskSplit, split_risk
from ._trial import Mutant, Trial
from ._verify import Verdict, verify

__all__ = [
    "AmbiguityBounds",
    "Capacity",
    "Check",
    "Covering",
    "Draw",
    "Dudley",
    "Estimate",
    "Finding",
    "Lesson",
    "Measured",
    "Mutant",
    "Plan",
    "RiskSplit",
    "Trial",
    "Verdict",
    "Witness",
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

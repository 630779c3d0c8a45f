"""The gated delta rule: a linear-attention recurrence, its gates, and its decoding step."""

from brojax.ops._delta_rule._gates import delta_gates
from brojax.ops._delta_rule._rule import gated_delta_rule, gated_delta_rule_step
from brojax.ops._delta_rule._token import mix_token

__all__ = ["delta_gates", "gated_delta_rule", "gated_delta_rule_step", "mix_token"]

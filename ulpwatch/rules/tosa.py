"""The checks of Arm's TOSA. docs/tosa.md defines each."""

from ulpwatch.rules.base import Rule
from ulpwatch.rules.tosa_dot import TosaDot2023, TosaDotV1
from ulpwatch.rules.tosa_elements import TosaAbsError, TosaFpSpecial, TosaReduceProduct, TosaUlp

RULES: list[type[Rule]] = [TosaDot2023, TosaDotV1, TosaUlp, TosaAbsError, TosaReduceProduct, TosaFpSpecial]

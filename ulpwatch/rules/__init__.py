"""The rules, by name. A rule decides whether an output is close enough to its reference.

To add one, subclass `base.ElementRule` (or `base.Rule`, to judge the tensor as a whole) and list it in
`_BUILT_IN`. docs/reference/rules.md defines each.
"""

from collections.abc import Mapping, Sequence

from ulpwatch.errors import InputError, look_up, within
from ulpwatch.limits import MAX_CHECKS
from ulpwatch.registry import Registry
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import CheckContext, Rule
from ulpwatch.rules.closeness import AllClose, Exact, NoCheck, Ulp
from ulpwatch.rules.ggml import GgmlNmse, GgmlRelative
from ulpwatch.rules.matrix_unit import MatrixUnitBits
from ulpwatch.rules.similarity import Cosine, Pcc
from ulpwatch.rules.tensile import AlmostEqual, Rms
from ulpwatch.rules.tosa import TosaAbsError, TosaFpSpecial, TosaReduceProduct, TosaUlp
from ulpwatch.rules.tosa_dot import TosaDot2023, TosaDotV1

_BUILT_IN: list[type[Rule]] = [
    Auto,
    MatrixUnitBits,
    Exact,
    NoCheck,
    AllClose,
    Ulp,
    Pcc,
    Cosine,
    AlmostEqual,
    Rms,
    GgmlRelative,
    GgmlNmse,
    TosaDot2023,
    TosaDotV1,
    TosaUlp,
    TosaAbsError,
    TosaReduceProduct,
    TosaFpSpecial,
]
RULES = Registry("ulpwatch.rules", {rule.name: rule for rule in _BUILT_IN})


def resolve_checks(checks: object, context: CheckContext) -> list[Rule]:
    """Reads `[{"rule": name, ...parameters}]`. None stands for `auto` where it can be derived."""
    if checks is None:
        checks = [{"rule": "auto" if context.bound_op or context.traced else "allclose"}]
    if isinstance(checks, str) or not isinstance(checks, Sequence):
        raise InputError('expected a list such as [{"rule": "allclose"}]', "checks")
    if not checks:
        raise InputError("an empty list would pass anything; name a rule, or leave `checks` out", "checks")
    if len(checks) > MAX_CHECKS:
        raise InputError(f"at most {MAX_CHECKS} checks are allowed, got {len(checks)}", "checks")
    rules = []
    for number, check in enumerate(checks):
        with within(f"checks[{number}]"):
            rules.append(_parse_check(check).resolve(context))
    return rules


def _parse_check(check: object) -> Rule:
    if not isinstance(check, Mapping) or "rule" not in check:
        raise InputError(f'a check needs the key "rule", as in {{"rule": "allclose"}}; got {check!r:.80}')
    with within("rule"):
        rule = look_up("rule", check["rule"], RULES)
    return rule.parse({key: value for key, value in check.items() if key != "rule"})


def parse_check_text(text: str) -> dict[str, str]:
    """Reads `rule:key=value,key=value`. The rule converts each value to its parameter's type."""
    rule, _, settings = text.partition(":")
    check = {"rule": rule.strip()}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals or key.lower() in check:
            raise InputError(f"cannot read {setting!r}; write 'rule:key=value,key=value', with each key once")
        check[key.lower()] = value
    return check

"""The rules, by name. A rule decides whether an output is close enough to its reference.

To add one, subclass `base.ElementRule` (or `base.Rule`, to judge the tensor as a whole) and list it in
`_BUILT_IN`. docs/reference/rules.md defines each.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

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
from ulpwatch.tensors.dtypes import DType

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

_PLAIN_TYPES = frozenset({str, float, bool, int, type(None)})
_PlainCheck = tuple[tuple[str, object, type], ...]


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


def resolve_comparison_checks(checks: object, dtype: DType, has_bound: bool = False) -> list[Rule]:
    """`resolve_checks` where there is no op. A suite repeats a few checks, so the answers are kept."""
    if checks is None:
        return list(_resolve_plain(None, dtype, has_bound))
    if type(checks) is list and all(type(check) is dict for check in checks):
        # With the types, since True equals 1.
        plain: tuple[_PlainCheck, ...] = tuple(
            tuple((key, x, type(x)) for key, x in check.items()) for check in checks
        )
        if all(kind in _PLAIN_TYPES for check in plain for _, _, kind in check):
            return list(_resolve_plain(plain, dtype, has_bound))
    return resolve_checks(checks, CheckContext(dtype, has_bound=has_bound))


@lru_cache(maxsize=1024)
def _resolve_plain(plain: tuple[_PlainCheck, ...] | None, dtype: DType, has_bound: bool) -> list[Rule]:
    checks = None if plain is None else [{key: value for key, value, _ in check} for check in plain]
    return resolve_checks(checks, CheckContext(dtype, has_bound=has_bound))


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

"""Reads a check from a form: a rule, and its parameters as text."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ulpwatch.errors import InputError, look_up
from ulpwatch.jsonable import Json
from ulpwatch.rules import RULES, parse_check_text
from ulpwatch.rules.base import Rule


def rule_choices(has_op: bool, has_bound: bool) -> dict[str, type[Rule]]:
    """Returns the rules that can give a verdict, with or without an op and a bound."""
    choices = {}
    for name in RULES:
        try:
            rule = RULES[name]
        except InputError:
            # A plugin that does not load must not take every page with it.
            continue
        if has_op or (name != "auto" and (has_bound or not rule.takes_bound)):
            choices[name] = rule
    del choices["none"]
    return choices


def read_check(rule: str, settings: str) -> Json:
    """Commas, semicolons or spaces may separate the settings."""
    name = look_up("rule", rule, RULES).name
    separated = re.sub(r"[\s;]+", ",", re.sub(r"\s*=\s*", "=", settings.strip()))
    try:
        return parse_check_text(f"{name}:{separated}")
    except InputError:
        raise InputError("write the parameters as in rtol=1e-3, atol=1e-5, with each name once") from None


def format_for_suite(check: Json, params: Json) -> str:
    """Writes the check as a line of a suite. `params` are the report's, in which each setting is a value."""
    stated = {key: params.get(key, text) for key, text in check.items()}
    return f"checks = [{{ {', '.join(f'{key} = {json.dumps(value)}' for key, value in stated.items())} }}]"


@contextmanager
def single_check_errors() -> Iterator[None]:
    """Removes `checks[0]` from an error's field, since a form has no list of checks."""
    try:
        yield
    except InputError as error:
        error.field = error.field.removeprefix("checks[0]").removeprefix(".")
        raise

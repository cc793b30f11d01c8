"""What programs written against a release rely on. A later version may only add to it."""

import json

import pytest

from tests.contract import PARTS, PINNED, assert_holds


@pytest.mark.parametrize("part", PARTS)
def test_the_pinned_contract_holds(part):
    found = json.loads(json.dumps(PARTS[part]()))

    def equal(found, pinned):
        return found == (pytest.approx(pinned, rel=1e-9) if isinstance(pinned, float) else pinned)

    assert_holds(found, json.loads(PINNED.read_text())[part], part, equal)

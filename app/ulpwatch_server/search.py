"""How a word of a search is found in a case's name."""

import re


def word_pattern(word: str) -> str:
    """A regular expression that Python and PostgreSQL read alike. `N=1` is not in `N=16` or `BLOCK_N=1`."""
    before = r"(?<!\w)" if re.match(r"\w+=", word) else ""
    after = r"(?!\w|\.\d)" if re.search(r"\d\Z", word) and "=" in word else ""
    return f"(?i){before}{re.escape(word)}{after}"

"""Input past these limits is refused before memory is spent on it. docs/cases.md lists them."""

MAX_RANK = 16
MAX_CASE_ELEMENTS = 2**28
MAX_RESULTS_PER_RUN = 20_000
MAX_CHECKS = 32
MAX_NAME_LENGTH = 300
MAX_SOURCE_LENGTH = 2**20
MAX_EXPRESSION_LENGTH = 200
MAX_TIMEOUT_S = 3600
COMPILE_TIMEOUT_S = 120

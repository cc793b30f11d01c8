"""Input past these limits is refused before memory is spent on it. docs/reference/limits.md lists them."""

MAX_RANK = 16
MAX_CASE_ELEMENTS = 2**28
MAX_ELEMENTS_PER_RESULT = 2**32
# The most parents that a commit may have, and the most commits that one run may replace.
MAX_COMMITS_LISTED = 100
MAX_IDS_ASKED = 500
MAX_RESULTS_PER_RUN = 20_000
MAX_TESTS_PER_RUN = 100_000
MAX_TENSORS_PER_RUN = 1_000_000
MAX_PARTS_PER_RUN = 100_000
MAX_LITERAL_VALUES_PER_RUN = 2**22
MAX_EXPANDED_LENGTH_PER_RUN = 2**26
MAX_CHECKS = 32
MAX_REPEATS = 1000
SHRINK_TIME_S = 60
MAX_PARTS = 64
# The parts of a report that was made elsewhere. A model has one for each call of a module.
MAX_REPORTED_PARTS = 10_000
MAX_LISTED_ELEMENTS = 10_000
MAX_NAME_LENGTH = 300
MAX_SOURCE_LENGTH = 2**20
# A kernel's project. Its copy counts towards the sandbox's limits on the entries and depth of a folder.
MAX_PROJECT_FILES = 4000
MAX_PROJECT_BYTES = 2**30
MAX_PATH_DEPTH = 24
MAX_VARIABLES = 64
MAX_VARIABLE_LENGTH = 1000
MAX_EXPRESSION_LENGTH = 200
MAX_TIMEOUT_S = 3600
COMPILE_TIMEOUT_S = 120
# The time for one launch's inputs, reference, scan and diagnosis, if the case sets no `timeout_s`.
DEFAULT_JUDGING_TIME_S = 300
# That time is never less than this, which covers imports and compiling the scan.
LEAST_JUDGING_TIME_S = 5

# The structure of a case's JSON or TOML.
MAX_DEPTH = 32
MAX_KEYS = 1024
MAX_LIST_ITEMS = 100_000
MAX_INTEGER_BITS = 128

# Tensor files.
MAX_TENSORS_PER_FILE = 10_000
MAX_UNPACKED_BYTES = 2**32
MAX_TEXT_BYTES = 2**28
MAX_TEXT_LINES = 5_000_000
MAX_TEXT_VALUES = 20_000_000
MAX_DIRECTORY_BYTES = 2**24
MAX_GGUF_HEADER_VALUES = 2**22

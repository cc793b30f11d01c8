"""`python -m benchmarks.soak --cases 5000 --faults 50 --seed 1`. It exits with 1 if a promise was broken."""

import argparse
import signal
import sys

from benchmarks.soak.lab import CannotMountError, running_lab
from benchmarks.soak.load import LEAST_SHARE
from benchmarks.soak.run import soak

_LOG_LINES = 40


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    for name, default in (("cases", 5000), ("faults", 50), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.seed < 0 or options.faults < 1 or options.cases < LEAST_SHARE * options.faults:
        parser.error(f"expected a seed from 0, a fault or more, and {LEAST_SHARE} cases for each fault")
    # So that the servers are stopped and the disks unmounted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with running_lab() as lab:
            result = soak(lab, options.cases, options.faults, options.seed)
            for command in [lab.api, *lab.workers] if result.violations else []:
                print(*command.log.read_text().splitlines()[-_LOG_LINES:], "", sep="\n", file=sys.stderr)
    except CannotMountError as error:
        parser.error(str(error))
    faults = {f"fault: {kind}": count for kind, count in sorted(result.struck.items())}
    rows = {"faults that struck": result.struck.total(), **faults, **result.figures}
    print("| figure | count |\n| --- | ---: |")
    for name, count in {**rows, "broken promises": len(result.violations)}.items():
        print(f"| {name} | {count:,} |")
    print(*result.violations, sep="\n", file=sys.stderr)
    return 1 if result.violations else 0


if __name__ == "__main__":
    sys.exit(main())

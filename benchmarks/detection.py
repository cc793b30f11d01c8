"""Scores ulpwatch and other tools' rules on the outputs of correct and faulty compiled kernels."""

import os

# On tensors this small, BLAS's other threads only spin. NumPy reads this as it loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from benchmarks import tables
from benchmarks.corpus import build
from benchmarks.judges import judge
from benchmarks.options import corpus_parser, start


def main() -> None:
    parser = corpus_parser("detection", __doc__, "/sum/float16")
    options = start(parser)
    corpus = build(options.seed, options.only)
    if not (corpus.faulty or corpus.correct or corpus.dropped):
        parser.error(f"no sample has {options.only!r} in its name")
    faulty, correct = list(map(judge, corpus.faulty)), list(map(judge, corpus.correct))
    sections = tables.scores(options.seed, faulty, correct, len(corpus.dropped))
    if options.verbose:
        dropped = [f"- dropped: `{name}`" for name in corpus.dropped]
        sections.append("\n".join([*tables.mistakes(faulty, correct), *dropped]))
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()

"""Scores ulpwatch and other tools' rules on quantised kernels and on simulated GPU matrix units."""

from benchmarks import tables
from benchmarks.options import corpus_parser, start
from benchmarks.quantised.samples import build, is_gross, judge


def main() -> None:
    parser = corpus_parser("quantised", __doc__, "scaled_matmul/mxfp4/")
    options = start(parser)
    samples, dropped = build(options.seed, options.only)
    if not (samples or dropped):
        parser.error(f"no sample has {options.only!r} in its name")
    faulty = [judge(sample) for sample in samples if sample.cause]
    correct = [judge(sample) for sample in samples if not sample.cause]
    sections = tables.scores(options.seed, faulty, correct, len(dropped))
    sections.append(tables.by_family(faulty, correct, lambda name: name.split("/")[1]))
    gross = [
        x.caught
        for x, sample in zip(faulty, (x for x in samples if x.cause), strict=True)
        if is_gross(sample)
    ]
    sections.append(
        f"Of the {len(gross)} faults with twice a correct kernel's error, {sum(gross)} were caught."
    )
    notes = list(tables.mistakes(faulty, correct, causes=options.verbose))
    notes += [f"- dropped: `{name}`" for name in dropped if options.verbose]
    print("\n\n".join([*sections, "\n".join(notes)]).rstrip())


if __name__ == "__main__":
    main()

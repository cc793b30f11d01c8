"""Scores ulpwatch and two common rules on correct and faulty kernels whose reference is a function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ulpwatch
from benchmarks.functions.samples import Sample, build
from benchmarks.markdown import table
from benchmarks.options import corpus_parser, start


@dataclass(frozen=True)
class Verdict:
    """What ulpwatch said of a sample: its status, or `raised`, and its first finding."""

    sample: Sample
    status: str
    cause: str = "unknown"
    message: str = ""

    @property
    def wrong_cause(self) -> bool:
        return self.cause not in (self.sample.cause, "unknown")


def judge(sample: Sample) -> Verdict:
    problem = sample.problem
    try:
        report = ulpwatch.verify_kernel(
            sample.kernel, problem.reference, sample.inputs(), params=problem.params, backward=sample.backward
        )
    except Exception as error:
        return Verdict(sample, "raised", message=repr(error))
    findings = report.to_dict()["findings"]
    if not findings:
        return Verdict(sample, report.status)
    return Verdict(sample, report.status, findings[0]["cause"], findings[0]["message"])


def _share(verdicts: list[Verdict], holds: Callable[[Verdict], bool]) -> str:
    count = sum(map(holds, verdicts))
    return f"{count} of {len(verdicts)} ({count / len(verdicts):.1%})" if verdicts else "0 of 0"


def _scores(faulty: list[Verdict], correct: list[Verdict]) -> str:
    rows = [
        [
            "ulpwatch",
            _share(faulty, lambda x: x.status == "failed"),
            _share(correct, lambda x: x.status != "passed"),
        ]
    ]
    peers = {
        "`torch.testing.assert_close` against the eager run": lambda x: not x.sample.close,
        "twice the eager run's largest error": lambda x: not x.sample.within_twice,
    }
    rows += [[name, _share(faulty, rejects), _share(correct, rejects)] for name, rejects in peers.items()]
    return table(["rule", "faults caught", "correct kernels rejected"], rows)


def _causes(faulty: list[Verdict]) -> str:
    caught = [x for x in faulty if x.status == "failed"]
    return (
        f"Of the faults caught, the first finding is the injected cause in "
        f"{_share(caught, lambda x: x.cause == x.sample.cause)}, "
        f"and a wrong cause in {_share(caught, lambda x: x.wrong_cause)}."
    )


def _mistakes(faulty: list[Verdict], correct: list[Verdict]) -> Iterator[str]:
    kinds = {
        "rejected": [x for x in correct if x.status != "passed"],
        "missed": [x for x in faulty if x.status != "failed"],
        "wrong cause": [x for x in faulty if x.status == "failed" and x.wrong_cause],
        "no cause": [x for x in faulty if x.status == "failed" and x.cause == "unknown"],
    }
    for kind, verdicts in kinds.items():
        for x in verdicts:
            finding = f", {x.cause}: {x.message}" if x.message else ""
            yield f"- {kind}: `{x.sample.name}` {x.status}{finding}"


def main() -> None:
    parser = corpus_parser("functions", __doc__, "/rope/float16")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow")
    options = start(parser)
    corpus = build(options.seed, options.only, compiled=not options.no_compile)
    if not (corpus.faulty or corpus.correct or corpus.dropped):
        parser.error(f"no sample has {options.only!r} in its name")
    faulty, correct = list(map(judge, corpus.faulty)), list(map(judge, corpus.correct))
    kinds = sorted({sample.name.split("/")[1] for sample in corpus.correct})
    sections = [
        f"Seed {options.seed}: {len(faulty)} faulty and {len(correct)} correct samples "
        f"({', '.join(kinds) or 'none'}), model-labelled. "
        f"Faults dropped as under twice the worst correct kernel's error: {len(corpus.dropped)}.",
        _scores(faulty, correct),
        _causes(faulty),
    ]
    if options.verbose:
        sections.append("\n".join(_mistakes(faulty, correct)))
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()

"""The scores, as Markdown."""

from collections.abc import Callable, Iterator, Sequence

from benchmarks.judges import Judgement
from benchmarks.markdown import table

Judged = Sequence[Judgement]


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.1%})" if flags else "-"


def headline(faulty: Judged, correct: Judged) -> str:
    caught = [each for each in faulty if each.caught]
    rows = [
        ("faults caught", _share([each.caught for each in faulty])),
        ("correct kernels rejected", _share([each.caught for each in correct])),
        ("first finding is the injected cause", _share([each.named for each in caught])),
        ("first finding is a wrong cause", _share([each.misnamed for each in caught])),
    ]
    return table(["measure", "result"], rows)


def by_rule(faulty: Judged, correct: Judged) -> str:
    def rejected(rule: str, judged: Judged) -> str:
        return _share([not each.passed[rule] for each in judged if rule in each.passed])

    rules = dict.fromkeys(rule for each in [*faulty, *correct] for rule in each.passed)
    rows = [(rule, rejected(rule, faulty), rejected(rule, correct)) for rule in rules]
    return table(["rule", "faults caught", "correct kernels rejected"], rows)


def by_cause(faulty: Judged) -> str:
    rows = []
    for cause in dict.fromkeys(each.sample.cause for each in faulty):
        group = [each for each in faulty if each.sample.cause == cause]
        caught = sum(each.caught for each in group)
        named, misnamed = sum(each.named for each in group), sum(each.misnamed for each in group)
        rows.append((f"`{cause}`", len(group), caught, named, misnamed, caught - named - misnamed))
    return table(["injected cause", "faults", "caught", "named", "wrong cause", "unknown"], rows)


def by_family(faulty: Judged, correct: Judged, family: Callable[[str], str]) -> str:
    """`family` takes a sample's name."""
    rows = []
    for name in dict.fromkeys(family(each.sample.name) for each in [*correct, *faulty]):
        bad, good = ([x for x in judged if family(x.sample.name) == name] for judged in (faulty, correct))
        rejected = (_share([x.caught for x in judged]) for judged in (bad, good))
        named, misnamed = sum(x.named for x in bad), sum(x.misnamed for x in bad)
        rows.append((name, *rejected, named, misnamed, sum(x.caught for x in bad) - named - misnamed))
    header = ["kernels", "faults caught", "correct kernels rejected", "named", "wrong cause", "unknown"]
    return table(header, rows)


def scores(seed: int, faulty: Judged, correct: Judged, dropped: int) -> list[str]:
    return [
        f"Seed {seed}: {len(faulty)} faulty and {len(correct)} correct outputs, model-labelled. "
        f"Faults dropped because they changed no value: {dropped}.",
        headline(faulty, correct),
        by_rule(faulty, correct),
        by_cause(faulty),
    ]


def _reported(judgement: Judgement) -> str:
    check, findings = judgement.report["checks"][0], judgement.report["findings"]
    said = f"{check['reason'] or 'passed'}, value {check['value']}"
    return f"{said}; {findings[0]['cause']}: {findings[0]['message']}" if findings else said


def mistakes(faulty: Judged, correct: Judged, causes: bool = True) -> Iterator[str]:
    """Each wrong verdict and, with `causes`, each fault whose cause was not named."""
    kinds = {
        "miss": [each for each in faulty if not each.caught],
        "false alarm": [each for each in correct if each.caught],
    }
    if causes:
        kinds["wrong cause"] = [each for each in faulty if each.misnamed]
        kinds["unknown"] = [each for each in faulty if each.caught and not (each.named or each.misnamed)]
    for kind, group in kinds.items():
        for each in group:
            yield f"- {kind}: `{each.sample.name}` {list(each.sample.actual.shape)}: {_reported(each)}"

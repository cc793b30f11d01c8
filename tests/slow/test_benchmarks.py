from collections import Counter
from importlib.util import find_spec

import numpy as np

import ulpwatch
from tests.conftest import need

CAUSES = {
    *("tail", "tile", "periodic", "sparse", "zeros", "nonfinite", "saturated", "flush_to_zero"),
    *("scaled", "offset", "transposed", "shifted", "rounding", "missing_term", "low_precision", "formula"),
}
OPS_WITH_SUMS = {"matmul", "sum", "softmax", "rms_norm", "layer_norm", "attention"}
OPS = OPS_WITH_SUMS | {"gelu", "exp", "add", "mul", "pad_reflect_1d"}
METHODS = {"sequential", "pairwise", "blocked", "split", "fma", "online", "welford", "flash", "torch"}


def test_the_corpus_is_large_and_covers_every_dtype_cause_and_length(torch):
    from benchmarks.corpus import build
    from benchmarks.pytorch import reference

    corpus = build(seed=0)

    for samples in (corpus.faulty, corpus.correct):
        problems = [sample.problem for sample in samples]
        lengths = [problem.length for problem in problems if problem.op in OPS_WITH_SUMS]
        assert len(samples) >= 250
        assert {sample.actual.dtype.name for sample in samples} == {"float32", "float16", "bfloat16"}
        assert {each.op for each in problems} == OPS
        assert (min(lengths), max(lengths)) == (16, 8192)

    causes = Counter(sample.cause for sample in corpus.faulty)
    assert set(causes) == CAUSES
    assert min(causes.values()) >= 10
    assert len(corpus.dropped) <= 3

    assert {sample.method for sample in corpus.correct} >= METHODS
    distributions = {sample.problem.data.distribution for sample in corpus.correct}
    assert distributions >= {"normal", "uniform", "positive", "offset", "constant", "lognormal", "student_t"}

    # A slip in a kernel that is labelled correct would be scored as a false alarm.
    for sample in corpus.correct:
        expected = reference(sample.problem)
        error = np.abs(sample.actual.astype(np.float64) - expected).max()
        assert error <= 0.02 * np.abs(expected).max(), sample.name


def test_the_detection_rates_hold(torch):
    from benchmarks.corpus import build
    from benchmarks.judges import AUTO, Judgement, judge

    def by_default(sample):
        problem = sample.problem
        report = ulpwatch.verify(problem.op, problem.inputs, sample.actual, problem.params)
        return Judgement(sample, report.to_dict(), {AUTO: report.passed})

    corpus = build(seed=101)
    faulty, correct = (list(map(by_default, samples)) for samples in (corpus.faulty, corpus.correct))
    # The benchmark also asks other tools' rules, which takes as long again. Here they need only work.
    for each in {(each.sample.problem.op, each.sample.problem.dtype): each for each in faulty}.values():
        assert judge(each.sample).report == each.report
    assert [each.sample.name for each in correct if each.caught] == []
    assert sum(not each.caught for each in faulty) <= 2
    assert sum(each.named for each in faulty) >= 278
    assert sum(each.misnamed for each in faulty) <= 7


def test_the_rates_for_functions_hold(torch):
    from benchmarks.functions.__main__ import judge
    from benchmarks.functions.samples import build

    need(find_spec("triton"), "some kernels are Triton's: .venv/bin/pip install triton")
    corpus = build(seed=101, only="/float16/backward", compiled=False)
    correct = [judge(sample) for sample in corpus.correct if "/eager/" not in sample.name]
    assert {each.sample.name.split("/")[1] for each in correct} == {"fused", "triton"}
    assert [each.sample.name for each in correct if each.status != "passed"] == []
    faulty = [judge(sample) for sample in corpus.faulty[::6]]
    assert [each.sample.name for each in faulty if each.status != "failed"] == []
    assert sum(each.cause == each.sample.cause for each in faulty) >= 0.7 * len(faulty) >= 10

"""Scores `verify_model` on correct and faulty ports of distilgpt2, all-MiniLM-L6-v2 and resnet18.

Needs torch, torchvision, transformers, timm, onnx, onnxscript and onnxruntime, a C++ compiler for
torch.compile, and Linux for the memory figures. The first run downloads the models from Hugging Face.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from benchmarks.markdown import print_table
from benchmarks.models import bugs, correct, cost, pretrained
from benchmarks.models.port import Verdict
from benchmarks.options import corpus_parser, start

SECTIONS = ("correct", "faulty", "cost")
OUTCOMES = ("located", "wrong module", "missed")


def _code(name: str | None) -> str:
    return f"`{name}`" if name else ""


def _explain(mistakes: Iterable[tuple[str, Verdict]], options: argparse.Namespace) -> None:
    for name, verdict in mistakes:
        if options.verbose or verdict.status == "raised":
            print(f"- `{name}` {verdict.status}: {verdict.message}")


def _correct(ports: Sequence[correct.CorrectPort], options: argparse.Namespace) -> None:
    print(
        "\n## Correct ports\n\nWhole models, against the float32 reference. "
        "Under `two-steps` and `cache`, distilgpt2 has no vocabulary projection.\n"
    )
    row = print_table(
        ["port", "ulpwatch", "first failure", "seconds", "layers that `assert_close` rejects", "final error"]
    )
    mistakes = []
    for port in ports:
        result = port.run(options.seed)
        verdict = result.verdict
        rejected = f"{result.rejected_layers} of {result.layers}"
        timed = [_code(port.name), verdict.status, _code(verdict.module), f"{verdict.seconds:.1f}"]
        row([*timed, rejected, f"{result.final_error:.1e}"])
        if verdict.status != "passed":
            mistakes.append((port.name, verdict))
    print(
        f"\nPassed: {len(ports) - len(mistakes)} of {len(ports)}. `assert_close` has its default tolerance "
        "for the port's dtype, and compares forward passes only. The final error is the last compared "
        "layer's RMS error over its RMS.\n"
    )
    _explain(mistakes, options)


def _size(size: float) -> str:
    return "unbounded" if math.isinf(size) else f"{size:,.0f}" if size >= 10 else f"{size:.2f}"


def _faulty(planted: Sequence[bugs.Bug], options: argparse.Namespace) -> None:
    print(
        f"\n## Planted bugs\n\nModel-labelled. The transformers are cut to their first "
        f"{pretrained.CUT_BLOCKS} blocks, and distilgpt2 has its vocabulary projection only under `head`. "
        "A bug's size is the RMS error that it adds to its module, over the RMS rounding error of that "
        "module in a correct port.\n"
    )
    row = print_table(["bug", "module", "size", "outcome", "named instead", "first cause", "seconds"])
    results = {}
    for bug in planted:
        torch.manual_seed(options.seed)
        results[bug.name] = result = bug.run(options.seed)
        verdict = result.verdict
        instead = _code(verdict.module) if result.outcome == "wrong module" else ""
        planted_as = [_code(bug.name), _code(bug.module), _size(result.size)]
        row([*planted_as, result.outcome, instead, verdict.cause, f"{verdict.seconds:.1f}"])
    print()
    row = print_table(["bugs", "count", *OUTCOMES, "no verdict"])
    groups = {
        "at least as large as rounding": [x for x in results.values() if x.size >= 1],
        "smaller than rounding": [x for x in results.values() if x.size < 1],
        "all": list(results.values()),
    }
    for group, members in groups.items():
        counts = Counter(x.outcome for x in members)
        located, wrong, missed = (counts[outcome] for outcome in OUTCOMES)
        share = f"{located} ({located / len(members):.1%})" if members else 0
        row([group, len(members), share, wrong, missed, len(members) - located - wrong - missed])
    print()
    _explain(((name, x.verdict) for name, x in results.items() if x.outcome != "located"), options)


def _cost(dtypes: dict[str, torch.dtype], options: argparse.Namespace) -> None:
    print(f"\n## Cost\n\nThe whole of {cost.MODEL} on {cost.TOKENS} tokens, on one thread.\n")
    row = print_table(["port", "ulpwatch", "seconds", "MiB with both models loaded", "peak MiB"])
    mistakes = []
    for name, dtype in dtypes.items():
        result = cost.measure(dtype, options.seed)
        verdict = result.verdict
        row([_code(name), verdict.status, f"{verdict.seconds:.1f}", result.mib_before, result.mib_peak])
        if verdict.status != "passed":
            mistakes.append((name, verdict))
    print()
    _explain(mistakes, options)


def main() -> None:
    parser = corpus_parser("models", __doc__, "minilm/float16")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--models", nargs="+", choices=pretrained.HUB_NAMES, default=pretrained.HUB_NAMES)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow")
    options = start(parser)

    def wanted(section: str, name: str) -> bool:
        return (
            section in options.sections
            and name.split("/")[0] in options.models
            and options.only in f"{section}/{name}"
            and not (options.no_compile and "/compiled" in name)
        )

    ports = [port for port in correct.PORTS if wanted("correct", port.name)]
    planted = [bug for bug in bugs.BUGS if wanted("faulty", bug.name)]
    timed = {f"{cost.MODEL}/{name}": getattr(torch, name) for name in ("float32", "bfloat16")}
    timed = {name: dtype for name, dtype in timed.items() if wanted("cost", name)}
    if not (ports or planted or timed):
        parser.error("no port or bug matches these options")
    print(
        f"Seed {options.seed}. distilgpt2 reads {pretrained.TOKENS} tokens, MiniLM a padded batch of two "
        f"sentences of up to {pretrained.TOKENS}, and resnet18 two synthetic images of "
        f"{pretrained.IMAGE_SIDE}x{pretrained.IMAGE_SIDE}."
    )
    for section, rows in ((_correct, ports), (_faulty, planted), (_cost, timed)):
        if rows:
            section(rows, options)


if __name__ == "__main__":
    main()

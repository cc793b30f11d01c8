"""PyTorch functions as references, and backward passes."""

import copy
import functools
import math

import numpy as np
import pytest

import ulpwatch
from ulpwatch import InputError
from ulpwatch.execution.check import without_diagnosis

# test_benchmarks.py has float16.
DTYPES = ["float32", "bfloat16"]


@pytest.fixture(autouse=True)
def one_thread(torch):
    """On tensors this small, other threads only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def normal(torch):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype="float32": torch.randn(shape, generator=generator).to(getattr(torch, dtype))


def verdicts(report):
    return {name: part["status"] for name, part in report.to_dict()["parts"].items()}


def first_finding(report):
    return report.to_dict()["findings"][0]


def problems(torch):
    f = torch.nn.functional

    def attention(q, k, v):
        scores = (q @ k.mT / 4).masked_fill(torch.ones(40, 40).triu(1).bool(), -math.inf)
        return scores.float().softmax(-1).to(q.dtype) @ v

    def experts(x, gate, weights):
        share, chosen = (x @ gate).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for expert, weight in enumerate(weights):
            token, slot = torch.where(chosen == expert)
            out.index_add_(0, token, x[token] @ weight * share[token, slot, None])
        return out

    def rope(x):
        angles = torch.outer(torch.arange(len(x)), 1e4 ** -torch.linspace(0, 1, 16))
        pairs = torch.view_as_complex(x.float().reshape(-1, 16, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(1).type_as(x)

    def in_place(x):
        y = x.clone()
        y[:, ::2] *= 2
        return y.t_().unsqueeze_(0).sin_()

    heads = dict.fromkeys("qkv", (1, 2, 40, 16))
    return {
        "add_norm": (lambda x, r: f.rms_norm(x + r, (200,), eps=1e-6), {"x": (20, 200), "r": (20, 200)}),
        "layer_norm": (lambda x, w, b: f.layer_norm(x, (90,), w, b), {"x": (30, 90), "w": (90,), "b": (90,)}),
        "geglu": (lambda a, b: f.gelu(a) * b, {"a": (30, 90), "b": (30, 90)}),
        "loss": (lambda x: f.cross_entropy(x, torch.arange(30)), {"x": (30, 90)}),
        "fused_attention": (lambda q, k, v: f.scaled_dot_product_attention(q, k, v, is_causal=True), heads),
        "attention": (attention, heads),
        "mlp": (lambda x, a, b: (x @ a).relu() @ b, {"x": (40, 64), "a": (64, 100), "b": (100, 30)}),
        "experts": (experts, {"x": (60, 16), "gate": (16, 4), "weights": (4, 16, 16)}),
        "pooling": (lambda x, w: f.max_pool2d(f.conv2d(x, w), 2), {"x": (2, 3, 12, 12), "w": (4, 3, 3, 3)}),
        "windows": (lambda x: f.unfold(f.avg_pool2d(x, 3, 1), 3), {"x": (2, 3, 10, 10)}),
        "grouped_attention": (
            lambda q, k, v: f.scaled_dot_product_attention(3 * q, k, v, enable_gqa=True),
            {"q": (1, 4, 100, 32), "k": (1, 1, 60, 32), "v": (1, 1, 60, 32)},
        ),
        "confident": (lambda x: (4 * x).log_softmax(-1), {"x": (30, 5)}),
        "scans": (lambda x: (x.cumsum(-1), x.logcumsumexp(0)), {"x": (5, 300)}),
        "gather": (lambda x: x.gather(0, torch.arange(600).reshape(60, 10) % 7), {"x": (7, 10)}),
        "rope": (rope, {"x": (50, 32)}),
        "in_place": (in_place, {"x": (20, 30)}),
        "control_flow": (lambda x: x / x.norm().item() if x.sum() > -1e4 else x, {"x": (20, 30)}),
    }


PROBLEMS = """
    add_norm layer_norm geglu loss fused_attention attention mlp experts pooling scans gather rope in_place
    control_flow windows grouped_attention confident
"""


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PROBLEMS.split())
def test_eager_pytorch_passes_and_a_gradient_that_is_too_large_fails(torch, normal, name, dtype):
    function, shapes = problems(torch)[name]
    inputs = {key: normal(*shape, dtype=dtype) for key, shape in shapes.items()}
    report = ulpwatch.assert_kernel(function, function, inputs, backward=True)
    assert {f"grad_{key}" for key in shapes} <= verdicts(report).keys()
    first = next(iter(shapes))

    def kernel(**tensors):
        tensors[first].register_hook(lambda gradient: gradient * (1.25 if dtype == "bfloat16" else 1.05))
        return function(**tensors)

    with without_diagnosis():
        found = verdicts(ulpwatch.verify_kernel(kernel, function, inputs, backward=True))
    assert [key for key, status in found.items() if status != "passed"] == [f"grad_{first}"]


def rms_norm(x, weight):
    scale = ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt()
    return x * scale * weight


def fused_rms_norm(torch, bug=""):
    class RmsNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            ctx.save_for_backward(x, weight, scale)
            return (x * scale * weight).to(x.dtype)

        @staticmethod
        def backward(ctx, upstream):
            x, weight, scale = ctx.saved_tensors
            if bug == "strides":
                upstream = upstream.as_strided(x.shape, x.stride())
            if bug == "expanded" and 0 in upstream.stride():
                upstream = upstream.as_strided(x.shape, x.stride())
            if bug == "rows" and upstream.stride(1) == 0:
                upstream = upstream[0, 0].expand(x.shape)
            if bug == "first":
                upstream = upstream[0, 0].expand(x.shape)
            unit, weighted = x * scale, upstream.float() * weight
            projection = 0 if bug == "projection" else unit * (weighted * unit).mean(-1, keepdim=True)
            of_weight = None if bug == "none" else (upstream * unit).sum(0)
            if bug == "overwrites":
                upstream.mul_(2)
            return (weighted - projection) * scale, of_weight

    return RmsNorm.apply


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("bug", "cause", "words"),
    [
        ("projection", "missing_term", "of test_torch_functions.py, `"),
        ("first", "formula", "the first value of the upstream gradient grad_out used for all"),
        ("strides", "strides", "wrong for a strided one"),
        ("expanded", "strides", "wrong for an expanded one"),
        ("rows", "strides", "whose last stride is 0"),
        ("none", "zeros", "In grad_weight"),
        ("overwrites", "input_modified", "The kernel changed grad_out"),
    ],
)
def test_a_bug_in_a_backward_pass_is_named(torch, normal, dtype, bug, cause, words):
    inputs = {"x": normal(24, 100, dtype=dtype), "weight": normal(100, dtype=dtype)}
    assert ulpwatch.verify_kernel(fused_rms_norm(torch, bug), rms_norm, inputs)
    finding = first_finding(
        ulpwatch.verify_kernel(fused_rms_norm(torch, bug), rms_norm, inputs, backward=True)
    )
    assert finding["cause"] == cause
    assert words in finding["message"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fused_kernel_passes_against_a_function_an_op_and_an_autograd_function(torch, normal, dtype):
    inputs = {"x": normal(24, 100, dtype=dtype), "weight": normal(100, dtype=dtype)}
    for reference in (rms_norm, "rms_norm", fused_rms_norm(torch)):
        report = ulpwatch.verify_kernel(fused_rms_norm(torch), reference, inputs, backward=True)
        assert verdicts(report) == {"grad_x": "passed", "grad_weight": "passed"}


def test_only_the_inputs_that_require_a_gradient_get_one(torch, normal):
    inputs = {"x": normal(4, 50), "weight": normal(50).requires_grad_()}
    with torch.inference_mode():
        assert verdicts(ulpwatch.verify_kernel(rms_norm, rms_norm, inputs, backward=True)) == {
            "grad_weight": "passed"
        }
    assert inputs["weight"].grad is None


def test_an_output_that_only_the_kernel_detaches_fails(torch, normal):
    kernel, reference = (lambda x: (x.exp(), x.sin().detach())), (lambda x: (x.exp(), x.sin()))
    report = ulpwatch.verify_kernel(kernel, reference, {"x": normal(9)}, backward=True).to_dict()
    assert (report["status"], report["warnings"][0]["code"]) == ("failed", "detached")
    assert ulpwatch.verify_kernel(kernel, kernel, {"x": normal(9)}, backward=True)


def test_state_that_the_kernel_does_not_update_fails(torch, normal):
    def reference(x, mean):
        mean.lerp_(x.mean(0), 0.1)
        return x.sub_(x.mean(0))

    report = ulpwatch.verify_kernel(
        lambda x, mean: x - x.mean(0), reference, {"x": normal(9, 9), "mean": normal(9)}
    )
    assert verdicts(report) == {"mean": "failed"}


def test_writes_through_aliases_are_followed(torch, normal):
    whole = torch.zeros(2, 50)
    row = whole[0]

    def assigned(x):
        y = x.clone()
        y.data = y.data + 1
        return y

    def through_bits(x):
        y = x.clone()
        y.view(torch.int32)[10:].bitwise_and_(-8192)
        return y

    def through_a_closure(x):
        row.copy_(x + 1)
        return whole.sum(0)

    x = normal(50)
    for function in (assigned, through_bits, through_a_closure):
        assert not ulpwatch.verify(function, {"x": x}, x)
        assert not whole.any()
        assert ulpwatch.verify(function, {"x": x}, function(x))
        whole.zero_()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_chain_of_choices_keeps_to_real_outcomes(torch, normal, dtype):
    def quantised(x):
        return (x / (x.abs().amax(-1, keepdim=True) / 127)).round().to(torch.int8)

    def rounded(x):
        return (x * 10.3).round().to(torch.int8)

    x = normal(64, 128, dtype="bfloat16").to(getattr(torch, dtype))
    for function in (quantised, lambda x: x.softmax(-1).argsort(-1)):
        assert ulpwatch.verify_kernel(function, function, {"x": x})
    tie = {"x": torch.tensor([2.5]) / 10.3}
    assert [n for n in range(9) if ulpwatch.verify(rounded, tie, torch.tensor([n], dtype=torch.int8))] == [
        2,
        3,
    ]


def test_tied_maxima_share_one_gradient(torch):
    def gradient(x):
        return torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), 3.0)

    outputs = [[0.0, 3, 0], [0.0, 0, 3], [0.0, 3, 3], [0.0, 0, 0]]
    found = [
        ulpwatch.verify(gradient, {"x": torch.tensor([1.0, 5, 5])}, torch.tensor(x)).passed for x in outputs
    ]
    assert found == [True, True, False, False]


def test_a_compiled_reference_runs_eagerly(torch, normal):
    def refuses(graph, inputs):
        raise AssertionError("compiled")

    x = normal(9)
    assert ulpwatch.verify(torch.compile(lambda x: x.exp(), backend=refuses), {"x": x}, x.exp())


def test_a_skipped_or_shifted_mask_is_named(torch, normal):
    attend = torch.nn.functional.scaled_dot_product_attention
    inputs = {name: normal(1, 2, 40, 16, dtype="bfloat16") for name in "qkv"}
    for mask, words in [(None, "mask"), (torch.ones(40, 40).tril(1).bool(), "mask off by one")]:
        out = attend(*inputs.values(), attn_mask=mask)
        finding = first_finding(ulpwatch.verify(lambda q, k, v: attend(q, k, v, is_causal=True), inputs, out))
        assert finding["cause"] == "formula"
        assert words in finding["message"]


def test_a_reference_may_call_autograd_itself(torch, normal):
    def gradient(x, upstream):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.softmax(-1), x, upstream)[0]

    x, upstream = normal(20, 50), normal(20, 50)
    weights, inputs = x.softmax(-1), {"x": x, "upstream": upstream}
    assert ulpwatch.verify(
        gradient, inputs, weights * (upstream - (weights * upstream).sum(-1, keepdim=True))
    )
    assert first_finding(ulpwatch.verify(gradient, inputs, weights * upstream))["cause"] == "missing_term"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_module_is_a_reference_and_keeps_its_state(torch, normal, dtype):
    nn = torch.nn
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(10), layer).to(getattr(torch, dtype))
    twin, before, x = copy.deepcopy(model), copy.deepcopy(model.state_dict()), normal(4, 10, 16, dtype=dtype)
    assert ulpwatch.verify_kernel(twin, model, {"x": x}, backward=True)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    twin[1].eps = 0.1
    with without_diagnosis():
        assert ulpwatch.verify_kernel(twin, model, {"x": x}).status == "failed"


def test_an_optimisers_step_is_judged_in_place(torch, normal):
    def adamw(weight, gradient, foreach=False, decay=0.1):
        weight.grad = gradient
        optimiser = torch.optim.AdamW([weight], lr=0.01, weight_decay=decay, foreach=foreach)
        optimiser.step()

    inputs = {"weight": normal(500), "gradient": normal(500)}
    assert ulpwatch.verify_kernel(adamw, functools.partial(adamw, foreach=True), inputs)
    assert not ulpwatch.verify_kernel(functools.partial(adamw, decay=0.11), adamw, inputs)


def test_relus_gradient_and_top_k_may_go_either_way_at_a_tie(torch, normal):
    def shifted(x, shift):
        return (x * 0.1 - shift).relu()

    x = normal(200)
    inputs = {"x": x.requires_grad_(), "shift": (x.detach() * 0.1).where(torch.arange(200) < 20, 0)}
    for nudge, status in [(2e-8, "passed"), (-2e-8, "passed"), (2, "failed")]:

        def kernel(x, shift, nudge=nudge):
            before = x * 0.1 - shift
            return before * (before.double() + nudge * x.abs() / 10 > 0)

        assert ulpwatch.verify_kernel(kernel, shifted, inputs, backward=True).status == status
    scores = torch.tensor([[5.0, 2, 2, 1]]).bfloat16()
    for indices, status in [([0, 1], "passed"), ([0, 2], "passed"), ([0, 3], "failed"), ([0, 0], "failed")]:
        assert (
            ulpwatch.verify(lambda x: x.topk(2)[1], {"x": scores}, torch.tensor([indices])).status == status
        )


def test_random_ops_need_a_seed(torch, normal):
    def unseeded(x):
        return torch.nn.functional.dropout(x, 1e-9)

    def seeded(x):
        return x * torch.rand(x.shape, generator=torch.Generator().manual_seed(1))

    report = ulpwatch.verify_kernel(unseeded, unseeded, {"x": normal(9)})
    assert (report.status, "bernoulli is not seeded" in report.summary()) == ("unchecked", True)
    assert ulpwatch.verify_kernel(seeded, seeded, {"x": normal(9)})


def test_a_reference_may_use_the_other_framework(torch, normal):
    x = normal(10, 30)
    assert ulpwatch.verify_kernel(lambda x: x.exp(), lambda x: np.exp(x.astype(np.float64)), {"x": x})
    assert ulpwatch.verify(lambda x: torch.softmax(x, -1), {"x": x.numpy()}, x.softmax(-1))
    assert ulpwatch.verify(lambda x: (x / np.sqrt(4)).softmax(-1), {"x": x}, (x / 2).softmax(-1))
    assert ulpwatch.verify(torch.softmax, {"x": x}, x.softmax(0), params={"dim": 0})


def test_a_tensor_that_the_reference_caches_works_afterwards(torch, normal):
    table = functools.cache(lambda: torch.arange(30) * 0.5)
    x = normal(30)
    assert ulpwatch.verify(lambda x: x * table(), {"x": x}, x * torch.arange(30) * 0.5)
    assert (table() + 1).tolist()[:2] == [1, 1.5]


def test_a_backward_pass_that_cannot_be_checked_is_refused(torch, normal):
    x = normal(5)
    for kernel, reference, inputs, words in [
        (lambda x: x.detach(), torch.clone, {"x": x}, "cannot differentiate any output of the kernel"),
        (torch.clone, lambda x: x.detach(), {"x": x}, "cannot differentiate any output of the reference"),
        (np.exp, np.exp, {"x": x.numpy()}, "must be PyTorch tensors"),
        (torch.floor, "floor", {"x": x}, "floor has no built-in gradient"),
    ]:
        with pytest.raises(InputError, match=words):
            ulpwatch.verify_kernel(kernel, reference, inputs, backward=True)


def test_a_reference_may_unpack_a_float4_tensor_from_its_bytes(torch):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def product(x, w, order=1):
        packed = w.t().view(torch.uint8)
        return x @ values[torch.stack([packed & 15, packed >> 4][::order], -1).flatten(1).long()].t()

    w = torch.randint(0, 256, (8, 32), dtype=torch.uint8).view(torch.float4_e2m1fn_x2).t()
    inputs = {"x": torch.randn(5, 64), "w": w}
    assert ulpwatch.verify_kernel(product, product, inputs)
    assert not ulpwatch.verify_kernel(lambda x, w: product(x, w, -1), product, inputs)


@pytest.mark.parametrize("folds", [False, True])
def test_a_sum_may_start_at_a_large_bias(torch, normal, folds):
    x, w, b = normal(32, 512), normal(512, 32) / 1000, normal(32) + 4
    total = b.expand(32, 32).clone()
    for k in range(512):
        total += x[:, k, None] * w[k] * (2 if folds else 1)
    reference = (lambda x, w, b: x @ w * 2 + b) if folds else (lambda x, w, b: torch.addmm(b, x, w))
    ulpwatch.assert_op(reference, {"x": x, "w": w, "b": b}, total)
    with without_diagnosis():
        assert ulpwatch.verify(reference, {"x": x, "w": w, "b": b}, total * (1 + 1e-5)).status == "failed"


def test_a_grouped_product_and_its_gradients(torch, normal):
    def grouped(x, w):
        return torch._grouped_mm(x, w, torch.tensor([8, 8, 24], dtype=torch.int32))

    def looped(x, w):
        return torch.cat([x[:8] @ w[0], x[8:] @ w[2]])

    ulpwatch.assert_kernel(looped, grouped, {"x": normal(24, 16), "w": normal(3, 16, 8)}, backward=True)


def test_layer_norms_gradient_may_round_each_subnormal_term(torch, normal):
    def norm(x, w):
        return torch.nn.functional.layer_norm(x, (64,), w) * 2**-23

    inputs = {"x": normal(1024, 64, dtype="float16"), "w": normal(64, dtype="float16") * 512}
    report = ulpwatch.assert_kernel(norm, norm, inputs, backward=True).to_dict()
    tests = {x["test"]: x["value"] for x in report["parts"]["grad_w"]["checks"][0]["details"]["tests"]}
    # In the model's standard deviations. Without those roundings it is 1.4.
    assert tests["rms"] < 1.15


@pytest.mark.parametrize(("dtype", "too_large"), [("float32", 1.00002), ("bfloat16", 1.04)])
def test_a_batch_norm_may_fold_its_mean_into_its_bias(torch, normal, dtype, too_large):
    def evaluated(x, mean, variance, weight):
        return torch.nn.functional.batch_norm(x, mean, variance, weight)

    mean = normal(16, dtype=dtype) + 100
    # So near the mean that every difference from it is exact.
    inputs = {"x": mean + normal(64, 16, dtype=dtype), "mean": mean, "variance": mean / 100}
    inputs["weight"] = normal(16, dtype=dtype)
    output = evaluated(**inputs)
    assert ulpwatch.verify(evaluated, inputs, output)
    assert ulpwatch.verify(evaluated, inputs, output * too_large).failed

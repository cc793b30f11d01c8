"""An optimiser step, a cumulative sum and a gated linear recurrence."""

from typing import ClassVar

import torch
from torch.nn import functional

from benchmarks.functions.kernel import TILE, Kernel
from benchmarks.functions.problem import Draw, Problem


def adamw(param, grad, exp_avg, exp_avg_sq, lr, beta1, beta2, eps, weight_decay, step):
    p, g, m, v = (x.float().clone() for x in (param, grad, exp_avg, exp_avg_sq))
    p.mul_(1 - lr * weight_decay)
    m.lerp_(g, 1 - beta1)
    v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    denominator = (v.sqrt() / (1 - beta2**step) ** 0.5).add_(eps)
    p.addcdiv_(m, denominator, value=-lr / (1 - beta1**step))
    return {"param": p.to(param.dtype), "exp_avg": m.to(param.dtype), "exp_avg_sq": v.to(param.dtype)}


def cumulative_decay(gate):
    return functional.logsigmoid(gate.float()).cumsum(-1).to(gate.dtype)


def linear_recurrence(x, decay):
    state, states = torch.zeros_like(x[0]), []
    for x_t, decay_t in zip(x.unbind(), decay.unbind(), strict=True):
        state = decay_t * state + x_t
        states.append(state)
    return torch.stack(states)


class AdamW(Kernel):
    forward_bugs: ClassVar = {
        "weight_decay_dropped": "missing_term",
        "weight_decay_in_gradient": "formula",
        "bias_correction_skipped": "formula",
        "step_off_by_one": "formula",
        "eps_under_root": "formula",
        "beta2_of_0.999": "formula",
        "update_in_bfloat16": "low_precision",
    }

    def forward(self, param, grad, exp_avg, exp_avg_sq, lr, beta1, beta2, eps, weight_decay, step):
        step -= self.bug == "step_off_by_one"
        if self.bug == "beta2_of_0.999":
            beta2 = 0.999
        if self.bug == "weight_decay_in_gradient":
            grad, weight_decay = grad + weight_decay * param, 0
        m = beta1 * exp_avg + (1 - beta1) * grad
        v = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
        m_hat = m / (1 - self.unless("bias_correction_skipped", beta1**step))
        v_hat = v / (1 - self.unless("bias_correction_skipped", beta2**step))
        root = (v_hat + eps).sqrt() if self.bug == "eps_under_root" else v_hat.sqrt() + eps
        update = self.narrowed("update_in_bfloat16", m_hat / root)
        param = param - lr * (update + self.unless("weight_decay_dropped", weight_decay * param))
        return {"param": param, "exp_avg": m, "exp_avg_sq": v}


class CumulativeDecay(Kernel):
    """A scan by doubling within each tile, plus the total of the tiles before it."""

    forward_bugs: ClassVar = {
        "carry_dropped": "missing_term",
        "carry_in_bfloat16": "low_precision",
        "exclusive_scan": "shifted",
    }
    backward_bugs: ClassVar = {"backward_scans_forwards": "formula", "dgate_sigmoid_not_negated": "formula"}

    def scan(self, x):
        carry, tiles = torch.zeros_like(x[:, :1]), []
        for tile in x.split(TILE, 1):
            for distance in (1, 2, 4, 8):
                tile = tile + functional.pad(tile, (distance, 0))[:, :-distance]
            tiles.append(tile + self.unless("carry_dropped", carry))
            carry = self.narrowed("carry_in_bfloat16", tiles[-1][:, -1:])
        return torch.cat(tiles, 1)

    def forward(self, gate):
        self.saved = gate
        sums = self.scan(gate.clamp(max=0) - torch.log1p(torch.exp(-gate.abs())))
        return functional.pad(sums, (1, -1)) if self.bug == "exclusive_scan" else sums

    def backward(self, dy):
        sums = self.scan(dy) if self.bug == "backward_scans_forwards" else self.scan(dy.flip(1)).flip(1)
        slope = torch.sigmoid(self.saved if self.bug == "dgate_sigmoid_not_negated" else -self.saved)
        return {"gate": sums * slope}


class LinearRecurrence(Kernel):
    forward_bugs: ClassVar = {
        "state_reset_each_chunk": "missing_term",
        "state_in_float16": "low_precision",
        "decay_after_input": "formula",
    }
    backward_bugs: ClassVar = {"ddecay_from_current_state": "formula", "dstate_with_own_decay": "formula"}

    def forward(self, x, decay):
        state, states = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            if t % 8 == 0:
                state = self.unless("state_reset_each_chunk", state)
            state = decay[t] * (state + x[t]) if self.bug == "decay_after_input" else decay[t] * state + x[t]
            state = self.narrowed("state_in_float16", state)
            states.append(state)
        self.saved = decay, self.stored(torch.stack(states))
        return torch.stack(states)

    def backward(self, dy):
        decay, states = self.saved
        dx = dy.clone()
        for t in reversed(range(len(dy) - 1)):
            dx[t] += decay[t if self.bug == "dstate_with_own_decay" else t + 1] * dx[t + 1]
        previous = torch.cat((torch.zeros_like(states[:1]), states[:-1]))
        return {"x": dx, "decay": dx * (states if self.bug == "ddecay_from_current_state" else previous)}


def _adamw_inputs(draw: Draw):
    shape, scale = (draw.size(35, 70), draw.size(100, 250)), draw.scale(0.03, 1)
    return {
        "param": draw.normal(*shape, scale=draw.scale(0.02, 0.3)),
        "grad": draw.normal(*shape, scale=scale),
        "exp_avg": draw.normal(*shape, scale=0.2 * scale),
        "exp_avg_sq": 0.3 * draw.normal(*shape, 6, scale=scale).square().mean(-1),
    }


def _decay_inputs(draw: Draw):
    return {"gate": draw.normal(draw.size(35, 60), draw.size(100, 400), scale=draw.scale(0.5, 2), mean=2)}


def _recurrence_inputs(draw: Draw):
    # One length, since torch.compile unrolls the reference's loop.
    shape = 13, draw.size(200, 700)
    x = draw.normal(*shape, scale=draw.scale(0.3, 3))
    return {"x": x, "decay": draw.normal(*shape, mean=2).sigmoid()}


_ADAMW = {"lr": 3e-3, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.1, "step": 7}
PROBLEMS = (
    Problem("adamw", adamw, _adamw_inputs, AdamW, (), _ADAMW),
    Problem("cumulative_decay", cumulative_decay, _decay_inputs, CumulativeDecay, ("gate",)),
    Problem("linear_recurrence", linear_recurrence, _recurrence_inputs, LinearRecurrence, ("x", "decay")),
)

"""Random attention inputs, evaluated by the ops and by the fp64 reference."""

from dataclasses import dataclass

import torch

from hf_rope_ext import ops
from tests.measures import error


@dataclass
class Case:
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    queries: int = 75
    past: int = 0
    dim: int = 32
    rotary: int = 16
    gamma: float | None = 0.05  # None: no envelope at all
    eta: float = 0.1
    length_scale: float | None = 16.0
    alibi: bool = False
    layout: str = "full"  # left, right, holes or packed
    window: int | None = None
    sinks: bool = False  # learned sink logits, the last of `inputs`
    offset: int = 0
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def __post_init__(self):
        generator = torch.Generator().manual_seed(1)
        keys = self.queries + self.past

        def sample_normal(heads, tokens):
            return torch.randn(self.batch, tokens, heads, self.dim, generator=generator).to(self.dtype).transpose(1, 2)

        self.grad_output = sample_normal(self.heads, self.queries)
        self.inputs = [
            sample_normal(self.heads, self.queries),
            sample_normal(self.kv_heads, keys),
            sample_normal(self.kv_heads, keys),
        ]
        if self.gamma is not None:
            shape = self.kv_heads, self.rotary // 4
            self.inputs.append(self.gamma * torch.rand(shape, generator=generator))
            self.inputs.append(self.eta * torch.randn(shape, generator=generator))
        if self.sinks:
            self.inputs.append(2 + torch.randn(self.heads, generator=generator))
        self.inv_freq = 1 / 10_000 ** (torch.arange(0, self.rotary, 2) / self.rotary)
        self.positions = torch.arange(keys)[None] + self.offset

        slots = torch.arange(keys).expand(self.batch, -1)
        boundary = torch.randint(keys, (self.batch, 1), generator=generator)
        uniform = torch.rand(self.batch, keys, generator=generator)
        masks = {"left": slots >= boundary, "right": slots <= boundary, "holes": (uniform > 0.3) | (slots == 0)}
        self.mask = masks.get(self.layout, slots >= 0)
        self.starts = (uniform < 4 / keys) & (slots > self.past) if self.layout == "packed" else None

    def build_envelope(self, parameters):
        slopes = ops.alibi_slopes(self.heads) if self.alibi else None
        return None if self.gamma is None else ops.Envelope(*parameters[:2], self.length_scale, slopes)

    def get_sink_logits(self, parameters):
        return parameters[-1] if self.sinks else None

    def compute_actual(self, q, k, v, *parameters):
        phases = ops.phases(self.positions.to(q.device), self.inv_freq)
        query_phases = phases[:, self.past :]
        order = None
        if self.layout != "full" or self.window:
            starts = None if self.starts is None else self.starts[:, self.past :]
            order = ops.TokenOrder.of(self.mask, self.queries, starts=starts).to(q.device)
            order = order.within(self.window, self.past) if self.window else order
        sinks = {"sink_logits": parameters[-1]} if self.sinks else {}
        q, k = ops.rotate(q, ops.Rotation.of(query_phases)), ops.rotate(k, ops.Rotation.of(phases))
        return ops.lag_attention(
            q, k, v, self.build_envelope(parameters), twist=ops.twist(query_phases), order=order, **sinks
        )

    def compute_expected(self, q, k, v, *parameters):
        phases = self.positions[..., None].double() * self.inv_freq.double()
        documents = None if self.starts is None else self.starts.cumsum(-1)
        logits = ops.reference_logits(
            q, k, phases, self.build_envelope(parameters), mask=self.mask, documents=documents
        )
        if self.window:
            slots = torch.arange(k.shape[2])
            logits = logits.masked_fill(slots[self.past :, None] - slots >= self.window, -torch.inf)
        return self.attend_logits(logits, v, parameters)

    def attend_logits(self, logits, v, parameters):
        if self.sinks:
            logits = torch.cat([logits, parameters[-1].double().view(-1, 1, 1).expand_as(logits[..., :1])], 3)
            v = torch.nn.functional.pad(v, (0, 0, 0, 1))
        return ops.reference_attention(logits, v)

    def compute_outputs(self):
        with torch.no_grad():
            return self.compute_actual(*(x.to(self.device) for x in self.inputs)), self.compute_expected(*self.inputs)

    def compute_gradients(self, attend=None):
        """Return (actual, expected) for the output and for the gradients of q, k, v, γ and η."""

        def differentiate(function, inputs):
            inputs = [x.detach().requires_grad_() for x in inputs]
            out = function(*inputs)
            return [out, *torch.autograd.grad(out, inputs, self.grad_output.to(out))]

        actual = differentiate(attend or self.compute_actual, [x.to(self.device) for x in self.inputs])
        return list(zip(actual, differentiate(self.compute_expected, [x.double() for x in self.inputs]), strict=True))

    def compute_errors(self, attend=None):
        """Errors of the output and each gradient. If any gradient is 0, as with one visible key, they are pooled."""
        (out, expected), *grads = self.compute_gradients(attend)
        if not expected.any():  # no query sees a key
            return [float(x.abs().max()) for x in (out.detach(), *(actual for actual, _ in grads))]
        if any(exact.norm() < 1e-9 for _, exact in grads):
            grads = [[torch.cat([x.flatten() for x in side]) for side in zip(*grads, strict=True)]]
        return [error(out, expected), *(error(*pair) for pair in grads)]

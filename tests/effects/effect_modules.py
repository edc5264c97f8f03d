"""Modules with state, control flow and sizes that depend on data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (registers llama::)
import torch
from torch import Tensor, nn, randn, tensor
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

llama = torch.ops.llama


@dataclass
class Case:
    module: nn.Module
    calls: Sequence[tuple[str, tuple[Tensor, ...]]]
    dynamic_shapes: Any = None
    shared: bool = False
    delegated: bool = False


def forward(*calls: tuple[Tensor, ...]) -> list[tuple[str, tuple[Tensor, ...]]]:
    return [("forward", inputs) for inputs in calls]


class Tally(nn.Module):
    """Three methods over one buffer, of which one only reads it and one only writes it."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))

    def add(self, x: Tensor) -> Tensor:
        return self.total.add_(x) * 2

    def peek(self, x: Tensor) -> Tensor:
        return self.total.view(6) - x.view(6)

    def reset(self, x: Tensor) -> Tensor:
        self.total.copy_(x)
        return x + 1


def shared() -> Case:
    names = ["peek", "add", "add", "peek", "reset", "peek", "add"]
    return Case(Tally(), [(name, (randn(2, 3),)) for name in names], shared=True)


class Window(nn.Module):
    """A cache that starts with contents, written through a slice and through indices."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("initialised_keys", randn(2, 8, 3))
        self.register_buffer("initialised_values", randn(2, 8, 3))

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        start = position.item()
        torch._check(start >= 0)
        torch._check(start <= 6)
        self.initialised_keys.narrow(1, start, 2).copy_(x)
        self.initialised_values[:, position + torch.arange(2)] = -x
        return (self.initialised_keys * self.initialised_values).sum(2)


def cache() -> Case:
    return Case(Window(), forward(*((randn(2, 2, 3), tensor([p])) for p in (3, 0, 6, 4))))


class Decoder(nn.Module):
    """Two layers of causal attention over caches, one fused and one in pieces."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("k1", "v1", "k2", "v2"):
            self.register_buffer(name, torch.zeros(2, 12, 2, 8))
        self.angles = nn.Parameter(randn(12, 1, 8))

    def forward(self, q: Tensor, k: Tensor, position: Tensor) -> Tensor:
        start, tokens = position[0].item(), q.shape[1]
        torch._check(start >= 0)
        torch._check(start + tokens <= 12)
        q = q * self.angles.narrow(0, start, tokens)
        q = llama.sdpa_with_kv_cache(q, k, k * k, self.k1, self.v1, start, tokens, None, 0.0, True)
        llama.update_cache(-k, self.k2, start)
        llama.update_cache(k + 1, self.v2, start)
        return llama.custom_sdpa(q, self.k2, self.v2, start, None, 0.0, True, 0.4)


def decoder() -> Case:
    steps = [(0, 4), (4, 1), (5, 1), (6, 3), (2, 2), (9, 2), (11, 1)]
    calls = [(randn(2, n, 4, 8), randn(2, n, 2, 8), tensor([start])) for start, n in steps]
    tokens = {1: Dim("tokens", max=6)}
    return Case(Decoder(), forward(*calls), (tokens, tokens, None))


class Kernels(nn.Module):
    """The other llama operators, and attention that is not causal."""

    def forward(self, x: Tensor, codes: Tensor, scales: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        q, zeros = codes[:, :2].clone(), codes[..., :1] // 16
        steps = [zeros[:, :2].clone(), scales[:, :2].clone(), zeros, scales, zeros + 1, scales * 2]
        swapped = [t.transpose(1, 2).contiguous() for t in (q, codes, *steps)]
        heads = x.transpose(1, 2).contiguous()
        state, beta = (
            heads[:, :1, :1].expand(1, 1, 16, 16).contiguous(),
            heads[:, :1, :, 0].sigmoid(),
        )
        first = heads[:, :1] / 4
        return (
            llama.custom_sdpa(x[:, :2].clone(), x, x + 1, 2),
            llama.custom_sdpa(x[:, :2].clone(), x, x + 1, 2, mask),
            llama.custom_quantized_sdpa(q, codes, codes, 3, None, 0.0, True, None, *steps),
            llama.custom_quantized_sdpa(
                swapped[0], swapped[1], swapped[1], 0, mask, 0.0, False, 0.2, *swapped[2:], True
            ),
            llama.fast_hadamard_transform(x.reshape(2, 112)),
            llama.fast_hadamard_transform(x.flatten().repeat(2)[:256]),
            *llama.gated_delta_rule(heads, first, first + 1, first.sigmoid(), beta, state),
            *llama.gated_delta_rule(heads, first, first + 1, beta / 2, beta, state),
        )


def kernels() -> Case:
    codes = torch.randint(-128, 128, (1, 7, 2, 16), dtype=torch.int8)
    return Case(
        Kernels(), forward((randn(1, 7, 2, 16), codes, torch.rand(1, 7, 2, 1) / 99, randn(2, 7)))
    )


class Guarded(nn.Module):
    """Branches that would fail if they ran when they are not taken."""

    def forward(self, x: Tensor, index: Tensor) -> tuple[Tensor, ...]:
        def row(x: Tensor, index: Tensor) -> Tensor:
            return x[index].sum(0)

        def window(x: Tensor, index: Tensor) -> Tensor:
            start = index.item()
            torch._check(start >= 0)
            torch._check(start <= 2)
            return x.select(0, start) + 1

        def largest(x: Tensor, index: Tensor) -> Tensor:
            chosen = x[x > index]
            torch._check(chosen.numel() > 0)
            return x[0] + chosen.max()

        def other(x: Tensor, index: Tensor) -> Tensor:
            return -x[0]

        return (
            torch.cond(index[0] < 4, row, other, (x, index)),
            torch.cond(index[0] < 3, row, other, (x, index)),
            torch.cond(index[0] < 3, window, other, (x, index)),
            torch.cond((x > index).any(), largest, other, (x, index)),
        )


def guarded() -> Case:
    return Case(Guarded(), forward(*((randn(4, 3), tensor([i])) for i in (0, 9, 2, 3, 1 << 60, 1))))


class Nested(nn.Module):
    """A cond in a map, a scan in a cond, and a number of rows that varies."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        def either(row: Tensor) -> Tensor:
            return torch.cond(row.sum() > 0, lambda r: self.linear(r), lambda r: r.cos(), (row,))

        def running(x: Tensor) -> Tensor:
            last, steps = scan(lambda c, row: ((c + row).tanh(), c * row), x[0] * 2, x)
            return last + steps.sum(0)

        return map_rows(either, x), torch.cond(x[0, 0] > 0, running, lambda x: x.mean(0), (x,))


def nested() -> Case:
    calls = [(randn(rows, 3),) for rows in (5, 4, 4, 4, 2, 1, 3, 3)]
    return Case(Nested(), forward(*calls), ({0: Dim("rows", max=5)},))


class Selections(nn.Module):
    """Sizes that depend on data, and what is computed from them."""

    def forward(self, x: Tensor, repeats: Tensor) -> tuple[Tensor, ...]:
        mask, doubled = x > 0, x.clone()
        doubled[mask] = x[mask] * 2
        repeated = x[0].repeat_interleave(repeats)
        torch._check(repeated.numel() <= 8)
        return (
            torch.nonzero(mask),
            torch.masked_select(x, mask) + x[mask].sum(),
            x[mask[:, 0]],
            doubled,
            repeated,
        )


def selections() -> Case:
    inputs = [randn(4, 3), -torch.ones(4, 3), torch.ones(4, 3), torch.eye(4, 3)[[0, 3, 3, 3]]]
    repeats = [[1, 2, 1], [0, 0, 0], [0, 5, 1], [1, 0, 0]]
    return Case(Selections(), forward(*zip(inputs, map(tensor, repeats), strict=True)))


class Items(nn.Module):
    """Python's arithmetic on ints, floats and bools that come out of tensors."""

    def forward(self, x: Tensor, count: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
        n, g = count.item(), gain.item()
        torch._check(n >= 0)
        torch._check(n <= 6)
        return (
            x[:n] * (g * 2 + n / 4),
            x + torch.sym_max(n % 4, 2) - n // 3,
            torch.cond(n > 2, lambda x: x.sin(), lambda x: x.cos(), (x,)),
        )


def items() -> Case:
    return Case(Items(), forward(*((randn(6), tensor(n), randn(())) for n in (3, 0, 6, 1, 2))))


class Gate(nn.Module):
    """A cond whose branches are delegated, and whose result is kept."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("last", torch.zeros(2, 4))
        self.linear = nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x) + self.last
        y = torch.cond(x.sum() > 0, lambda y: y.sigmoid() + x, lambda y: y * x, (y,))
        self.last.copy_(y)
        return y + 1


def gate() -> Case:
    calls = forward(*((randn(2, 4) + shift,) for shift in (2, -2, -2, 2)))
    return Case(Gate(), calls, delegated=True)


CASES: dict[str, Callable[[], Case]] = {
    build.__name__: build
    for build in (shared, cache, decoder, kernels, guarded, nested, selections, items, gate)
}

"""Write single-operator cases, ops/<operator>-<dtype>-<k>, from PyTorch's OpInfo samples.

The default lowering decomposes many operators that have a portable kernel, and OpInfo never
calls some overloads. Cases named ops/aten.<overload>-... call those directly and keep them
whole. The portable kernels that still appear in no case are printed at the end.
"""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from case import (
    Corpus,
    Function,
    Rejected,
    command_line,
    eager_call,
    prepare_process,
    seed_all,
    write_pte_case,
)

aten = torch.ops.aten

MAX_ELEMENTS = 6000
MAX_SAMPLES = 200
OTHER_DTYPES = (torch.int64, torch.int64, torch.bool, torch.float16, torch.bfloat16)
# Random or uninitialised outputs, and families with no dense CPU lowering at all.
SKIPPED = re.compile(
    r"rand(n|int|_|$)|empty|dropout|normal($|\.)|bernoulli|multinomial|cauchy|^exponential|geometric|uniform"
    r"|rrelu|fractional|resize|jiterator|sparse|_scaled_mm|_attention_forward|triton|lowrank|svd|chunked"
    r"|^linalg\.(?!cross|diagonal|vecdot|multi_dot|norm$|vector_norm)|polynomial|bessel|polygamma|mvlgamma"
)
# Operators with many modes, which get more samples.
RICH = re.compile(
    r"conv|pool2d|\.pad|pad_nd|interpolate\.(bilinear|nearest$)|upsample|grid_sampler_2d|native_\w+_norm|getitem"
    r"|^(index_put|scatter|scatter_add|gather|cat|slice|slice_scatter|as_strided|matmul|addmm|topk|cumsum"
    r"|sum|mean|var|amax|argmax|any|clamp|where|arange|cdist|pow|softmax|div\..*|remainder)$"
)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def has_degenerate_shape(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and (tensors[0].dim() == 0 or any(t.numel() == 0 for t in tensors))


def describe(tree: Any) -> str:
    text = repr(tree_map_only(Tensor, lambda t: f"{t.dtype}{list(t.shape)}", tree))
    return re.sub(r"torch\.|'| at 0x\w+", "", text)[:240]


def write_function(
    folder: Path,
    title: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    whole: bool,
) -> None:
    """Export `function` with its tensor arguments as inputs and the other arguments baked in."""
    leaves, structure = tree_flatten((list(args), kwargs))
    inputs = tuple(
        t.detach().clone(memory_format=torch.contiguous_format) for t in tensors_in(leaves)
    )

    def forward(*tensors: Tensor) -> list[Tensor]:
        supply = iter(tensors)
        positional, named = tree_unflatten(
            [next(supply) if isinstance(x, Tensor) else x for x in leaves], structure
        )
        return [
            torch.view_as_real(t) if t.is_complex() else t
            for t in tensors_in(function(*positional, **named))
        ]

    call = eager_call(forward, inputs)
    outputs = tensors_in(call.eager)
    if not outputs or sum(t.numel() for t in outputs) > 2 * MAX_ELEMENTS:
        raise Rejected("no tensor output, or too large a one")
    if any(t.numel() and t.isnan().all() for t in outputs):
        raise Rejected("an output is all NaN")
    if (
        inputs
        and not has_degenerate_shape(inputs)
        and "zero" not in title
        and not any(t.any() for t in outputs)
    ):
        raise Rejected("every output is zero, so doing nothing would pass")
    exported = torch.export.export(Function(forward), inputs)
    targets = {
        node.target
        for node in exported.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
    }
    functional = [
        op for op in targets if not any(result.alias_info for result in op._schema.returns)
    ]
    config = EdgeCompileConfig(
        _check_ir_validity=False, _skip_dim_order=whole, preserve_ops=functional * whole
    )
    manager = to_edge(exported, compile_config=config).to_executorch(
        ExecutorchBackendConfig(remove_view_copy=not whole)
    )
    write_pte_case(
        folder,
        f"{title} {describe(list(args))} {describe(kwargs) if kwargs else ''}".strip(),
        manager,
        [call],
    )


# --- OpInfo samples ---


def sample_tensors(sample: SampleInput) -> list[Tensor]:
    return tensors_in((sample.input, sample.args, sample.kwargs))


def is_usable(info: OpInfo, sample: SampleInput) -> bool:
    tensors = sample_tensors(sample)
    if any(t.is_complex() or t.layout != torch.strided for t in tensors):
        return False
    if info.name == "topk" and (sample.input.dtype != torch.float32 or sample.args[3:] == (False,)):
        return False  # the order of ties and of unsorted results is unspecified
    filled = [t for t in tensors if t.numel()]
    return sum(t.numel() for t in tensors) <= MAX_ELEMENTS and (not filled or bool(filled[0].any()))


def interest(sample: SampleInput) -> float:
    """A sample's weight in the draw: options and real data count, single elements hardly do."""
    tensors = sample_tensors(sample)
    size = min(tensors[0].numel(), 24) if tensors else 24
    return max(size, 1) ** 2 * (1 + min(len(sample.kwargs) + len(sample.args), 3))


def shuffled_samples(
    info: OpInfo, dtype: torch.dtype, seed: int, degenerate: bool
) -> list[tuple[int, SampleInput]]:
    """Usable samples with their positions in the OpInfo, in a weighted random order."""
    rng = seed_all(seed, f"{info.full_name}/{dtype}")
    numpy.random.seed(rng.getrandbits(32))
    samples = enumerate(
        itertools.islice(info.sample_inputs("cpu", dtype, set_seed=False), MAX_SAMPLES)
    )
    usable = [
        (k, s)
        for k, s in samples
        if is_usable(info, s) and has_degenerate_shape(sample_tensors(s)) == degenerate
    ]
    return sorted(usable, key=lambda pair: rng.expovariate(interest(pair[1])))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def add_samples(
    corpus: Corpus,
    info: OpInfo,
    dtype: torch.dtype,
    seed: int,
    count: int,
    degenerate: bool = False,
) -> int:
    """Try samples until `count` have become cases or the operator looks hopeless."""
    added = 0
    for k, sample in shuffled_samples(info, dtype, seed, degenerate)[: 2 * count + 1]:
        name = f"ops/{short_name(info)}-{dtype_name(dtype)}-{k}"
        args = (sample.input, *sample.args)
        write = partial(
            write_function,
            title=f"OpInfo {info.full_name}",
            function=info.op,
            args=args,
            kwargs=sample.kwargs,
            whole=False,
        )
        added += corpus.add(name, write)
        hopeless = (
            not added
            and corpus.rejected[name].startswith("MissingKernel")
            and not RICH.search(info.full_name)
        )
        if added == count or hopeless:
            break
    return added


def short_name(info: OpInfo) -> str:
    return (
        info.full_name.replace("nn.functional.", "nn.")
        .removeprefix("torch.ops.aten.")
        .replace("-", "_")
    )


def add_opinfo(corpus: Corpus, info: OpInfo, seed: int, rng: random.Random, extra: float) -> None:
    supported = info.supported_dtypes("cpu")
    first = next((dtype for dtype in (torch.float32, torch.int64) if dtype in supported), None)
    rich = bool(RICH.search(info.full_name))
    if first is None or not add_samples(corpus, info, first, seed, 1 + round(3 * extra) * rich):
        return
    others = [dtype for dtype in OTHER_DTYPES if dtype in supported and dtype != first]
    if others and rng.random() < extra * (1.0 if rich else 0.5):
        add_samples(corpus, info, rng.choice(others), seed, 1)
    if rng.random() < extra * (0.5 if rich else 0.15):
        add_samples(corpus, info, first, seed, 1, degenerate=True)


# --- Direct calls ---


def direct_calls(rng: random.Random) -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    """(name, function, arguments) for kernels, ties and special values that OpInfo may miss."""
    n, m, c = rng.randint(3, 5), rng.randint(6, 9), 2 * rng.randint(2, 3)
    x, y, cube, image = (
        torch.randn(n, m),
        torch.randn(n, m),
        torch.randn(c, n, m),
        torch.randn(2, c, m, m + 1),
    )
    ints, shifts, mask = (
        torch.randint(-99, 99, (n, m)),
        torch.randint(0, 6, (n, m)),
        torch.randn(n, m) > 0,
    )
    scalar, word = round(rng.uniform(0.4, 1.6), 2), rng.randint(2, 5)
    gain, shift, mean, variance = (
        torch.randn(c),
        torch.randn(c),
        torch.randn(c),
        torch.rand(c) + 0.5,
    )
    index = torch.stack([torch.randperm(m)[:3] for _ in range(n)])
    pooled, where = aten.max_pool2d_with_indices(image, [3, 3], [2, 2], [1, 1])
    kernel, gradient = torch.randn(3, c, 3, 3), torch.randn(2, 3, m, m + 1)
    table: dict[str, tuple[Any, ...]] = {
        "_adaptive_avg_pool2d.default": (image, [n, 4]),
        "_cdist_forward.default": (x, y, 1.5, None),
        "_native_batch_norm_legit.no_stats": (image, gain, shift, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training.default": (
            image,
            gain,
            shift,
            mean,
            variance,
            0.1,
            1e-3,
        ),
        "_pdist_forward.default": (x, 3.0),
        "_upsample_bicubic2d_aa.default": (image, [4, n], False),
        "_upsample_bilinear2d_aa.default": (image, [n, 4], False),
        "add.Scalar": (x, scalar, word),
        "alias_copy.default": (x,),
        "any.default": (mask,),
        "any.dim": (cube > 1, 1),
        "any.dims": (cube > 1.5, [0, 2], True),
        "arange.default": (m,),
        "as_strided_copy.default": (x, [2, 3], [m, 2], 1),
        "bucketize.Scalar": (scalar - 1, x.flatten().sort().values),
        "clamp.Tensor": (x, -y.abs(), y.abs()),
        "clone.default": (x,),
        "convolution_backward.default": (
            gradient,
            image,
            kernel,
            [3],
            [1, 1],
            [1, 1],
            [1, 1],
            False,
            [0, 0],
            1,
            [True] * 3,
        ),
        "copy.default": (x, y[0]),
        "detach_copy.default": (x,),
        "diagonal_copy.default": (cube, 1, 2, 0),
        "div.Scalar": (x, scalar),
        "elu.default": (x, scalar, 1.25, 0.75),
        "fill.Scalar": (x, scalar),
        "fill.Tensor": (x, y[0, 0]),
        "floor_divide.default": (ints, shifts + 1),
        "fmod.Scalar": (x, scalar),
        "glu.default": (cube, 0),
        "grid_sampler_2d.default": (
            image,
            torch.randn(2, n, 4, 2),
            rng.randint(0, 2),
            rng.randint(0, 2),
            False,
        ),
        "logit.default": (x.sigmoid(), 0.2),
        "masked_fill.Scalar": (x, mask, scalar),
        "masked_scatter.default": (x, mask, y),
        "masked_select.default": (x, mask),
        "max.default": (x,),
        "max_pool2d_with_indices_backward.default": (
            torch.randn_like(pooled),
            image,
            [3, 3],
            [2, 2],
            [1, 1],
            [1, 1],
            False,
            where,
        ),
        "mean.default": (x,),
        "min.default": (x,),
        "mul.Scalar": (x, scalar),
        "narrow_copy.default": (x, 1, 2, 3),
        "native_dropout.default": (x, 0.5, False),
        "nonzero.default": (mask.flatten(),),
        "ones.default": ([n, m],),
        "pixel_shuffle.default": (torch.randn(2, 8, n, m), 2),
        "pixel_unshuffle.default": (torch.randn(2, 2, 2 * n, 6), 2),
        "pow.Scalar": (scalar, x),
        "prod.default": (x[0],),
        "prod.dim_int": (x, 0, True),
        "reflection_pad1d.default": (cube, [2, word]),
        "reflection_pad2d.default": (image, [1, 2, word, 0]),
        "reflection_pad3d.default": (image, [1, 2, 0, word, 1, 1]),
        "remainder.Scalar": (x * 3, -scalar),
        "replication_pad1d.default": (cube, [2, word]),
        "replication_pad2d.default": (image, [1, 2, word, 0]),
        "replication_pad3d.default": (image, [1, 2, 0, word, 1, 1]),
        "roll.default": (cube, [word, -1], [2, 0]),
        "rsub.Scalar": (x, scalar, word),
        "scatter.src": (x, 1, index, y),
        "scatter.value": (x, 1, index, scalar),
        "select_scatter.default": (cube, x, 0, -2),
        "split_copy.Tensor": (x, 4, 1),
        "squeeze_copy.dim": (x[:, None], 1),
        "stack.default": ([x, y, x * y], -1),
        "sub.Scalar": (x, scalar, word),
        "t_copy.default": (x,),
        "transpose_copy.int": (cube, 0, -1),
        "tril.default": (cube, 1),
        "unbind_copy.int": (cube, 1),
        "unfold_copy.default": (x, 1, 3, 2),
        "upsample_bilinear2d.vec": (image, None, False, [1.5, 0.7]),
        "upsample_nearest2d.vec": (image, None, [1.5, 0.7]),
        "var.correction": (cube, [0, 2]),
        "var.dim": (cube, [1], False, True),
        "var_mean.correction": (cube, [-1]),
        "view_copy.default": (cube, [-1, n]),
        "zeros.default": ([n, m],),
    }
    table |= {f"{op}.Scalar": (shifts, word) for op in ("eq", "ne", "lt", "le", "gt", "ge")}
    table |= {f"bitwise_{op}.Scalar": (ints, 8 + word) for op in ("and", "or", "xor")}
    table |= {f"bitwise_{op}_shift.Tensor": (ints, shifts) for op in ("left", "right")}
    table |= {f"bitwise_{op}_shift.Tensor_Scalar": (ints, word) for op in ("left", "right")}
    special = (
        x.masked_fill(shifts == 0, torch.nan)
        .masked_fill(shifts == 1, torch.inf)
        .masked_fill(shifts == 2, -torch.inf)
    )
    special[0, :3], special[1] = torch.tensor([torch.nan, torch.inf, -torch.inf]), y[1]
    halves, sparse = (ints % 9 - 4) / 2, x * mask
    table |= {f"{op}.default": (special,) for op in ("isinf", "isnan", "relu", "sigmoid", "tanh")}
    table |= {f"{op}.default": (special, y) for op in ("maximum", "minimum")}
    table |= {f"{op}.default": (special, 1) for op in ("argmax", "argmin")}
    table |= {f"{op}.Tensor": (halves, halves[0]) for op in ("eq", "ne", "lt", "le", "gt", "ge")}
    table |= {f"logical_{op}.default": (sparse, shifts // 3) for op in ("and", "or", "xor")}
    table |= {
        "amax.default": (special, [1]),
        "clamp.default": (special, -0.5, scalar),
        "embedding.default": (x, shifts % n),
        "hardtanh.default": (x, -0.3, scalar),
        "logical_not.default": (sparse,),
        "mm.default": (x, y.T),
        "round.default": (halves,),
    }
    for name, args in table.items():
        packet, overload = name.split(".")
        yield name, getattr(getattr(aten, packet), overload), args
    yield "div.Scalar_mode", partial(aten.div.Scalar_mode, rounding_mode="floor"), (ints, word)
    yield "_to_copy.default", partial(aten._to_copy.default, dtype=torch.int32), (x * 9,)
    yield (
        "_conj_physical.default",
        lambda t: aten._conj_physical(aten._fft_r2c(t, [1], 0, True)),
        (x,),
    )
    yield (
        "_fft_c2r.default",
        lambda t: aten._fft_c2r(aten._fft_r2c(t, [1], 0, True), [1], 2, m),
        (x,),
    )
    yield "empty.filled", lambda t: aten.copy(torch.empty(n, m), t), (x,)
    yield "linear.default", aten.linear.default, (cube, y, x[:, 0])
    yield (
        "repeat_interleave.Tensor",
        partial(aten.repeat_interleave.Tensor, output_size=int(shifts[0].sum())),
        (shifts[0],),
    )


def portable_kernels() -> set[str]:
    listing = (resources.files("executorch.kernels.portable") / "functions.yaml").read_text()
    names = re.findall(r"^- (?:op|func): ([\w:.]+)", listing, re.MULTILINE)
    return {name if "::" in name else f"aten::{name}" for name in names}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--share", type=float, default=1.0, help="share of the plainer OpInfos to use"
    )
    parser.add_argument(
        "--extra", type=float, default=1.0, help="amount of further samples and dtypes"
    )
    arguments = parser.parse_args()
    prepare_process()
    corpus, seed = Corpus(arguments.output), arguments.seed
    for name, function, args in direct_calls(seed_all(seed, "direct")):
        dtype = next(
            (t.dtype for t in tensors_in(args)), torch.int64 if "arange" in name else torch.float32
        )
        write = partial(
            write_function,
            title=f"aten.{name}, not decomposed",
            function=function,
            args=args,
            kwargs={},
            whole=True,
        )
        corpus.add(f"ops/aten.{name}-{dtype_name(dtype)}-0", write)
    kernel_names = {name.split("::")[1].split(".")[0] for name in portable_kernels()}
    for info in op_db:
        rng = seed_all(seed, info.full_name)
        essential = info.name.split(".")[-1] in kernel_names or RICH.search(info.full_name)
        if not SKIPPED.search(info.full_name) and (rng.random() < arguments.share or essential):
            add_opinfo(corpus, info, seed, rng, arguments.extra)
    print("portable kernels in no case:", *sorted(portable_kernels() - corpus.ops("*/*")))


if __name__ == "__main__":
    main()

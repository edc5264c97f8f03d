"""Write one tiny model per feature of the program format, in programs/<name>.

Some float models are also written as ONNX, in onnx/<name>. The seed picks layer sizes, weights
and inputs. The XNNPACK node types that appear in no case are printed at the end.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import randint
from typing import Any

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401 (registers quantized_decomposed::)
import onnx
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    to_edge,
    to_edge_transform_and_lower,
)
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import Tensor, nn, randn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim, ExportedProgram
from torch.export.experimental import _export_forward_backward
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.utils import unwrap_tensor_subclass

import case
from case import Call, Rejected, Tolerance, eager_call

quantized = torch.ops.quantized_decomposed
llama = torch.ops.llama
Inputs = tuple[Any, ...]


class Net(nn.Module):
    """`function(net, *inputs)` over named parts: modules, parameters, and tensors as buffers."""

    def __init__(self, function: Callable[..., Any], **parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


@dataclass
class Model:
    """A module and the inputs of its calls; the first call is the one traced."""

    source: str
    module: nn.Module
    inputs: list[Inputs]
    dynamic: Inputs | None = None  # per input, the axes that may vary; fixed unless asked for
    stateful: bool = False
    returned_inputs: Callable[..., list[Tensor]] = (
        lambda *_: []
    )  # mutated inputs, which lead the outputs


@dataclass(frozen=True)
class Lowering:
    xnnpack: dict[str, Any] | None = None  # partitioner options; None keeps the program portable
    decompose_first: bool = False  # the older route to a delegate; it works inside control flow
    dynamic: bool = False
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    pt2e: dict[str, int] | None = None  # options of the XNNPACK quantizer
    torchao: Int8DynamicActivationIntxWeightConfig | None = None
    weight_file: Callable[[torch.fx.Node], str] | None = None  # names the .ptd file of each weight
    backend: dict[str, Any] = field(default_factory=dict)


# --- Networks ---


def sequence(*layers: nn.Module) -> Net:
    return Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))


def batch_norm(channels: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(channels)
    for tensor, centre in (
        (layer.weight, 1),
        (layer.bias, 0),
        (layer.running_mean, 0),
        (layer.running_var, 1),
    ):
        tensor.data.uniform_(centre - 0.4, centre + 0.4)
    return layer


def images(source: str, module: nn.Module, channels: int) -> Model:
    shapes = [
        (2, channels, randint(10, 13), randint(14, 16)),
        (1, channels, 20, 18),
        (3, channels, 8, 9),
    ]
    axes = {0: Dim("batch", max=3), 2: Dim("height", min=8, max=20), 3: Dim("width", min=8, max=20)}
    return Model(source, module, [(randn(shape),) for shape in shapes], (axes,))


def rows(source: str, module: nn.Module, width: int) -> Model:
    return Model(
        source,
        module,
        [(randn(n, width),) for n in (randint(3, 6), 8, 1)],
        ({0: Dim("batch", max=8)},),
    )


def tokens(source: str, module: nn.Module, width: int) -> Model:
    inputs = [(randn(2, n, width),) for n in (randint(5, 8), 12, 2)]
    return Model(source, module, inputs, ({1: Dim("length", min=2, max=12)},))


def mlp() -> Model:
    a, b = randint(9, 20), randint(17, 33)
    layers = sequence(
        nn.Linear(a, b),
        nn.ReLU(),
        nn.Linear(b, b, bias=False),
        nn.ReLU(),
        nn.Linear(b, randint(5, 9)),
    )
    return rows("three-layer perceptron", layers, a)


def wide_linear() -> Model:
    width = 32 * randint(2, 4)
    return tokens(
        "linear layer on a rank-3 input", sequence(nn.Linear(width, 2 * randint(8, 16) + 1)), width
    )


def gated_mlp() -> Model:
    width = 32 * randint(1, 2)
    gate, up, down = (
        nn.Linear(*sizes, bias=False) for sizes in ((width, 64), (width, 64), (64, width))
    )
    net = Net(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), gate=gate, up=up, down=down)
    return tokens("SwiGLU feed-forward block", net, width)


def cnn() -> Model:
    a, b = randint(5, 8), randint(9, 12)
    features = (
        nn.Conv2d(3, a, 3, padding=1),
        batch_norm(a),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(a, b, 3),
        nn.ReLU(),
    )
    return images(
        "CNN classifier",
        sequence(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(b, 7)),
        3,
    )


def conv_stack() -> Model:
    c = randint(4, 7)
    layers = sequence(
        nn.Conv2d(3, c, 3, padding=1), nn.ReLU(), nn.Conv2d(c, 5, (3, 2), stride=(2, 1))
    )
    return images("two convolutions", layers, 3)


def mobilenet() -> Model:
    c, e = randint(4, 6), 4 * randint(3, 4)
    expand = (nn.Conv2d(c, e, 1, bias=False), batch_norm(e), nn.ReLU6())
    depthwise = (nn.Conv2d(e, e, 3, padding=1, groups=e, bias=False), batch_norm(e), nn.Hardswish())
    excite = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Conv2d(e, 4, 1), nn.ReLU(), nn.Conv2d(4, e, 1), nn.Hardsigmoid()
    )

    def forward(m: Net, x: Tensor) -> Tensor:
        y = m.body(x)
        return x + m.project(y * m.excite(y))

    net = Net(
        forward, body=nn.Sequential(*expand, *depthwise), excite=excite, project=nn.Conv2d(e, c, 1)
    )
    return images("MobileNet inverted residual with squeeze-excite", net, c)


def unet() -> Model:
    c = randint(3, 5)

    def forward(m: Net, x: Tensor) -> Tensor:
        low = F.leaky_relu(m.down(x), 0.1)
        return m.head(torch.cat([x, m.up(low), F.interpolate(low, scale_factor=2.0)], 1)).sigmoid()

    net = Net(
        forward,
        down=nn.Conv2d(2, c, 3, 2, 1),
        up=nn.ConvTranspose2d(c, 3, 2, 2),
        head=nn.Conv2d(5 + c, 2, 1),
    )
    return Model("U-Net step with a skip connection", net, [(randn(1, 2, 2 * randint(4, 6), 14),)])


def transformer() -> Model:
    heads, size = randint(2, 3), 8
    width = heads * size

    def forward(m: Net, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = m.qkv(m.norm(x)).view(batch, length, 3, heads, size).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + m.out(attended.transpose(1, 2).reshape(batch, length, width))
        return x + m.feed(x)

    feed = nn.Sequential(
        nn.RMSNorm(width, 1e-5), nn.Linear(width, 40), nn.GELU(), nn.Linear(40, width)
    )
    net = Net(
        forward,
        norm=nn.LayerNorm(width),
        qkv=nn.Linear(width, 3 * width),
        out=nn.Linear(width, width),
        feed=feed,
    )
    return tokens("causal transformer block", net, width)


def text_classifier() -> Model:
    words, width = randint(30, 50), randint(8, 14)

    def forward(m: Net, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        scores = m.head((m.table(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        return scores.log_softmax(-1), scores.argmax(-1)

    net = Net(forward, table=nn.Embedding(words, width), head=nn.Linear(width, 4))
    shapes = ((3, 7), (4, 16), (1, 2))
    inputs = [
        (torch.randint(words, (b, n)), torch.arange(n) < torch.randint(1, n + 1, (b, 1)))
        for b, n in shapes
    ]
    axes = {0: Dim("batch", max=4), 1: Dim("length", max=16)}
    return Model("embedding, masked mean and argmax", net, inputs, (axes, axes))


def recurrent(kind: type[nn.LSTM | nn.GRU]) -> Model:
    width = randint(4, 7)
    net = Net(lambda m, x: m.cell(x), cell=kind(width, randint(5, 9), batch_first=True))
    return Model(f"{kind.__name__} over three steps", net, [(randn(2, 3, width),)])


def audio() -> Model:
    c = 2 * randint(3, 5)
    encoder = (
        nn.Conv1d(1, c, 9, 4, 4),
        nn.GELU(),
        nn.Conv1d(c, c, 3, padding=2, dilation=2, groups=c),
        nn.GroupNorm(2, c),
    )
    net = sequence(*encoder, nn.ELU(), nn.ConvTranspose1d(c, 2, 4, 2, 1), nn.Tanh())
    inputs = [(randn(1, 1, n),) for n in (randint(90, 120), 200, 33)]
    return Model(
        "1-d convolution audio stack", net, inputs, ({2: Dim("samples", min=32, max=200)},)
    )


def mel() -> Model:
    def forward(m: Net, wave: Tensor) -> Tensor:
        spectrum = torch.stft(wave, 32, 8, window=m.window, return_complex=True)
        return (m.filters @ torch.view_as_real(spectrum).square().sum(-1)).clamp(min=1e-5).log10()

    net = Net(forward, window=torch.hann_window(32), filters=torch.rand(randint(6, 10), 17))
    return Model("STFT and log-mel front end", net, [(randn(1, 8 * randint(12, 20)),)])


# --- XNNPACK nodes ---


def functional(source: str, function: Callable[..., Any], *shapes: tuple[int, ...]) -> Model:
    return Model(
        source, Net(lambda _, *xs: function(*xs)), [tuple(2 * randn(shape) for shape in shapes)]
    )


def side_by_side(source: str, shape: tuple[int, ...], *layers: nn.Module) -> Model:
    net = Net(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers))
    return Model(source, net, [(randn(shape),)])


def node_models() -> dict[str, Model]:
    n, c, h, w = randint(2, 3), 2 * randint(2, 3), randint(7, 9), randint(10, 11)
    image, cube = (n, c, h, w), (n, h, w)
    prelu = nn.PReLU(c)
    prelu.weight.data.normal_()
    weights = {"matrix": nn.Parameter(randn(w, c)), "bias": nn.Parameter(randn(c))}
    offsets = {"plane": randn(c, 1, 1), "row": randn(w), "conv": nn.Conv2d(c, c, 1)}
    bilinear = partial(F.interpolate, mode="bilinear")
    return {
        "unary": functional(
            "abs, neg, floor, ceil, square, sin, cos",
            lambda x: (x.abs(), -x, x.floor(), x.ceil(), x**2, x.sin(), x.cos()),
            cube,
        ),
        "roots": functional(
            "sqrt, rsqrt, log, exp",
            lambda x: ((y := x.abs() + 0.25).sqrt(), y.rsqrt(), y.log(), (-y).exp()),
            cube,
        ),
        "activations": functional(
            "sigmoid, tanh, hardswish, leaky ReLU, ELU, SiLU",
            lambda x: (
                x.sigmoid(),
                x.tanh(),
                F.hardswish(x),
                F.leaky_relu(x, 0.2),
                F.elu(x, 0.7),
                F.silu(x),
            ),
            cube,
        ),
        "gelu": functional(
            "exact and tanh GELU", lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), cube
        ),
        "clamp": functional(
            "clamps, alone and fused",
            lambda x, y: (
                x.relu(),
                x.clamp(max=0.5),
                F.hardtanh(x + y, -1.5, 0.75),
                (x * y).relu(),
                F.relu6(x - y),
            ),
            cube,
            cube,
        ),
        "binary": functional(
            "broadcast arithmetic",
            lambda x, y: (x + y, y - x, x * y, x / (y.abs() + 1), x.maximum(y), x.minimum(y)),
            (n, 1, w),
            (h, 1),
        ),
        "softmax": functional("softmax of the last axis", lambda x: x.softmax(-1), cube),
        "bmm": functional(
            "batched matrix products", lambda x, y: (x @ y, x @ x.transpose(1, 2)), cube, (n, w, c)
        ),
        "shapes": functional(
            "permute, reshape, unsqueeze, slice, clone",
            lambda x: (
                x.permute(2, 0, 3, 1),
                x.reshape(n, -1, w),
                x.unsqueeze(2),
                x[:, 1:3, :, -4:],
                x.clone(),
            ),
            image,
        ),
        "pad": functional(
            "constant padding", lambda x: F.pad(x, (1, 2, 0, 3, 1, 0), value=-1.5), image
        ),
        "concat": functional(
            "concatenation of 2 to 6 tensors",
            lambda x, y: [
                torch.cat([x, y, -x, y * y, x + y, y][:k], k % 3 - 1) for k in range(2, 7)
            ],
            (2, 3, c),
            (2, 3, c),
        ),
        "max-pool": side_by_side(
            "max pooling",
            image,
            nn.MaxPool2d(2),
            nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d((2, 3), 1, dilation=2),
            nn.MaxPool2d(3, 2, ceil_mode=True),
        ),
        "avg-pool": side_by_side(
            "average pooling",
            image,
            nn.AvgPool2d((2, 3), count_include_pad=False),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.AdaptiveAvgPool2d(1),
        ),
        "axis-max": functional(
            "maximum along one image axis", lambda x: x.max(2, keepdim=True)[0], image
        ),
        "resize": functional(
            "bilinear resize",
            lambda x: (
                bilinear(x, (11, 7)),
                bilinear(x, (5, 13), align_corners=True),
                bilinear(x, scale_factor=2.0),
            ),
            (1, 3, h, w),
        ),
        "prelu": side_by_side("per-channel PReLU", image, prelu),
        "batch-norm": side_by_side(
            "batch norm with no convolution to fold into", image, batch_norm(c)
        ),
        "conv": side_by_side(
            "strided, dilated and grouped convolutions",
            image,
            nn.Conv2d(c, 5, (3, 2), (2, 1), (1, 0)),
            nn.Conv2d(c, 3, 3, padding=2, dilation=2, bias=False),
            nn.Conv2d(c, 6, 3, groups=2),
        ),
        "depthwise": side_by_side(
            "depthwise convolutions, one with a multiplier",
            image,
            nn.Conv2d(c, c, 3, 2, 1, groups=c),
            nn.Conv2d(c, 2 * c, (2, 3), groups=c),
        ),
        "deconv": side_by_side(
            "transposed convolutions",
            (1, c, 4, 5),
            nn.ConvTranspose2d(c, 3, (3, 2), 2, (1, 0)),
            nn.ConvTranspose2d(c, 6, 3, groups=2, dilation=2),
        ),
        "addmm": Model(
            "mm and addmm with untransposed weights",
            Net(lambda m, x: (x @ m.matrix, torch.addmm(m.bias, x, m.matrix)), **weights),
            [(randn(h, w),)],
        ),
        "nhwc-mix": Model(
            "broadcast constants, concat, pad and slice between convolutions",
            Net(
                lambda m, x: m.conv(
                    F.pad(torch.cat([m.conv(x) * m.plane + m.row, x], 2), (1, 0, 0, 2))[:, :, 3:]
                ),
                **offsets,
            ),
            [(randn(image),)],
        ),
        "merge": Model(
            "add, mul and concat of two convolutions",
            Net(
                lambda m, x: torch.cat([(a := m.a(x)) + (b := m.b(x)), a * b], 1),
                a=nn.Conv2d(c, 3, 1),
                b=nn.Conv2d(c, 3, 3, padding=1),
            ),
            [(randn(image),)],
        ),
    }


def node_model(name: str) -> Model:
    return node_models()[name]


def partly_delegated() -> Model:
    width = randint(8, 14)

    def forward(m: Net, x: Tensor) -> tuple[Tensor, ...]:
        hidden = m.first(x).relu()
        scores = m.second(hidden.cumsum(1).erf() + hidden)
        return (*scores.topk(3), hidden)

    return rows(
        "delegates with portable operators between them",
        Net(forward, first=nn.Linear(width, 11), second=nn.Linear(11, 9)),
        width,
    )


# --- Quantized kernels ---


def embedding(bits: int) -> Model:
    words, width, low = randint(20, 40), 32, -(1 << (bits - 1))
    operator = getattr(quantized, "embedding_byte" if bits == 8 else f"embedding_{bits}bit")
    packed = torch.randint(256, (words, width * bits // 8), dtype=torch.uint8)

    def forward(m: Net, ids: Tensor) -> tuple[Tensor, Tensor]:
        per_row = operator.default(m.table, m.row_scales, None, low, -low - 1, ids)
        return per_row, operator.dtype(
            m.table, m.scales, m.zeros, low, -low - 1, ids, dtype=torch.float32
        )

    scales = {
        "row_scales": torch.rand(words) + 0.1,
        "scales": torch.rand(words, 2) + 0.1,
        "zeros": torch.randint(-1, 2, (words, 2)).float(),
    }
    net = Net(forward, table=packed.view(torch.int8) if bits == 8 else packed, **scales)
    return Model(
        f"{bits}-bit embedding, scaled per row and per group",
        net,
        [(torch.randint(words, (2, 5)),)],
    )


def quantize_ops(granularity: str) -> Model:
    n, limits = randint(3, 6), (-128, 127, torch.int8)

    def per_tensor(m: Net, x: Tensor) -> tuple[Tensor, ...]:
        fine, coarse, result = (
            (scale, zero, 0, 255, torch.uint8)
            for scale, zero in ((1 / 64, 120), (1 / 32, 130), (3 / 64, 128))
        )
        a, b = (
            quantized.quantize_per_tensor(x, *fine),
            quantized.quantize_per_tensor(x.flip(0), *coarse),
        )
        total = quantized.dequantize_per_tensor(a, *fine) + quantized.dequantize_per_tensor(
            b, *coarse
        )
        return a, quantized.dequantize_per_tensor(
            quantized.quantize_per_tensor(total, *result), *result
        )

    def per_channel(m: Net, x: Tensor) -> tuple[Tensor, ...]:
        q = quantized.quantize_per_channel(x, m.scales, m.zeros, 0, *limits)
        return q, quantized.dequantize_per_channel(q, m.scales, m.zeros, 0, *limits)

    def chosen(m: Net, x: Tensor) -> Tensor:
        scale, zero = quantized.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        q = quantized.quantize_per_tensor.tensor(x, scale, zero, *limits)
        return quantized.dequantize_per_tensor.tensor(q, scale, zero, *limits)

    def per_token(m: Net, x: Tensor) -> Tensor:
        scale, zero = quantized.choose_qparams_per_token_asymmetric(x, torch.int8)
        q = quantized.quantize_per_token(x, scale, zero, *limits)
        return quantized.dequantize_per_token(q, scale, zero, *limits, torch.float32)

    forward = {
        "per-tensor": per_tensor,
        "per-channel": per_channel,
        "chosen": chosen,
        "per-token": per_token,
    }[granularity]
    net = Net(
        forward,
        scales=torch.rand(n, dtype=torch.float64) / 40 + 0.01,
        zeros=torch.randint(-9, 9, (n,)),
    )
    return Model(f"quantize and dequantize, {granularity} parameters", net, [(randn(n, 13),)])


# --- Shapes, values and control flow ---


def symbolic_shapes() -> Model:
    def forward(_: Net, x: Tensor) -> tuple[Any, ...]:
        n, m, k = x.shape
        ramp = torch.arange(n * m - 1) + m % 3
        padded = F.pad(x, (0, 0, 0, torch.sym_max(n, m) - m + 1))
        return (
            x.reshape(n * m, k) * 2,
            torch.arange(m // 2),
            x.flatten(1),
            ramp,
            padded,
            x[:1].expand(n + 2, m, k),
            n * m,
        )

    k = randint(2, 4)
    axes = {0: Dim("n", min=2, max=6), 1: Dim("m", min=4, max=9)}
    return Model(
        "views, slices and ranges with computed sizes",
        Net(forward),
        [(randn(n, m, k),) for n, m in ((3, 7), (6, 9), (5, 4))],
        (axes,),
    )


def symbolic_floats() -> Model:
    def forward(_: Net, x: Tensor) -> tuple[Tensor, ...]:
        third = x.shape[0] / 3
        return x * third, x + math.ceil(third), x - round(third), x * math.trunc(-third)

    width = randint(3, 6)
    return Model(
        "float arithmetic on a size",
        Net(forward),
        [(randn(n, width),) for n in (4, 8, 5)],
        ({0: Dim("n", min=2, max=8)},),
    )


def flattening() -> Model:
    width = randint(5, 9)
    net = Net(
        lambda m, x: (
            m.layer(x.reshape(-1, width)).view(2, -1, 2, 3).permute(0, 2, 1, 3).softmax(-1)
        ),
        layer=nn.Linear(width, 6),
    )
    return tokens("linear layer between reshapes with an inferred size", net, width)


def data_dependent() -> Model:
    net = Net(lambda _, x: (torch.nonzero(x.flatten() > 0.3), torch.masked_select(x, x < 0) * 2))
    width = randint(4, 7)
    return Model(
        "output sizes that depend on the data", net, [(randn(3, width),) for _ in range(3)]
    )


def item_slice() -> Model:
    def forward(_: Net, x: Tensor, position: Tensor) -> Tensor:
        start = position.item()
        torch._check(start >= 0)
        torch._check(start <= 6)
        return x.narrow(0, start, 3) * 2

    return Model(
        "a slice starting at a tensor's value",
        Net(forward),
        [(randn(9, 4), torch.tensor([p])) for p in (randint(1, 5), 0, 6)],
    )


def scalar_inputs() -> Model:
    net = Net(lambda _, x, count, flip, gain, unused: (x.flip(0) if flip else x) * gain + count)
    count, gain = randint(2, 9), randint(1, 15) / 4 + 0.125
    return Model(
        "int, bool, double and None inputs, all specialised",
        net,
        [(randn(3, 4), count, True, gain, None) for _ in range(2)],
    )


def odd_outputs() -> Model:
    net = Net(
        lambda m, x, unused: (x, (y := x + m.table), y, m.table, 7, 0.5, True, None),
        table=randn(randint(3, 6)),
    )
    return Model(
        "outputs that are an input, a duplicate, a constant and scalars",
        net,
        [(randn(2, len(net.table)), randn(2))],
    )


def nested() -> Model:
    net = Net(
        lambda _, pair, named: {
            "sum": pair[0] + named["b"],
            "rest": [pair[1] * named["a"], (named["a"] > 0,)],
        }
    )
    shape = (randint(2, 4), 5)
    return Model(
        "nested containers, flattened",
        net,
        [([randn(shape), randn(shape)], {"b": randn(shape), "a": randn(shape)})],
    )


def dtypes() -> Model:
    kinds = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float64)
    net = Net(
        lambda _, *xs: [*(x * 3 + x for x in xs), xs[0] + xs[1], xs[3] / 2, xs[5].to(torch.int16)]
    )
    return Model(
        "every integer type and float64, with wrap-around",
        net,
        [tuple((torch.rand(2, 7) * 120).to(kind) for kind in kinds)],
    )


def dim_order_copies() -> Model:
    def forward(_: Net, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return x.contiguous() + y, y.to(torch.float64, memory_format=torch.channels_last), x * x

    shape = (2, randint(3, 4), 5, 6)
    inputs = (randn(shape).contiguous(memory_format=torch.channels_last), randn(shape))
    return Model("inputs and outputs in both dim orders", Net(forward), [inputs])


def input_mutation() -> Model:
    def forward(_: Net, x: Tensor, y: Tensor) -> Tensor:
        x.add_(y)
        return x * y

    return Model(
        "mutates its first input, which comes back as the first output",
        Net(forward),
        [(randn(3, 5), randn(5))],
        returned_inputs=lambda x, y: [x + y],
    )


def branch() -> Model:
    width = randint(4, 8)

    def forward(m: Net, x: Tensor) -> Tensor:
        def positive(t: Tensor) -> Tensor:
            return torch.cond(t.mean() > 2, lambda u: u.sin(), lambda u: u * u, (m.a(t) + t,))

        return torch.cond(x.sum() > 0, positive, lambda t: m.b(t).tanh(), (x,)) + 1

    net = Net(forward, a=nn.Linear(width, width), b=nn.Linear(width, width))
    return Model("nested torch.cond", net, [(randn(3, width) + shift,) for shift in (1, -2, 1.5)])


def mapped() -> Model:
    net = Net(lambda _, xs, y: map_rows(lambda x, t: (x * t).sin() + x, xs, y))
    width = randint(3, 7)
    return Model("map over rows", net, [(randn(4, width), randn(width)) for _ in range(2)])


def scanned() -> Model:
    net = Net(
        lambda _, start, xs: scan(lambda carry, x: ((carry + x).tanh(), carry * x), start, xs)
    )
    width = randint(3, 7)
    return Model("scan with a carry", net, [(randn(width), randn(5, width)) for _ in range(2)])


# --- State ---


def counter(initial: Callable[..., Tensor]) -> Model:
    def forward(m: Net, x: Tensor) -> tuple[Tensor, Tensor]:
        before = m.state_total * x
        m.state_total.add_(x)
        m.state_calls.add_(1)
        return before + m.state_total, m.state_calls * 2

    width = randint(3, 7)
    net = Net(forward, state_total=initial(width), state_calls=(9 * initial(1)).long())
    return Model(
        "running total and call counter", net, [(randn(width),) for _ in range(4)], stateful=True
    )


def kv_cache() -> Model:
    width, capacity = 4 * randint(2, 4), 10

    def forward(m: Net, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = m.qkv(x).chunk(3, -1)
        m.state_keys[:, positions] = k
        m.state_values[:, positions] = v
        visible = torch.arange(capacity) <= positions[:, None]
        return m.out(F.scaled_dot_product_attention(q, m.state_keys, m.state_values, visible))

    caches = {name: torch.zeros(1, capacity, width) for name in ("state_keys", "state_values")}
    net = Net(
        forward, qkv=nn.Linear(width, 3 * width), out=nn.Linear(width, width), **caches
    ).requires_grad_(False)
    inputs = [
        (randn(1, n, width), torch.arange(start, start + n))
        for start, n in ((0, 3), (3, 1), (4, 4), (8, 1))
    ]
    length = Dim("length", max=4)
    return Model(
        "attention over a KV cache written by index_put",
        net,
        inputs,
        ({1: length}, {0: length}),
        stateful=True,
    )


def llama_attention(variant: str) -> Model:
    heads, size, capacity = 2 * randint(2, 3), 8, 12

    def forward(m: Net, q: Tensor, k: Tensor, v: Tensor, position: Tensor) -> Tensor:
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start < capacity)
        if variant == "fused":
            return llama.sdpa_with_kv_cache(
                q, k, v, m.keys, m.values, start, q.shape[1], None, 0.0, True
            )
        if variant == "split":
            llama.update_cache(k, m.keys, start)
            llama.update_cache(v, m.values, start)
            return llama.custom_sdpa(q, m.keys, m.values, start, None, 0.0, True)
        slots = (position + torch.arange(q.shape[1]))[None]
        llama.update_cache_with_indices(k, m.keys, start, slots)
        llama.update_cache_with_indices(v, m.values, start, slots)
        mask = torch.where(torch.arange(capacity) <= slots.T, 0.0, -math.inf)
        return llama.custom_sdpa(q, m.keys, m.values, 0, mask, 0.0, False, 0.3)

    net = Net(
        forward, keys=torch.zeros(1, capacity, 2, size), values=torch.zeros(1, capacity, 2, size)
    )
    inputs = [
        (
            randn(1, n, heads, size),
            randn(1, n, 2, size),
            randn(1, n, 2, size),
            torch.tensor([start]),
        )
        for start, n in ((0, 3), (3, 1), (4, 4), (8, 1))
    ]
    axes = {1: Dim("length", max=4)}
    return Model(
        f"grouped-query attention with llama operators, {variant}",
        net,
        inputs,
        (axes, axes, axes, None),
        stateful=True,
    )


# --- Lowering and writing ---


def output_step(module: nn.Module, calls: Sequence[Call]) -> float:
    """The scale of the quantized outputs, or 1/255 of the range of outputs left in float."""
    if isinstance(module, torch.fx.GraphModule):
        results = module.graph.output_node().all_input_nodes
        if all(node.target == quantized.dequantize_per_tensor.default for node in results):
            return max(node.args[1] for node in results)
    return (
        max((output.max() - output.min()).item() for call in calls for output in call.eager) / 255
    )


def lower(
    programs: dict[str, ExportedProgram], how: Lowering, constants: dict[str, Any] | None = None
) -> Any:
    options = {
        "compile_config": EdgeCompileConfig(_check_ir_validity=False),
        "constant_methods": constants,
    }
    if how.xnnpack is None:
        edge = to_edge(programs, **options)
    elif how.decompose_first:
        edge = to_edge(programs, **options).to_backend(XnnpackPartitioner(**how.xnnpack))
    else:
        edge = to_edge_transform_and_lower(
            programs, partitioner=[XnnpackPartitioner(**how.xnnpack)], **options
        )
    manager = edge.to_executorch(
        ExecutorchBackendConfig(external_constants=how.weight_file or False, **how.backend)
    )
    if how.xnnpack is not None and not manager.executorch_program.backend_delegate_data:
        raise Rejected("nothing was delegated")
    return manager


def converted(value: Any, how: Lowering) -> Any:
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        return value
    return value.to(
        how.dtype, memory_format=torch.channels_last if how.channels_last else torch.preserve_format
    )


def write_program(build: Callable[[], Model], how: Lowering, folder: Path) -> None:
    model = build()
    module = (
        model.module.eval() if how.dtype == torch.float32 else model.module.eval().to(how.dtype)
    )
    used = model.inputs[:1] if model.dynamic and not how.dynamic else model.inputs
    inputs = [tuple(converted(value, how) for value in call) for call in used]

    def export(target: nn.Module) -> ExportedProgram:
        shapes = (model.dynamic,) if isinstance(target, Net) else model.dynamic
        return torch.export.export(
            target, case.copied(inputs[0]), dynamic_shapes=shapes if how.dynamic else None
        )

    if how.torchao:
        quantize_(module, how.torchao)
        unwrap_tensor_subclass(module)
    if how.pt2e is not None:
        quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**how.pt2e))
        module = prepare_pt2e(export(module).module(), quantizer)
        for call in inputs:
            module(*call)
        module = convert_pt2e(module)
    if how.weight_file and how.xnnpack is not None:
        module = export(module).module()
        delegate_external_constants_pass_unlifted(module, how.weight_file)
    manager = lower({"forward": export(module)}, how)
    calls = [eager_call(module, call) for call in inputs]
    calls = [
        dataclasses.replace(call, eager=model.returned_inputs(*call.inputs) + call.eager)
        for call in calls
    ]
    tolerance = None
    if how.torchao or how.pt2e is not None:
        tolerance = Tolerance(0.0, float(f"{2.05 * output_step(module, calls):.3g}"))
    case.write_pte_case(
        folder, f"{model.source} ({folder.name})", manager, calls, tolerance, model.stateful
    )


def write_methods(how: Lowering, folder: Path) -> None:
    width, code = randint(7, 12), randint(3, 6)
    parts = {"encoder": nn.Linear(width, code), "decoder": nn.Linear(code, width)}
    methods = {
        "encode": (Net(lambda m, x: m.encoder(x).tanh(), **parts), (randn(2, width),)),
        "decode": (Net(lambda m, z: m.decoder(z), **parts), (randn(3, code),)),
        "round_trip": (
            Net(lambda m, x: m.decoder(m.encoder(x).tanh()), **parts),
            (randn(1, width),),
        ),
    }
    constants = {
        "get_width": width,
        "get_gain": 0.375,
        "use_cache": True,
        "get_stop_ids": [2, code],
        "get_table": randn(2, 3),
    }
    manager = lower(
        {name: torch.export.export(*method) for name, method in methods.items()}, how, constants
    )
    calls = [eager_call(*method, name) for name, method in methods.items()]
    calls += [eager_call(lambda value=value: value, (), name) for name, value in constants.items()]
    case.write_pte_case(
        folder, "three methods sharing weights, constant methods, no forward", manager, calls
    )


def write_shared_state(folder: Path) -> None:
    width = randint(3, 7)
    total = torch.zeros(width)
    methods = {
        "add": Net(lambda m, x: m.total.add_(x) * 2, total=total),
        "scale": Net(lambda m, x: m.total.mul_(x) + 1, total=total),
        "read": Net(lambda m, x: m.total - x, total=total),
    }
    how = Lowering(
        backend={
            "memory_planning_pass": MemoryPlanningPass(share_mutable_buffers=True),
            "emit_mutable_buffer_names": True,
        }
    )
    manager = lower(
        {name: torch.export.export(net, (randn(width),)) for name, net in methods.items()}, how
    )
    calls = [
        eager_call(methods[name], (randn(width),), name)
        for name in ("add", "read", "scale", "add", "read")
    ]
    case.write_pte_case(
        folder, "one mutable buffer shared by three methods", manager, calls, stateful=True
    )


def write_training(folder: Path) -> None:
    width, hidden = randint(4, 7), randint(8, 11)
    layers = nn.Sequential(nn.Linear(width, hidden), nn.Sigmoid(), nn.Linear(hidden, 3))
    net = Net(lambda m, x, labels: F.cross_entropy(m.layers(x), labels), layers=layers)
    inputs, parameters = (randn(5, width), torch.randint(3, (5,))), list(net.parameters())
    manager = lower(
        {"forward": _export_forward_backward(torch.export.export(net, inputs))}, Lowering()
    )
    loss = net(*inputs)
    call = Call(
        "forward",
        list(inputs),
        case.copied([loss, *torch.autograd.grad(loss, parameters), *parameters]),
    )
    case.write_pte_case(
        folder, "joint forward and backward: loss, gradients, parameters", manager, [call]
    )


def write_onnx(
    build: Callable[[], Model], folder: Path, dynamic: bool = False, external: bool = False
) -> None:
    model = build()
    shapes = (model.dynamic,) if dynamic else None
    proto = torch.onnx.export(
        model.module.eval(), model.inputs[0], dynamic_shapes=shapes, verbose=False
    ).model_proto
    graph = proto.graph
    for item in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        item.ClearField("metadata_props")  # stack traces of the exporting process
    onnx.save(
        proto,
        folder / "model.onnx",
        save_as_external_data=external,
        location="model.onnx.data",
        size_threshold=128,
    )
    calls = [
        eager_call(model.module, call) for call in (model.inputs if dynamic else model.inputs[:1])
    ]
    ops = sorted({f"onnx::{node.op_type}" for node in graph.node})
    case.write_expectations(
        folder, f"{model.source} (ONNX {folder.name})", ops, calls, case.run_onnx(folder, calls)
    )


def catalogue() -> Iterator[tuple[str, Callable[[Path], None]]]:
    portable, xnn = Lowering, partial(Lowering, xnnpack={})
    per_channel, dynamic_int8 = (
        {"is_per_channel": True},
        {"is_per_channel": True, "is_dynamic": True},
    )
    int4 = partial(Int8DynamicActivationIntxWeightConfig, weight_dtype=torch.int4)
    initialised = {"passes": [InitializedMutableBufferPass(["state"])]}
    unplanned = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    networks = {
        "mlp": mlp,
        "cnn": cnn,
        "mobilenet": mobilenet,
        "unet": unet,
        "transformer": transformer,
        "audio": audio,
        "text": text_classifier,
        "lstm": partial(recurrent, nn.LSTM),
        "gru": partial(recurrent, nn.GRU),
        "mel": mel,
    }
    resizable = {name: networks[name] for name in ("mlp", "cnn", "transformer", "text", "audio")}
    resizable |= {"conv": conv_stack, "reshape": flattening}
    nodes = {name: partial(node_model, name) for name in node_models()}

    def one_file(_: torch.fx.Node) -> str:
        return "model"

    def two_files(node: torch.fx.Node) -> str:
        return "biases" if "bias" in node.name else "weights"

    table: dict[str, tuple[Callable[[], Model], Lowering]] = {}
    for name, build in networks.items():
        table |= {f"portable-{name}": (build, portable()), f"xnn-{name}": (build, xnn())}
    for name, build in resizable.items():
        table |= {
            f"dynamic-portable-{name}": (build, portable(dynamic=True)),
            f"dynamic-xnn-{name}": (build, xnn(dynamic=True)),
        }
    table |= {f"xnn-node-{name}": (build, xnn()) for name, build in nodes.items()}
    table |= {
        f"xnn-int8-{name}": (nodes[name], xnn(pt2e=per_channel))
        for name in ("depthwise", "deconv", "merge")
    }
    table |= {
        f"quantized-embedding-{bits}bit": (partial(embedding, bits), portable())
        for bits in (8, 4, 2)
    }
    table |= {
        f"quantized-{name}": (partial(quantize_ops, name), portable())
        for name in ("per-channel", "chosen", "per-token")
    }
    table |= {
        f"llama-{name}": (partial(llama_attention, name), portable(dynamic=True))
        for name in ("fused", "split", "indexed")
    }
    table |= {
        "xnn-partial": (partly_delegated, xnn()),
        "xnn-per-op": (mlp, xnn(xnnpack={"per_op_mode": True})),
        "xnn-inline-blob": (mlp, xnn(backend={"extract_delegate_segments": False})),
        "xnn-runtime-weights": (
            mlp,
            xnn(xnnpack={"force_non_static_weights_for_f32_linear": True}),
        ),
        "xnn-fp16-mlp": (mlp, xnn(dtype=torch.float16)),
        "xnn-fp16-conv": (conv_stack, xnn(dtype=torch.float16)),
        "xnn-fp16-binary": (nodes["binary"], xnn(dtype=torch.float16)),
        "xnn-bf16-linear": (wide_linear, xnn(xnnpack={"enable_bf16": True}, dtype=torch.bfloat16)),
        "xnn-int8-per-tensor-mlp": (mlp, xnn(pt2e={})),
        "xnn-int8-per-tensor-conv": (conv_stack, xnn(pt2e={})),
        "xnn-int8-per-channel-mlp": (mlp, xnn(pt2e=per_channel)),
        "xnn-int8-per-channel-cnn": (cnn, xnn(pt2e=per_channel)),
        "xnn-int8-mobilenet": (mobilenet, xnn(pt2e=per_channel)),
        "xnn-dynamic-int8-linear": (wide_linear, xnn(pt2e=dynamic_int8)),
        "xnn-dynamic-int8-conv": (conv_stack, xnn(pt2e=dynamic_int8)),
        "xnn-dynamic-int4-linear": (
            wide_linear,
            xnn(pt2e={**dynamic_int8, "weight_qmin": -8, "weight_qmax": 7}),
        ),
        "xnn-8da4w-linear": (wide_linear, xnn(torchao=int4(weight_granularity=PerGroup(32)))),
        "xnn-8da4w-per-channel": (wide_linear, xnn(torchao=int4(weight_granularity=PerAxis(0)))),
        "dynamic-xnn-8da4w": (
            gated_mlp,
            xnn(torchao=int4(weight_granularity=PerGroup(32)), dynamic=True),
        ),
        "dynamic-xnn-int8": (conv_stack, xnn(pt2e=per_channel, dynamic=True)),
        "dynamic-xnn-partial": (partly_delegated, xnn(dynamic=True)),
        "dynamic-symbolic-shapes": (symbolic_shapes, portable(dynamic=True)),
        "dynamic-symbolic-floats": (symbolic_floats, portable(dynamic=True)),
        "dynamic-data-dependent": (data_dependent, portable()),
        "dynamic-item": (item_slice, portable()),
        "quantized-per-tensor": (
            partial(quantize_ops, "per-tensor"),
            portable(backend={"do_quant_fusion_and_const_prop": True}),
        ),
        "quantized-portable-mlp": (mlp, portable(pt2e={})),
        "quantized-portable-conv": (conv_stack, portable(pt2e=per_channel)),
        "portable-fp16-mlp": (mlp, portable(dtype=torch.float16)),
        "portable-bf16-mlp": (mlp, portable(dtype=torch.bfloat16)),
        "channels-last-portable": (conv_stack, portable(channels_last=True)),
        "channels-last-xnn": (conv_stack, xnn(channels_last=True)),
        "channels-last-xnn-dynamic": (conv_stack, xnn(channels_last=True, dynamic=True)),
        "channels-last-copies": (dim_order_copies, portable()),
        "external-portable": (cnn, portable(weight_file=one_file)),
        "external-portable-two-files": (mlp, portable(weight_file=two_files)),
        "external-xnn": (transformer, xnn(weight_file=one_file)),
        "external-xnn-two-files": (mlp, xnn(weight_file=two_files)),
        "external-xnn-int8": (conv_stack, xnn(pt2e=per_channel, weight_file=one_file)),
        "memory-unplanned-io": (mlp, portable(backend={"memory_planning_pass": unplanned})),
        "memory-page-aligned": (mlp, xnn(backend={"segment_alignment": 4096})),
        "state-counter": (partial(counter, torch.zeros), portable()),
        "state-counter-initialised": (partial(counter, randn), portable(backend=initialised)),
        "state-kv-cache": (kv_cache, portable(dynamic=True)),
        "state-kv-cache-in-place": (
            kv_cache,
            portable(dynamic=True, backend={"run_reinplace_pass": True, **initialised}),
        ),
        "state-kv-cache-xnn": (kv_cache, xnn(dynamic=True)),
        "control-cond": (branch, portable()),
        "control-cond-xnn": (branch, xnn(decompose_first=True)),
        "control-map": (mapped, portable()),
        "control-scan": (scanned, portable()),
        "io-scalars": (scalar_inputs, portable()),
        "io-odd-outputs": (odd_outputs, portable()),
        "io-nested": (nested, portable()),
        "io-dtypes": (dtypes, portable()),
        "io-input-mutation": (input_mutation, portable()),
    }
    for name, (build, how) in table.items():
        yield f"programs/{name}", partial(write_program, build, how)
    yield "programs/methods-portable", partial(write_methods, portable())
    yield "programs/methods-xnn", partial(write_methods, xnn())
    yield "programs/state-shared", write_shared_state
    yield "programs/training", write_training
    for name, build in networks.items():
        yield f"onnx/{name}", partial(write_onnx, build)
    for name in ("mlp", "conv", "transformer", "text", "audio"):
        yield f"onnx/dynamic-{name}", partial(write_onnx, resizable[name], dynamic=True)
    yield "onnx/external-cnn", partial(write_onnx, cnn, external=True)


def main() -> None:
    parser = case.command_line(__doc__)
    parser.add_argument("--only", default="*", help="glob of the case names to write")
    arguments = parser.parse_args()
    case.prepare_process()
    corpus = case.Corpus(arguments.output)
    for name, write in catalogue():
        case.seed_all(arguments.seed, name)
        if fnmatch.fnmatch(name, arguments.only) and not corpus.add(name, write):
            print(name, corpus.rejected[name], flush=True)
    nodes = {f"xnn::{name}" for name in case.xnn_node_names()[1:]}
    print("XNNPACK nodes in no case:", *sorted(nodes - corpus.ops("programs/*")))


if __name__ == "__main__":
    main()

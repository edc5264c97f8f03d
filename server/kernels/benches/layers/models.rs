//! The layer shapes of some well-known networks, at batch 1.

use pteron_kernels::Activation;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    /// On a square input of side `size`, padded by half the kernel.
    Conv {
        size: usize,
        inputs: usize,
        outputs: usize,
        kernel: usize,
        stride: usize,
        groups: usize,
    },
    Linear {
        m: usize,
        k: usize,
        n: usize,
        activation: Activation,
    },
    Attention {
        queries: usize,
        keys: usize,
        heads: usize,
        depth: usize,
    },
    Batched {
        batch: usize,
        m: usize,
        k: usize,
        n: usize,
    },
    MaxPool {
        size: usize,
        channels: usize,
    },
    Norm {
        rows: usize,
        len: usize,
    },
    Softmax {
        rows: usize,
        len: usize,
    },
    Transpose {
        rows: usize,
        columns: usize,
    },
}

pub(crate) fn all() -> Vec<(&'static str, Vec<Shape>)> {
    vec![
        ("resnet18", resnet([2, 2, 2, 2], false)),
        ("resnet50", resnet([3, 4, 6, 3], true)),
        ("mobilenet_v2", mobilenet_v2()),
        ("minilm", encoder(6, 128, 384)),
        ("vit", encoder(12, 197, 768)),
        ("assorted", assorted()),
    ]
}

fn conv(size: usize, inputs: usize, outputs: usize, kernel: usize, stride: usize) -> Shape {
    Shape::Conv {
        size,
        inputs,
        outputs,
        kernel,
        stride,
        groups: 1,
    }
}

fn linear(m: usize, k: usize, n: usize) -> Shape {
    Shape::Linear {
        m,
        k,
        n,
        activation: Activation::None,
    }
}

fn resnet(depths: [usize; 4], bottleneck: bool) -> Vec<Shape> {
    let mut layers = vec![
        conv(224, 3, 64, 7, 2),
        Shape::MaxPool {
            size: 112,
            channels: 64,
        },
    ];
    let (mut size, mut inputs) = (56, 64);
    for (stage, depth) in depths.into_iter().enumerate() {
        let width = 64 << stage;
        let outputs = if bottleneck { 4 * width } else { width };
        for block in 0..depth {
            let stride = if stage > 0 && block == 0 { 2 } else { 1 };
            if inputs != outputs {
                layers.push(conv(size, inputs, outputs, 1, stride));
            }
            if bottleneck {
                layers.push(conv(size, inputs, width, 1, 1));
                layers.push(conv(size, width, width, 3, stride));
                layers.push(conv(size / stride, width, outputs, 1, 1));
            } else {
                layers.push(conv(size, inputs, width, 3, stride));
                layers.push(conv(size / stride, width, width, 3, 1));
            }
            (size, inputs) = (size / stride, outputs);
        }
    }
    layers.push(linear(1, inputs, 1000));
    layers
}

fn mobilenet_v2() -> Vec<Shape> {
    let mut layers = vec![conv(224, 3, 32, 3, 2)];
    let (mut size, mut inputs) = (112, 32);
    let stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ];
    for (expansion, outputs, depth, first_stride) in stages {
        for block in 0..depth {
            let (wide, stride) = (
                inputs * expansion,
                if block == 0 { first_stride } else { 1 },
            );
            if expansion > 1 {
                layers.push(conv(size, inputs, wide, 1, 1));
            }
            layers.push(Shape::Conv {
                size,
                inputs: wide,
                outputs: wide,
                kernel: 3,
                stride,
                groups: wide,
            });
            (size, inputs) = (size / stride, outputs);
            layers.push(conv(size, wide, outputs, 1, 1));
        }
    }
    layers.extend([conv(7, 320, 1280, 1, 1), linear(1, 1280, 1000)]);
    layers
}

fn encoder(depth: usize, tokens: usize, width: usize) -> Vec<Shape> {
    let (projection, norm) = (
        linear(tokens, width, width),
        Shape::Norm {
            rows: tokens,
            len: width,
        },
    );
    [
        projection,
        projection,
        projection,
        Shape::Attention {
            queries: tokens,
            keys: tokens,
            heads: 12,
            depth: width / 12,
        },
        projection,
        norm,
        Shape::Linear {
            m: tokens,
            k: width,
            n: 4 * width,
            activation: Activation::Gelu,
        },
        linear(tokens, 4 * width, width),
        norm,
    ]
    .repeat(depth)
}

/// Weight-bound products, and the kernels that the networks above leave out.
fn assorted() -> Vec<Shape> {
    let mut layers = Vec::from([1, 2, 4, 8].map(|m| linear(m, 2048, 4096)));
    layers.extend([
        Shape::Attention {
            queries: 1,
            keys: 1024,
            heads: 12,
            depth: 64,
        },
        Shape::Batched {
            batch: 12,
            m: 197,
            k: 64,
            n: 197,
        },
        Shape::Conv {
            size: 28,
            inputs: 256,
            outputs: 256,
            kernel: 3,
            stride: 1,
            groups: 32,
        },
        Shape::Conv {
            size: 28,
            inputs: 240,
            outputs: 240,
            kernel: 5,
            stride: 1,
            groups: 240,
        },
        Shape::Conv {
            size: 28,
            inputs: 240,
            outputs: 240,
            kernel: 5,
            stride: 2,
            groups: 240,
        },
        Shape::Softmax {
            rows: 2364,
            len: 197,
        },
        Shape::Transpose {
            rows: 3,
            columns: 224 * 224,
        },
        Shape::Transpose {
            rows: 224 * 224,
            columns: 3,
        },
        Shape::Transpose {
            rows: 256,
            columns: 56 * 56,
        },
    ]);
    layers
}

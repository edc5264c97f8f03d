//! Times the kernels on the layer shapes of real networks.
//!
//! `cargo bench -p pteron-kernels -- [NETWORK..]`
//!
//! A network's layers run in order, each with its own weights, so that the caches hold what they
//! would in a real run. A layer's time is its best over many passes, which suits a busy machine.

mod models;

use std::hint::black_box;
use std::time::{Duration, Instant};

use models::Shape;
use pteron_kernels::*;
use pulp::{Arch, Simd, WithSimd};

const TIME_PER_NETWORK: Duration = Duration::from_millis(1500);
const MIN_PASSES: usize = 8;

/// Elements in each buffer: enough for any layer's input, output, weights or scratch.
const BUFFER: usize = 1 << 23;

type Run<'a> = Box<dyn Fn(&[f32], &mut [f32], &mut [f32], &ThreadGroup) + 'a>;

struct Layer<'a> {
    name: String,
    flops: usize,
    /// Bytes of weights, before and after packing.
    bytes: [usize; 2],
    /// Takes the input, the output and scratch.
    run: Run<'a>,
}

fn main() {
    let wanted: Vec<_> = std::env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();
    println!(
        "{}, FMA peak {:.0} GFLOP/s a core",
        instruction_set(),
        fma_peak()
    );

    let values: Vec<_> = (0..BUFFER)
        .map(|i| (i * 7919 % 2003) as f32 / 2003.0 - 0.5)
        .collect();
    let groups = [ThreadGroup::new(1), ThreadGroup::new(2)];
    for (name, shapes) in models::all() {
        if !wanted.is_empty() && !wanted.iter().any(|wanted| wanted == name) {
            continue;
        }

        let start = Instant::now();
        let layers: Vec<_> = shapes
            .iter()
            .map(|&shape| prepare(shape, &values, &groups[1]))
            .collect();
        let [raw, packed] =
            [0, 1].map(|i| layers.iter().map(|layer| layer.bytes[i]).sum::<usize>());
        println!(
            "\n{name}: packed in {:.0?}, to {:.2} times {} MB",
            start.elapsed(),
            packed as f64 / raw as f64,
            raw / 1_000_000
        );
        report(
            &layers,
            &groups
                .each_ref()
                .map(|group| measure(&layers, &values, group)),
        );
    }
}

/// The best time of each layer, then of a whole pass, in seconds.
fn measure(layers: &[Layer], values: &[f32], threads: &ThreadGroup) -> Vec<f64> {
    let mut storage = [values.to_vec(), values.to_vec(), values.to_vec()];
    let [mut input, mut out, scratch] = storage.each_mut().map(|buffer| {
        let start = buffer.as_ptr().align_offset(64);
        &mut buffer[start..]
    });

    let mut best = vec![f64::INFINITY; layers.len() + 1];
    let (start, mut passes) = (Instant::now(), 0);
    while passes < MIN_PASSES || start.elapsed() < TIME_PER_NETWORK {
        let pass = Instant::now();
        for (layer, best) in layers.iter().zip(&mut best) {
            let start = Instant::now();
            (layer.run)(input, out, scratch, threads);
            *best = best.min(start.elapsed().as_secs_f64());
            std::mem::swap(&mut input, &mut out);
        }
        best[layers.len()] = best[layers.len()].min(pass.elapsed().as_secs_f64());
        passes += 1;
    }
    best
}

fn report(layers: &[Layer], times: &[Vec<f64>; 2]) {
    println!(
        "{:<46}count    1 thread: us GFLOP/s   2 threads: us GFLOP/s",
        ""
    );
    let line = |name: &str, count: usize, flops: usize, seconds: [f64; 2]| {
        let cells =
            seconds.map(|time| format!("{:16.0}{:8.1}", time * 1e6, flops as f64 / time / 1e9));
        println!("{name:<46}{count:5}{}", cells.concat());
    };

    for (index, layer) in layers.iter().enumerate() {
        let same: Vec<_> = (0..layers.len())
            .filter(|&i| layers[i].name == layer.name)
            .collect();
        if same[0] == index {
            let mean =
                |times: &Vec<f64>| same.iter().map(|&i| times[i]).sum::<f64>() / same.len() as f64;
            line(
                &layer.name,
                same.len(),
                layer.flops,
                times.each_ref().map(mean),
            );
        }
    }

    let (count, flops) = (layers.len(), layers.iter().map(|layer| layer.flops).sum());
    line(
        "sum of the layers",
        count,
        flops,
        times.each_ref().map(|times| times[..count].iter().sum()),
    );
    line(
        "best whole pass",
        count,
        flops,
        times.each_ref().map(|times| times[count]),
    );
}

fn square(size: usize, kernel: usize, stride: usize) -> (Window, Images) {
    let window = Window {
        kernel: [kernel; 2],
        stride: [stride; 2],
        dilation: [1; 2],
        padding: [kernel / 2; 2],
    };
    (
        window,
        Images {
            batch: 1,
            input: [size; 2],
            output: [size / stride; 2],
        },
    )
}

/// Winograd layers are credited with the operations of the definition.
fn prepare<'a>(shape: Shape, values: &'a [f32], threads: &ThreadGroup) -> Layer<'a> {
    let unweighted = |name, flops, run| Layer {
        name,
        flops,
        bytes: [0, 0],
        run,
    };
    let epilogue = |columns: usize, activation| Epilogue {
        bias: Some(&values[..columns]),
        residual: None,
        activation,
    };

    match shape {
        Shape::Conv {
            size,
            inputs,
            outputs,
            kernel,
            stride,
            groups,
        } => {
            let (window, images) = square(size, kernel, stride);
            let spec = ConvSpec {
                input_channels: inputs,
                output_channels: outputs,
                groups,
                window,
                typical_output: images.output,
            };
            let (depth, pixels) = (kernel * kernel * inputs / groups, (size / stride).pow(2));
            let filter = Strided {
                data: values,
                strides: [depth, kernel, 1, kernel * kernel],
            };
            let slab = &mut Slab::new(spec.footprint());
            let conv = PackedConv::new(spec, filter, Some(&values[..outputs]), slab, threads);
            let epilogue = epilogue(outputs, Activation::Clamp { min: 0.0, max: 6.0 });
            Layer {
                name: format!(
                    "{size}x{size} {inputs}>{outputs} k{kernel} s{stride} g{groups} {}",
                    conv.method_name()
                ),
                flops: 2 * pixels * depth * outputs,
                bytes: [4 * depth * outputs, spec.footprint()],
                run: Box::new(move |input, out, scratch, threads| {
                    let (input, out) =
                        (&input[..size * size * inputs], &mut out[..pixels * outputs]);
                    conv.run(images, input, epilogue, (out, outputs), scratch, threads);
                }),
            }
        }
        Shape::Linear {
            m,
            k,
            n,
            activation,
        } => {
            let matrix = PackedMatrix::new(
                k,
                n,
                Strided {
                    data: values,
                    strides: [1, k],
                },
                None,
                &mut Slab::new(PackedMatrix::footprint(k, n)),
                threads,
            );
            let epilogue = epilogue(n, activation);
            Layer {
                name: format!("linear {m}x{k}x{n} {activation:?}"),
                flops: 2 * m * k * n,
                bytes: [4 * k * n, PackedMatrix::footprint(k, n)],
                run: Box::new(move |input, out, _, threads| {
                    matrix.multiply(m, input, k, epilogue, &mut out[..m * n], threads);
                }),
            }
        }
        Shape::Attention {
            queries,
            keys,
            heads,
            depth,
        } => {
            let attention = Attention {
                batch: 1,
                queries,
                keys,
                heads,
                key_heads: heads,
                depth,
                value_depth: depth,
                scale: 0.125,
                causal: false,
                zero_masked_rows: true,
                mask_replaces: false,
            };
            let (strides, len) = ([0, heads * depth, depth, 1], keys * heads * depth);
            let operands = [0, 1, 2].map(|i| Strided {
                data: &values[i * len..],
                strides,
            });
            unweighted(
                format!("attention {queries}x{keys}, {heads} heads of {depth}"),
                4 * queries * len,
                Box::new(move |_, out, scratch, threads| {
                    attention.run(
                        operands,
                        None,
                        &mut out[..queries * heads * depth],
                        scratch,
                        threads,
                    );
                }),
            )
        }
        Shape::Batched { batch, m, k, n } => unweighted(
            format!("batched {batch} of {m}x{k}x{n}"),
            2 * batch * m * k * n,
            Box::new(move |_, out, scratch, threads| {
                let [a, b] = [[k, 1], [1, k]].map(|strides| Strided {
                    data: values,
                    strides,
                });
                let (offsets, out) = (|i| [i * m * k, i * n * k], &mut out[..batch * m * n]);
                BatchedProduct { batch, m, k, n }.run(
                    a,
                    b,
                    &offsets,
                    Epilogue::default(),
                    out,
                    scratch,
                    threads,
                );
            }),
        ),
        Shape::MaxPool { size, channels } => unweighted(
            format!("max pool {size}x{size}x{channels}"),
            0,
            Box::new(move |input, out, _, threads| {
                let ((window, images), len) = (square(size, 3, 2), size * size * channels);
                let pool = Pool {
                    kind: PoolKind::Max,
                    channels,
                    window,
                };
                pool.run(images, &input[..len], &mut out[..len / 4], threads);
            }),
        ),
        Shape::Norm { rows, len } => unweighted(
            format!("layer norm {rows}x{len}"),
            0,
            Box::new(move |input, out, _, threads| {
                let term = Some(&values[..len]);
                let norm = Norm {
                    kind: NormKind::Layer,
                    epsilon: 1e-5,
                    weight: term,
                    bias: term,
                };
                norm.run(len, &input[..rows * len], &mut out[..rows * len], threads);
            }),
        ),
        Shape::Softmax { rows, len } => unweighted(
            format!("softmax {rows}x{len}"),
            0,
            Box::new(move |input, out, _, threads| {
                softmax(len, &input[..rows * len], &mut out[..rows * len], threads);
            }),
        ),
        Shape::Transpose { rows, columns } => unweighted(
            format!("transpose {rows}x{columns}"),
            0,
            Box::new(move |input, out, _, threads| {
                let out = bytemuck::cast_slice_mut(&mut out[..rows * columns]);
                copy_strided(
                    &[columns, rows],
                    bytemuck::cast_slice(input),
                    &[1, columns],
                    out,
                    threads,
                );
            }),
        ),
    }
}

/// GFLOP/s of independent multiply-adds that never leave the registers.
fn fma_peak() -> f64 {
    const CHAINS: usize = 12;
    const STEPS: usize = 200_000;

    struct Chains;

    impl WithSimd for Chains {
        type Output = usize;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> usize {
            let mut sums = black_box([simd.splat_f32s(1.0); CHAINS]);
            let factor = black_box(simd.splat_f32s(0.5));
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = simd.mul_add_e_f32s(factor, factor, *sum);
                }
            }
            black_box(sums);
            2 * STEPS * CHAINS * S::F32_LANES
        }
    }

    let rate = |_| {
        let start = Instant::now();
        Arch::new().dispatch(Chains) as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..200).map(rate).fold(0.0, f64::max)
}

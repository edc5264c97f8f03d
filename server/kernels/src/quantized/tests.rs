use half::{bf16, f16};

use super::*;
use crate::memory::{Strided, extent};
use crate::testing::{Random, assert_close, dirty, on_every_target, taps, with_every_group};
use crate::{ConvSpec, Epilogue, Images, ThreadGroup, Window};

fn bytes(random: &mut Random, len: usize) -> Vec<i8> {
    (0..len).map(|_| random.below(256) as i8).collect()
}

fn affine(random: &mut Random) -> Affine {
    Affine {
        scale: random.pick(&[0.003, 0.01, 0.25]),
        zero_point: random.pick(&[-128, -7, 0, 127]),
    }
}

fn quantizer(random: &mut Random) -> Quantizer {
    let [least, greatest] = random.pick(&[[-128, 127], [-128, 127], [-127, 127], [3, 90]]);
    Quantizer {
        affine: affine(random),
        least,
        greatest,
    }
}

fn real(affine: Affine, q: i8) -> f32 {
    (f32::from(q) - f32::from(affine.zero_point)) * affine.scale
}

fn rounded(quantizer: Quantizer, x: f32) -> i8 {
    let steps = (x * quantizer.affine.scale.recip()).round_ties_even() as i64;
    let q = steps.saturating_add(quantizer.affine.zero_point.into());
    q.clamp(quantizer.least.into(), quantizer.greatest.into()) as i8
}

fn rounded_row(row: &[f32]) -> Vec<f32> {
    if !row.iter().all(|x| x.is_finite()) {
        return vec![f32::NAN; row.len()];
    }
    let (low, high) = (row.iter()).fold((0f32, 0f32), |(lo, hi), &x| (lo.min(x), hi.max(x)));
    let multiplier = if low < high {
        255.0 / (high - low)
    } else {
        1.0
    };
    let zero = (-128.0 - low * multiplier).round_ties_even();
    let q = |x: &f32| ((x * multiplier).round_ties_even() + zero).clamp(-128.0, 127.0);
    (row.iter().map(|x| (q(x) - zero) * multiplier.recip())).collect()
}

/// A left operand of `count` rows or images of `len` elements, which lie `stride` apart.
struct Left {
    bytes: Vec<i8>,
    floats: Vec<f32>,
    affine: Option<Affine>,
    /// What it stands for, densely.
    reals: Vec<f32>,
}

impl Left {
    fn new(random: &mut Random, [count, len, stride]: [usize; 3]) -> Self {
        let size = count * stride;
        let (bytes, floats) = (bytes(random, size), random.values(size));
        let affine = random.flip().then(|| affine(random));
        let reals = (0..count).flat_map(|row| {
            let row = row * stride..row * stride + len;
            match affine {
                Some(affine) => bytes[row].iter().map(|&q| real(affine, q)).collect(),
                None => rounded_row(&floats[row]),
            }
        });
        Self {
            reals: reals.collect(),
            bytes,
            floats,
            affine,
        }
    }

    fn input(&self) -> Input<'_> {
        match self.affine {
            Some(affine) => Input::Static(&self.bytes, affine),
            None => Input::Dynamic(&self.floats),
        }
    }
}

/// Runs a contraction into floats and into bytes, with a random epilogue.
fn check(
    random: &mut Random,
    columns: usize,
    sums: Vec<f64>,
    run: impl Fn(Epilogue, Output),
    case: impl std::fmt::Debug,
) {
    let epilogue = random.epilogue(sums.len() / columns.max(1), columns);
    let largest = (sums.iter().filter(|x| x.is_finite())).fold(1.0, |all, x| x.abs().max(all));
    let want: Vec<_> = (sums
        .iter()
        .enumerate()
        .map(|(at, &x)| epilogue.finish(at, x)))
    .collect();

    let mut floats = dirty(want.len());
    run(epilogue.borrow(), Output::Float(&mut floats));
    let scale = (want.iter().filter(|x| x.is_finite())).fold(1.0, |all, x| x.abs().max(all));
    assert_close(&floats, want.clone(), 1e-5 * largest / scale, &case);

    let (quantizer, mut out) = (quantizer(random), bytes(random, want.len()));
    run(epilogue.borrow(), Output::Quantized(&mut out, quantizer));
    for (at, (got, want)) in out.into_iter().zip(want).enumerate() {
        let [low, high] = [-1e-5, 1e-5].map(|e| rounded(quantizer, (want + e * largest) as f32));
        assert!(
            (low..=high).contains(&got),
            "element {at} is {got}, not {low} to {high}, in {case:?} with {quantizer:?}"
        );
    }
}

/// A random matrix, and its `[n, k]` values.
fn matrix(random: &mut Random, format: Format) -> (MatrixSpec, NarrowMatrix, Vec<f32>) {
    let groups = random.pick(&[1, 1, 2, 5]);
    let groups = if format.is_integer() { groups } else { 1 };
    let k = groups * random.pick(&[0, 1, 2, 7, 32, 65, 301]);
    let n = random.pick(&[0, 1, 8, 9, 16, 17, 24, 41, 64, 283]);
    let spec = MatrixSpec {
        format,
        k,
        n,
        groups,
    };

    let size = if format == Format::Int4 {
        k.div_ceil(2)
    } else {
        k
    };
    let strides = random.pick(&[[size, 1], [1, n], [size + 3, 1]]);
    let len = extent(&[n, size], &strides);
    let at = |index: usize, per: usize| index / k * strides[0] + index % k / per * strides[1];
    if !format.is_integer() {
        let narrow = |x: f32| match format {
            Format::F16 => (f16::from_f32(x).to_bits(), f16::from_f32(x).to_f32()),
            _ => (bf16::from_f32(x).to_bits(), bf16::from_f32(x).to_f32()),
        };
        let (data, reals): (Vec<_>, Vec<_>) = random.values(len).into_iter().map(narrow).unzip();
        let strides = [strides[1], strides[0]];
        let packed = NarrowMatrix::half(
            spec,
            Strided {
                data: &data,
                strides,
            },
        );
        return (spec, packed, (0..n * k).map(|i| reals[at(i, 1)]).collect());
    }

    let data: Vec<u8> = bytemuck::cast_vec(bytes(random, len));
    let scales: Vec<_> = random.values(n * groups).iter().map(|x| x / 64.0).collect();
    let reals = (0..n * k).map(|i| {
        let q = match (format, i % k % 2) {
            (Format::Int8, _) => data[at(i, 1)] as i8,
            (_, 0) => (data[at(i, 2)] % 16) as i8 - 8,
            _ => (data[at(i, 2)] / 16) as i8 - 8,
        };
        f32::from(q) * scales[i / (k / groups)]
    });
    let packed = NarrowMatrix::quantized(
        spec,
        Strided {
            data: &data,
            strides,
        },
        &scales,
    );
    (spec, packed, reals.collect())
}

fn product(a: &[f32], weights: &[f32], [m, k, n]: [usize; 3], stride: usize) -> Vec<f64> {
    let term =
        |at: usize, i| f64::from(a[at / n * stride + i]) * f64::from(weights[at % n * k + i]);
    (0..m * n)
        .map(|at| (0..k).map(|i| term(at, i)).sum())
        .collect()
}

const ROWS: [usize; 11] = [0, 1, 1, 2, 3, 4, 5, 6, 13, 31, 103];

#[test]
fn integer_products_match_the_reference() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..80 {
            let format = random.pick(&[Format::Int8, Format::Int4]);
            let (spec, packed, weights) = matrix(&mut random, format);
            let (m, stride) = (random.pick(&ROWS), spec.k + random.below(3));
            let a = Left::new(&mut random, [m, spec.k, stride]);

            let len = spec.scratch_len(m, a.affine.is_none(), threads.threads());
            let run = |epilogue: Epilogue, out: Output| {
                packed.multiply(
                    [m, stride],
                    a.input(),
                    epilogue,
                    out,
                    &mut dirty(len),
                    threads,
                );
            };
            let sums = product(&a.reals, &weights, [m, spec.k, spec.n], spec.k);
            check(&mut random, spec.n, sums, run, (spec, m, a.affine));
        }
    });
}

#[test]
fn float_products_match_the_reference() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..80 {
            let format = random.pick(&[Format::Int8, Format::Int4, Format::F16, Format::Bf16]);
            let (spec, packed, weights) = matrix(&mut random, format);
            let (m, stride) = (random.pick(&ROWS), spec.k + random.below(3));
            let mut a = random.values(extent(&[m, spec.k], &[stride, 1]));
            if !a.is_empty() && random.flip() {
                let at = random.below(a.len());
                a[at] = f32::NAN;
            }

            let len = spec.float_scratch_len(m, threads.threads());
            let run = |epilogue: Epilogue, out: Output| {
                packed.multiply_floats([m, stride], &a, epilogue, out, &mut dirty(len), threads);
            };
            let sums = product(&a, &weights, [m, spec.k, spec.n], stride);
            check(&mut random, spec.n, sums, run, (spec, m));

            let bits = |m: usize| {
                let (mut out, len) = (
                    dirty(m * spec.n),
                    spec.float_scratch_len(m, threads.threads()),
                );
                let (plain, into) = (Epilogue::default(), Output::Float(&mut out));
                packed.multiply_floats([m, stride], &a, plain, into, &mut dirty(len), threads);
                Vec::from_iter(out.iter().map(|x| (!x.is_nan()).then(|| x.to_bits())))
            };
            assert!(
                bits(m).starts_with(&bits(m.min(1))),
                "{spec:?}: a row alone differs"
            );
        }
    });
}

fn conv_spec([groups, inputs, outputs]: [usize; 3], window: Window) -> ConvSpec {
    ConvSpec {
        input_channels: groups * inputs,
        output_channels: groups * outputs,
        groups,
        window,
        typical_output: [0, 0],
    }
}

fn check_conv(random: &mut Random, spec: ConvSpec, images: Images, threads: &ThreadGroup) {
    let (channels, outputs) = (spec.input_channels, spec.output_channels);
    let ([height, width], inputs) = (spec.window.kernel, channels / spec.groups);
    let strides = random.pick(&[
        [height * width * inputs, width * inputs, inputs, 1],
        [height * width * inputs, width, 1, height * width],
    ]);
    let data = &bytes(random, outputs * height * width * inputs);
    let scales: Vec<_> = random.values(outputs).iter().map(|x| x / 64.0).collect();
    let packed = QuantizedConv::new(spec, Strided { data, strides }, &scales);

    let len = images.input[0] * images.input[1] * channels;
    let x = Left::new(random, [images.batch, len, len]);
    let sums = (0..images.output_pixels()).flat_map(|pixel| {
        let (taps, x, scales) = (taps(spec.window, images, pixel), &x, &scales);
        (0..outputs).map(move |output| {
            let first = output / (outputs / spec.groups) * inputs;
            let mut sum = 0.0;
            for &([i, j], source) in &taps {
                let weights = &data[output * strides[0]..];
                for c in 0..inputs {
                    let weight = weights[i * strides[1] + j * strides[2] + c * strides[3]];
                    sum += f64::from(x.reals[source * channels + first + c]) * f64::from(weight);
                }
            }
            sum * f64::from(scales[output])
        })
    });

    let len = QuantizedConv::scratch_len(&spec, images, x.affine.is_none(), threads.threads());
    let run = |epilogue: Epilogue, out: Output| {
        packed.run(images, x.input(), epilogue, out, &mut dirty(len), threads);
    };
    check(
        random,
        outputs,
        sums.collect(),
        run,
        (spec, images, x.affine),
    );
}

#[test]
fn convolutions_match_the_reference() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..120 {
            let channels = random.pick(&[
                [1, 0, 3],
                [1, 1, 1],
                [1, 3, 33],
                [1, 16, 24],
                [1, 37, 7],
                [3, 5, 18],
                [5, 1, 1],
                [17, 1, 2],
                [16, 1, 1],
                [41, 1, 1],
            ]);
            let mut window = random.window();
            let mut images = random.images(window);
            match random.below(4) {
                0 => (window, images.output) = (Window::POINT, images.input),
                1 => window.kernel = [3, 3],
                _ => {}
            }
            check_conv(&mut random, conv_spec(channels, window), images, threads);
        }
    });
}

#[test]
fn winograd_convolutions_match_the_reference() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..8 {
            let padding = [random.below(3), random.below(3)];
            let window = Window {
                kernel: [3, 3],
                padding,
                ..Window::POINT
            };
            let images = Images {
                batch: random.pick(&[1, 2]),
                input: [random.pick(&[6, 9]), random.pick(&[7, 15])],
                output: [random.pick(&[7, 8]), random.pick(&[7, 14])],
            };
            let spec = conv_spec(
                [1, random.pick(&[16, 48]), random.pick(&[32, 37, 83])],
                window,
            );
            assert!(winograd::suits(&spec, images) || quads::is_available());
            check_conv(&mut random, spec, images, threads);
        }
    });
}

#[test]
fn sums_of_extreme_values_are_exact() {
    let extremes = [(-128, 127), (127, -128), (-128, 0), (127, 0)];
    let threads = ThreadGroup::new(1);
    on_every_target(|| {
        // The longest sum passes 2^32, and the last two lie at each side of Winograd's limit.
        for (channels, side, outputs) in [
            ([1, 2, 17], 1, 1),
            ([1, 3 << 16, 1], 1, 1),
            ([1, 1 << 16, 1], 1, 1),
            ([1, 64, 32], 4, 1),
            ([16, 1, 1], 4, 1),
            ([1, 1824, 32], 3, 2),
            ([1, 1840, 32], 3, 2),
        ] {
            for ((value, zero_point), weight) in
                extremes.into_iter().flat_map(|x| [(x, -128), (x, 127)])
            {
                let window = Window {
                    kernel: [side; 2],
                    ..Window::POINT
                };
                let spec = conv_spec(channels, window);
                let filter = Strided {
                    data: &[weight],
                    strides: [0; 4],
                };
                let packed = QuantizedConv::new(spec, filter, &vec![1.0; spec.output_channels]);
                let images = Images {
                    batch: 13,
                    input: [side + outputs - 1; 2],
                    output: [outputs; 2],
                };

                let data = vec![value; 13 * images.input[0].pow(2) * spec.input_channels];
                let input = Input::Static(
                    &data,
                    Affine {
                        scale: 1.0,
                        zero_point,
                    },
                );
                let mut out = dirty(images.output_pixels() * spec.output_channels);
                let scratch = &mut dirty(QuantizedConv::scratch_len(&spec, images, false, 1));
                packed.run(
                    images,
                    input,
                    Epilogue::default(),
                    Output::Float(&mut out),
                    scratch,
                    &threads,
                );

                let term = (f64::from(value) - f64::from(zero_point)) * f64::from(weight);
                let sum = (term * (side * side * channels[1]) as f64) as f32;
                let want = vec![sum.into(); out.len()];
                assert_close(&out, want, 0.0, (spec, value, zero_point, weight));
            }
        }
    });
}

#[test]
fn conversions_are_exact() {
    let mut random = Random::new();
    on_every_target(|| {
        for len in (0..70).chain([1031]) {
            let quantizer = quantizer(&mut random);
            let mut values = random.values(len);
            for x in &mut values {
                let tie = (random.below(600) as f32 - 299.5) * quantizer.affine.scale;
                *x = random.pick(&[*x, *x, tie, tie, *x * 1e20]);
            }
            random.poison(&mut values);

            let mut out = bytes(&mut random, len);
            quantize(quantizer, &values, &mut out);
            let want: Vec<_> = values.iter().map(|&x| rounded(quantizer, x)).collect();
            assert_eq!(out, want, "{quantizer:?} of {values:?}");

            let (q, mut reals) = (bytes(&mut random, len), dirty(len));
            dequantize(quantizer.affine, &q, &mut reals);
            let want = q.iter().map(|&q| real(quantizer.affine, q).into());
            assert_close(&reals, want, 0.0, quantizer);
        }
    });
}

#[test]
fn rows_are_rounded_to_steps_of_their_own() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for width in [1, 5, 16, 77, 2500] {
            let mut values = random.values(9 * width);
            values[..width].fill(0.0);
            values[width..2 * width]
                .iter_mut()
                .for_each(|x| *x = x.abs());
            random.poison(&mut values);

            let mut out = dirty(values.len());
            round_rows(width, &values, &mut out, threads);
            let want = values.chunks(width).flat_map(rounded_row).map(f64::from);
            assert_close(&out, want, 0.0, width);
        }

        let mut out = dirty(2);
        round_rows(2, &[0.0, 1e-40], &mut out, threads);
        assert_eq!(out, [0.0; 2]);
    });
}

#[test]
fn stored_rows_are_expanded_by_their_groups() {
    with_every_group(|threads| {
        let mut out = dirty(6);
        let data = [0x80, 0x0f, 0x79, 0xf1];
        dequantize_rows(Format::Int4, [3, 1], &data, &[1.0, 0.5], &mut out, threads);
        assert_eq!(out, [-8.0, 0.0, 7.0, 0.5, -0.5, -3.5]);

        let data = [0x80, 0x7f, 0, 1, 2, 0xff];
        dequantize_rows(Format::Int8, [6, 2], &data, &[1.0, 0.5], &mut out, threads);
        assert_eq!(out, [-128.0, 127.0, 0.0, 0.5, 1.0, -0.5]);
    });
}

#[test]
fn max_pooling_matches_the_reference() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..100 {
            let (window, channels) = (random.window(), random.pick(&[0, 1, 5, 32, 77]));
            let images = random.images(window);
            let input = bytes(
                &mut random,
                images.batch * images.input[0] * images.input[1] * channels,
            );

            let mut out = bytes(&mut random, images.output_pixels() * channels);
            max_pool((images, window), channels, &input, &mut out, threads);
            let want = (0..out.len()).map(|at| {
                let pixels = taps(window, images, at / channels).into_iter();
                let values = pixels.map(|(_, pixel)| input[pixel * channels + at % channels]);
                values.max().unwrap_or(i8::MIN)
            });
            assert_eq!(out, want.collect::<Vec<_>>(), "{window:?} over {images:?}");
        }
    });
}

use super::*;
use crate::testing::{Random, assert_close, dirty, taps, with_every_group};

fn spec([inputs, outputs, groups]: [usize; 3], window: Window, typical: usize) -> ConvSpec {
    ConvSpec {
        input_channels: inputs * groups,
        output_channels: outputs * groups,
        groups,
        window,
        typical_output: [typical; 2],
    }
}

fn square(kernel: usize, stride: usize, padding: [usize; 2]) -> Window {
    Window {
        kernel: [kernel; 2],
        stride: [stride; 2],
        dilation: [1; 2],
        padding,
    }
}

fn pack(spec: ConvSpec, filter: Strided<4>, threads: &ThreadGroup) -> PackedConv {
    let slab = &mut Slab::new(spec.footprint());
    PackedConv::new(spec, filter, None, slab, threads)
}

/// Compares with the definition, with NaN and infinities in the input. Returns the method used.
fn check(
    spec: ConvSpec,
    images: Images,
    random: &mut Random,
    threads: &ThreadGroup,
) -> &'static str {
    let ([height, width], inputs) = (spec.window.kernel, spec.group_inputs());
    let (channels, outputs) = (spec.input_channels, spec.output_channels);
    let strides = random.pick(&[
        [height * width * inputs, width * inputs, inputs, 1],
        [inputs * height * width, width, 1, height * width],
        [1, width * inputs * outputs, inputs * outputs, outputs],
    ]);
    let weights = random.values(outputs * height * width * inputs);
    let scale = random.maybe_values(outputs);
    let mut input = random.values(images.batch * images.input[0] * images.input[1] * channels);
    random.poison(&mut input);
    let epilogue = random.epilogue(images.output_pixels(), outputs);

    let conv = PackedConv::new(
        spec,
        Strided {
            data: &weights,
            strides,
        },
        scale.as_deref(),
        &mut Slab::new(spec.footprint()),
        threads,
    );
    assert_eq!(Weights::footprint(conv.weights.len()), spec.footprint());
    let may_leave_gaps = spec.groups == 1 && epilogue.borrow().residual.is_none();
    let pitch = outputs
        + if may_leave_gaps {
            random.pick(&[0, 5])
        } else {
            0
        };
    let mut out = dirty(extent(&[images.output_pixels(), outputs], &[pitch, 1]));
    let scratch = &mut dirty(spec.scratch_len(images, threads.threads()));
    conv.run(
        images,
        &input,
        epilogue.borrow(),
        (&mut out, pitch),
        scratch,
        threads,
    );
    let (out, gaps): (Vec<_>, Vec<_>) =
        (out.into_iter().enumerate()).partition(|(at, _)| at % pitch < outputs);
    assert!(
        gaps.iter().all(|(_, gap)| gap.is_nan()),
        "{spec:?} wrote between its pixels"
    );
    let out: Vec<_> = out.into_iter().map(|(_, value)| value).collect();

    let mut want = Vec::new();
    for pixel in 0..images.output_pixels() {
        let taps = taps(spec.window, images, pixel);
        for output in 0..outputs {
            let (first, mut sum) = (output / spec.group_outputs() * inputs, 0.0);
            for &([y, x], source) in &taps {
                let tap = output * strides[0] + y * strides[1] + x * strides[2];
                for i in 0..inputs {
                    let value = input[source * channels + first + i];
                    sum += f64::from(value) * f64::from(weights[tap + i * strides[3]]);
                }
            }
            let scale = scale.as_ref().map_or(1.0, |scale| scale[output].into());
            want.push(epilogue.finish(want.len(), sum * scale));
        }
    }

    // A saturating activation hides the scale of the sums, but not their error.
    let tolerance = match (conv.method, epilogue.borrow().activation) {
        (Method::Winograd(_), activation) if activation != crate::Activation::None => 5e-4,
        _ => 2e-5,
    };
    assert_close(&out, want, tolerance, (spec, images, strides));
    conv.method_name()
}

#[test]
fn dense_and_grouped_convolutions_match_the_definition() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..120 {
            let channels = [
                random.pick(&[0, 1, 3, 3, 8, 33]),
                random.pick(&[0, 1, 2, 8, 19, 40]),
                random.pick(&[1, 1, 1, 2, 5]),
            ];
            let window = random.window();
            check(
                spec(channels, window, 0),
                random.images(window),
                &mut random,
                threads,
            );
        }
    });
}

#[test]
fn pointwise_convolutions_match_the_definition() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for (stride, groups) in [(1, 1), (1, 3), (2, 1), (2, 2)] {
            let (input, window) = ([19, 21], square(1, stride, [0, 0]));
            let images = Images {
                batch: 2,
                input,
                output: input.map(|n| n.div_ceil(stride)),
            };
            check(
                spec([37, 45, groups], window, 0),
                images,
                &mut random,
                threads,
            );
        }
    });
}

#[test]
fn depthwise_convolutions_match_the_definition() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for _ in 0..150 {
            let (any, padding) = (random.window(), [random.below(3), random.below(3)]);
            let window = random.pick(&[
                any,
                square(3, 1, padding),
                square(3, 2, padding),
                square(5, 1, padding),
                square(5, 2, padding),
                square(7, 1, padding),
            ]);
            let (multiplier, groups) = (random.pick(&[1, 1, 1, 3]), random.pick(&[16, 19, 72]));
            let spec = spec([1, multiplier, groups], window, 0);
            let method = check(spec, random.images(window), &mut random, threads);
            assert_eq!(method == "depthwise", multiplier == 1);
        }
    });
}

#[test]
fn winograd_matches_the_definition_and_keeps_nan_in_its_window() {
    let mut random = Random::new();
    with_every_group(|threads| {
        for (typical, method) in [(12, "winograd 2x2"), (13, "winograd 4x4")] {
            for case in 0..16 {
                let window = square(3, 1, [random.below(3), random.below(4)]);
                let channels = [random.pick(&[32, 37]), random.pick(&[32, 35, 57]), 1];
                let images = match case {
                    0 => Images {
                        batch: 3,
                        input: [53, 55],
                        output: [53, 55],
                    },
                    1 => Images {
                        batch: 1,
                        input: [27, 45],
                        output: [27, 45],
                    },
                    _ => random.images(window),
                };
                assert_eq!(
                    check(
                        spec(channels, window, typical),
                        images,
                        &mut random,
                        threads
                    ),
                    method
                );
            }
        }
    });
}

#[test]
fn an_infinite_weight_gives_infinity_rather_than_nan() {
    with_every_group(|threads| {
        let spec = spec([32, 32, 1], square(3, 1, [0, 0]), 56);
        let mut weights = vec![1.0; 32 * 9 * 32];
        weights[0] = f32::INFINITY;
        let filter = Strided {
            data: &weights,
            strides: [288, 96, 32, 1],
        };
        let conv = pack(spec, filter, threads);

        let images = Images {
            batch: 1,
            input: [6, 6],
            output: [4, 4],
        };
        let (mut out, mut scratch) = (
            dirty(16 * 32),
            dirty(spec.scratch_len(images, threads.threads())),
        );
        conv.run(
            images,
            &[1.0; 36 * 32],
            Epilogue::default(),
            (&mut out, 32),
            &mut scratch,
            threads,
        );
        let want = (0..out.len()).map(|at| if at % 32 == 0 { f64::INFINITY } else { 288.0 });
        assert_close(&out, want, 0.0, spec);
    });
}

#[test]
fn an_infinite_weight_meets_the_padding_wherever_tiles_are_cut() {
    with_every_group(|threads| {
        let spec = spec([1, 1, 1], square(3, 1, [1, 1]), 0);
        let filter = Strided {
            data: &[f32::INFINITY],
            strides: [0; 4],
        };
        let images = Images {
            batch: 1,
            input: [3, 29],
            output: [3, 29],
        };
        let mut out = [0.0; 3 * 29];
        let scratch = &mut dirty(spec.scratch_len(images, threads.threads()));
        let conv = pack(spec, filter, threads);
        conv.run(
            images,
            &[1.0; 3 * 29],
            Epilogue::default(),
            (&mut out, 1),
            scratch,
            threads,
        );
        let want = (0..out.len()).map(|at| {
            if (30..57).contains(&at) {
                f64::INFINITY
            } else {
                f64::NAN
            }
        });
        assert_close(&out, want, 0.0, spec);
    });
}

fn packed(spec: ConvSpec, random: &mut Random, threads: &ThreadGroup) -> PackedConv {
    let ([height, width], inputs) = (spec.window.kernel, spec.group_inputs());
    let filter = Strided {
        data: &random.values(spec.output_channels * height * width * inputs),
        strides: [height * width * inputs, width * inputs, inputs, 1],
    };
    pack(spec, filter, threads)
}

#[test]
fn a_pair_gives_the_bits_of_its_two_convolutions() {
    let mut random = Random::new();
    with_every_group(|threads| {
        let mut pairs = 0;
        for _ in 0..120 {
            let (inputs, channels) = (random.pick(&[3, 16, 70]), random.pick(&[16, 19, 40, 72]));
            let (taps, stride) = (random.pick(&[3, 5]), random.pick(&[1, 2]));
            let padding = [random.below(8), random.below(taps / 2 + 2)];
            let windows = [
                random.pick(&[Window::POINT, square(3, 2, [1, 1])]),
                square(taps, stride, padding),
            ];
            let between = [random.pick(&[1, 7, 29, 61]), random.pick(&[7, 14, 15, 45])];
            let batch = random.pick(&[0, 1, 1, 1, 2]);
            let images = [
                Images {
                    batch,
                    input: between.map(|size| size * windows[0].stride[0]),
                    output: between,
                },
                Images {
                    batch,
                    input: between,
                    output: between.map(|size| (size / stride + random.below(3)).saturating_sub(1)),
                },
            ];
            let specs = [
                spec([inputs, channels, 1], windows[0], 0),
                spec([1, 1, channels], windows[1], 0),
            ];
            let convs = specs.map(|spec| packed(spec, &mut random, threads));
            let Some(pair) = ConvPair::new(convs.each_ref(), images) else {
                continue;
            };
            pairs += 1;

            let owned = [(); 2].map(|()| random.epilogue(0, channels));
            let epilogues = owned.each_ref().map(|epilogue| Epilogue {
                residual: None,
                ..epilogue.borrow()
            });
            let mut input = random.values(batch * volume(&images[0].input) * inputs);
            random.poison(&mut input);

            let want = (0..2).fold(input.clone(), |input, i| {
                let mut out = dirty(images[i].output_pixels() * channels);
                let scratch = &mut dirty(specs[i].scratch_len(images[i], threads.threads()));
                convs[i].run(
                    images[i],
                    &input,
                    epilogues[i],
                    (&mut out, channels),
                    scratch,
                    threads,
                );
                out
            });
            let (mut out, mut scratch) = (
                dirty(want.len()),
                dirty(pair.scratch_len(threads.threads())),
            );
            pair.run(&input, epilogues, &mut out, &mut scratch, threads);
            assert_close(&out, want.into_iter().map(f64::from), 0.0, (specs, images));
        }
        assert!(pairs >= 10, "only {pairs} cases could be paired");
    });
}

//! Convolutions that the CPU joins with their neighbours give what they give apart.

use pteron_graph::Axis::{Fixed, UpTo};
use pteron_graph::{Builder, Result, Value, Window};
use pteron_tensor::DType;

use crate::harness::{Function, Loaded, difference, is_cpu, noise};

const NARROW: usize = 16;
const WIDE: usize = 24;

/// The wide tensor, and the block's result.
fn bottleneck(g: &mut Builder, x: Value, seed: u64) -> Result<[Value; 2]> {
    let mut layer = |x, filter: [usize; 4], groups, seed| {
        let window = Window {
            pad_before: [filter[1] / 2; 2],
            pad_after: [filter[1] / 2; 2],
            ..Window::new([filter[1]; 2])
        };
        let bias = g.constant(noise(&filter[..1], seed + 100))?;
        let filter = g.constant(noise(&filter, seed))?;
        let sums = g.conv(x, filter, window, groups)?;
        let shifted = g.add(sums, bias)?;
        g.clamp(shifted, -1.0, 2.0)
    };
    let wide = layer(x, [WIDE, 1, 1, NARROW], 1, seed)?;
    let filtered = layer(wide, [WIDE, 3, 3, 1], WIDE, seed + 1)?;
    Ok([wide, layer(filtered, [NARROW, 1, 1, WIDE], 1, seed + 2)?])
}

/// Three blocks. The second's input dies in its first step, and the third's wide tensor is an output.
fn network() -> std::sync::Arc<Function> {
    let axes = [Fixed(1), UpTo(40), UpTo(40), Fixed(NARROW)];
    Function::new(&[(DType::F32, &axes)], 2, |g, inputs| {
        let [_, first] = bottleneck(g, inputs[0], 10)?;
        let [_, second] = bottleneck(g, first, 20)?;
        Ok(bottleneck(g, second, 30)?.to_vec())
    })
}

#[test]
fn a_pair_is_chosen_by_shape_and_keeps_the_answer() {
    let function = network();
    let mut loaded = Loaded::new(function.clone());
    for (size, pairs) in [([30, 17], 2), ([3, 7], 2), ([9, 6], 0)] {
        let inputs = [noise(&[1, size[0], size[1], NARROW], 1)];
        let outputs = loaded.call(&inputs).unwrap();
        assert_eq!(difference(&outputs, &function.reference(&inputs)), None);

        if is_cpu() {
            let call = loaded.prepare(&inputs).unwrap();
            let (_, steps) = loaded.lane.profile(call, None, &|| false).unwrap();
            let paired = steps
                .iter()
                .filter(|step| step.kernels == ["the next step"]);
            assert_eq!(paired.count(), pairs, "{size:?}");
        }
    }
}

#[test]
fn pairs_keep_the_calls_of_a_batch_apart() {
    let function = network();
    let calls = [1, 2, 3].map(|seed| vec![noise(&[1, 2, 7, NARROW], seed)]);
    let (results, together) = Loaded::new(function.clone()).batch(&calls);
    assert!(together);
    for (result, call) in results.into_iter().zip(&calls) {
        assert_eq!(
            difference(&result.unwrap(), &function.reference(call)),
            None
        );
    }
}

#[test]
fn a_convolution_writes_its_own_part_of_a_concatenation() {
    let axes = [Fixed(1), UpTo(9), UpTo(9), Fixed(3)];
    for axis in [1, 3] {
        let function = Function::new(&[(DType::F32, &axes)], 2, move |g, inputs| {
            let mut branch = |seed| {
                let filter = g.constant(noise(&[3, 1, 1, 3], seed))?;
                g.conv(inputs[0], filter, Window::new([1, 1]), 1)
            };
            let (first, shared, last) = (branch(1)?, branch(2)?, branch(3)?);
            Ok(vec![
                g.concat(&[first, inputs[0], shared, last], axis)?,
                shared,
            ])
        });
        let mut loaded = Loaded::new(function.clone());
        if is_cpu() {
            assert_eq!(
                loaded.plan().matches("= copy").count(),
                2,
                "{}",
                loaded.plan()
            );
        }

        for size in [[1, 1], [5, 7]] {
            let calls = [1, 2].map(|seed| vec![noise(&[1, size[0], size[1], 3], seed)]);
            let results = loaded
                .batch(&calls)
                .0
                .into_iter()
                .chain([loaded.call(&calls[0])]);
            for (result, call) in results.zip(calls.iter().cycle()) {
                assert_eq!(
                    difference(&result.unwrap(), &function.reference(call)),
                    None
                );
            }
        }
    }
}

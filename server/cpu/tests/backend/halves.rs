//! Attention in half precision, at sizes that leave a GPU's tiles and fragments part full.

use pteron_graph::Axis::{Fixed, UpTo};
use pteron_graph::{Attention, Dim};
use pteron_tensor::{DType, Scalar, Tensor};

use crate::harness::{Function, Loaded, difference, difference_within, noise, noise_of};

#[derive(Clone, Copy, PartialEq)]
enum Mask {
    None,
    Causal,
    /// Hides keys from every query, and all of them in the last sequence.
    Padding,
    /// Puts a number in place of some scores.
    Filled,
}

fn mask_of(mask: Mask, dtype: DType, [queries, keys]: [usize; 2]) -> Tensor {
    let (shape, hidden) = match mask {
        Mask::Filled => (vec![2, 1, queries, keys], -1e4),
        _ => (vec![2, 1, 1, keys], f64::NEG_INFINITY),
    };
    let count = shape.iter().product::<usize>();
    let value = |i| {
        Scalar::Float(if i % 5 == 1 || i >= count - keys {
            hidden
        } else {
            0.0
        })
    };
    Tensor::from_scalars(dtype, shape, (0..count).map(value))
}

fn check(dtype: DType, [depth, width]: [usize; 2], mask: Mask, lengths: &[[usize; 2]]) {
    let heads = |heads, size| [Fixed(2), UpTo(200), Fixed(heads), Fixed(size)];
    let rows = if mask == Mask::Filled {
        UpTo(200)
    } else {
        Fixed(1)
    };
    let axes = [
        heads(2, depth),
        heads(1, depth),
        heads(1, width),
        [Fixed(2), Fixed(1), rows, UpTo(200)],
    ];
    let inputs = axes.each_ref().map(|axes| (dtype, &axes[..]));
    let function = Function::new(&inputs, 1, move |g, x| {
        let attention = Attention {
            scale: (4.0 / (depth as f64).sqrt()).into(),
            causal: mask == Mask::Causal,
            zero_masked_rows: mask == Mask::Padding,
            mask_replaces: mask == Mask::Filled,
        };
        let mask = matches!(mask, Mask::Padding | Mask::Filled).then_some(x[3]);
        Ok(vec![g.attention(attention, [x[0], x[1], x[2]], mask)?])
    });

    let mut loaded = Loaded::new(function.clone());
    for &[queries, keys] in lengths {
        let inputs = [
            noise_of(dtype, &[2, queries, 2, depth], 1),
            noise_of(dtype, &[2, keys, 1, depth], 2),
            noise_of(dtype, &[2, keys, 1, width], 3),
            mask_of(mask, dtype, [queries, keys]),
        ];
        let (actual, expected) = (loaded.call(&inputs).unwrap(), function.reference(&inputs));
        let share = if dtype == DType::F16 { 1e-3 } else { 8e-3 };
        assert_eq!(
            difference_within(share, &actual, &expected),
            None,
            "{queries} by {keys}"
        );
    }
}

#[test]
fn heads_of_every_size_equal_the_reference() {
    for sizes in [[8, 24], [40, 8], [128, 128], [12, 12], [136, 16]] {
        check(DType::F16, sizes, Mask::None, &[[9, 1], [17, 67]]);
    }
    check(DType::BF16, [32, 32], Mask::None, &[[65, 129]]);
}

#[test]
fn every_kind_of_mask_equals_the_reference() {
    check(
        DType::F16,
        [16, 16],
        Mask::Causal,
        &[[130, 130], [20, 70], [70, 20]],
    );
    check(DType::F16, [16, 16], Mask::Padding, &[[70, 131], [64, 64]]);
    check(DType::BF16, [16, 16], Mask::Filled, &[[70, 75]]);
}

#[test]
fn projections_whose_weights_are_stored_differently_keep_their_values() {
    use DType::{BF16, F16, F32};

    for stored in [[F16, BF16, BF16], [F32, F16, F32]] {
        let function = Function::new(&[(F32, &[Fixed(12), Fixed(8)])], 1, move |g, x| {
            let mut project = |position: usize| {
                let weights =
                    g.constant(noise_of(stored[position], &[8, 8], position as u64 + 2))?;
                let weights = g.cast(weights, F32)?;
                let product = g.matmul(x[0], weights)?;
                g.reshape(product, &[1, 12, 1, 8].map(Dim::new))
            };
            let operands = [project(0)?, project(1)?, project(2)?];
            let attention = Attention {
                scale: 0.5.into(),
                causal: false,
                zero_masked_rows: false,
                mask_replaces: false,
            };
            Ok(vec![g.attention(attention, operands, None)?])
        });
        let inputs = [noise(&[12, 8], 1)];
        let actual = Loaded::new(function.clone()).call(&inputs).unwrap();
        assert_eq!(difference(&actual, &function.reference(&inputs)), None);
    }
}

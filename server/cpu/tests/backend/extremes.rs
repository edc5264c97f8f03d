//! Fusion and fast kernels keep a NaN, an infinity or an outlier where the definition keeps it.

use pteron_devices::{Account, ByteCount};
use pteron_graph::Axis::Fixed;
use pteron_graph::{ErrorKind, Reduction, Window};
use pteron_tensor::{DType, Tensor};

use crate::harness::{Function, Loaded, noise};

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_vec(shape.to_vec(), values.to_vec())
}

#[test]
fn a_filled_score_hides_a_key_that_is_not_finite() {
    let function = Function::new(&[(DType::F32, &[Fixed(2), Fixed(3)])], 1, |g, x| {
        let q = g.constant(floats(&[1, 2], &[1.0, 0.0]))?;
        let v = g.constant(floats(&[3, 2], &[1.0, 2.0, 3.0, 4.0, 0.0, 0.0]))?;
        let keys = g.iota(3)?;
        let visible = g.lt(keys, 2i64)?;
        let scores = g.matmul(q, x[0])?;
        let scores = g.select(visible, scores, f64::NEG_INFINITY)?;
        let weights = g.softmax(scores, 1)?;
        Ok(vec![g.matmul(weights, v)?])
    });
    let mut loaded = Loaded::new(function);
    assert!(loaded.plan().contains("attention"), "{}", loaded.plan());

    for hidden in [f32::NAN, f32::INFINITY] {
        let keys = floats(&[2, 3], &[1.0, 1.0, hidden, 0.0, 0.0, hidden]);
        assert_eq!(
            loaded.call(&[keys]).unwrap(),
            [floats(&[1, 2], &[2.0, 3.0])]
        );
    }
}

#[test]
fn an_infinite_scale_applies_to_the_sum() {
    let function = Function::new(&[(DType::F32, &[Fixed(1), Fixed(2)])], 1, |g, x| {
        let weights = g.constant(floats(&[2, 2], &[2.0, 1.0, -1.0, 1.0]))?;
        let scale = g.constant(floats(&[2], &[f32::INFINITY, 1.0]))?;
        let product = g.matmul(x[0], weights)?;
        Ok(vec![g.mul(product, scale)?])
    });
    let outputs = Loaded::new(function).call(&[floats(&[1, 2], &[1.0, 1.0])]);
    assert_eq!(outputs.unwrap(), [floats(&[1, 2], &[f32::INFINITY, 2.0])]);
}

#[test]
fn an_outlier_moves_only_the_outputs_whose_window_holds_it() {
    const SIDE: usize = 22;
    const CHANNELS: usize = 32;
    let shape = [1, SIDE, SIDE, CHANNELS];
    let function = Function::new(&[(DType::F32, &shape.map(Fixed))], 1, |g, x| {
        let filter = g.constant(noise(&[CHANNELS, 3, 3, CHANNELS], 2))?;
        Ok(vec![g.conv(x[0], filter, Window::new([3, 3]), 1)?])
    });
    let (mut loaded, image) = (Loaded::new(function), noise(&shape, 1));
    let clean = loaded.call(std::slice::from_ref(&image)).unwrap().remove(0);

    for outlier in [-9999.0, 1e9, -1e30] {
        let mut pixels = image.elements::<f32>().unwrap().to_vec();
        pixels[(6 * SIDE + 6) * CHANNELS..][..CHANNELS].fill(outlier);
        let marked = loaded.call(&[floats(&shape, &pixels)]).unwrap().remove(0);

        for (at, (a, b)) in marked.scalars().zip(clean.scalars()).enumerate() {
            let place = [at / CHANNELS / (SIDE - 2), at / CHANNELS % (SIDE - 2)];
            let is_reached = place.iter().all(|position| (4..=6).contains(position));
            let moved = (a.to_f64() - b.to_f64()).abs();
            assert!(
                is_reached || moved < 1e-3,
                "{outlier} moves {place:?} by {moved}"
            );
        }
    }
}

#[test]
fn what_folding_needs_for_a_while_is_leased_too() {
    let function = Function::new(&[], 1, |g, _| {
        let table = g.constant(noise(&[1 << 16], 1))?;
        Ok(vec![g.cumulative(Reduction::Sum, table, 0)?])
    });
    let load =
        |cap: usize| Loaded::under(&Account::standalone(ByteCount::from(cap)), function.clone());
    assert_eq!(
        load(1 << 20).err().map(|e| e.kind()),
        Some(ErrorKind::Exhausted)
    );
    assert!(load(4 << 20).is_ok());
}

//! A kernel that moves several elements at once gives the same, wherever its views begin.

use pteron_graph::Axis::Fixed;
use pteron_graph::{PoolKind, Window};
use pteron_tensor::DType;

use crate::harness::{Function, Loaded, difference_within, integers, noise, noise_of};

#[test]
fn a_map_reads_whole_shifted_strided_and_broadcast_operands() {
    for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
        let function = Function::new(&[(dtype, &[Fixed(48), Fixed(48)])], 4, |g, x| {
            let whole = g.slice(x[0], 1, 8, 24, 1)?;
            let turned = g.transpose(x[0], 0, 1)?;
            let others = [
                g.slice(x[0], 1, 3, 24, 1)?,
                g.slice(x[0], 1, 0, 24, 2)?,
                g.slice(x[0], 1, 5, 1, 1)?,
                g.slice(turned, 1, 0, 24, 1)?,
            ];
            others.into_iter().map(|x| g.sub(whole, x)).collect()
        });
        let inputs = [integers(dtype, &[48, 48], 1)];
        let actual = Loaded::new(function.clone()).call(&inputs).unwrap();
        assert_eq!(actual, function.reference(&inputs), "{dtype}");
    }
}

#[test]
fn rows_that_outgrow_a_thread_s_registers_equal_the_reference() {
    for (dtype, share) in [(DType::F32, 1e-5), (DType::F16, 2e-3)] {
        for (width, start) in [(8, 0), (776, 0), (776, 1), (40_008, 0)] {
            let size = 5 * width;
            let function = Function::new(&[(dtype, &[Fixed(size + 1)])], 2, move |g, x| {
                let x = g.slice(x[0], 0, start, size, 1)?;
                let x = g.reshape(x, &[5.into(), width.into()])?;
                let weight = g.constant(noise_of(dtype, &[width], 2))?;
                let bias = g.constant(noise_of(dtype, &[width], 3))?;
                let norm = g.norm(x, true, 1e-5, [Some(weight), Some(bias)])?;
                let softmax = g.softmax(x, 1)?;
                Ok(vec![norm, g.mul(softmax, width as f64 / 16.0)?])
            });
            let inputs = [noise_of(dtype, &[size + 1], 1)];
            let actual = Loaded::new(function.clone()).call(&inputs).unwrap();
            let difference = difference_within(share, &actual, &function.reference(&inputs));
            assert_eq!(difference, None, "{dtype} by {width}");
        }
    }
}

#[test]
fn pools_of_many_channels_equal_the_reference() {
    let shape = [2, 7, 9, 24];
    let function = Function::new(&[(DType::F32, &shape.map(Fixed))], 3, |g, x| {
        let window = Window {
            stride: [2, 2],
            pad_before: [1, 1],
            pad_after: [1, 1],
            ..Window::new([3, 3])
        };
        let kinds = [PoolKind::Max, PoolKind::Sum, PoolKind::ArgMax];
        kinds
            .into_iter()
            .map(|kind| g.pool(kind, x[0], window))
            .collect()
    });
    let inputs = [noise(&shape, 1)];
    let actual = Loaded::new(function.clone()).call(&inputs).unwrap();
    assert_eq!(
        difference_within(1e-6, &actual, &function.reference(&inputs)),
        None
    );
}

#[test]
fn a_large_input_arrives_whole_after_a_small_one() {
    let sizes = [5, (9 << 20) / 4 + 3, 7];
    let axes = sizes.map(|size| [Fixed(size)]);
    let inputs = axes.each_ref().map(|axes| (DType::F32, &axes[..]));
    let mut loaded = Loaded::new(Function::new(&inputs, 3, |_, x| Ok(x.to_vec())));
    for seed in [1, 2] {
        let inputs = sizes.map(|size| noise(&[size], seed + size as u64));
        assert!(loaded.call(&inputs).unwrap() == inputs);
    }
}

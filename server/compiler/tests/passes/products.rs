//! The passes that make wider products, for a target that asks for them.

use insta::assert_snapshot;
use pteron_compiler::{Access, Target};
use pteron_graph::{Attention, Builder, Dim, Result, Value, Window};
use pteron_tensor::DType;

use crate::{TARGET, plan_for, weights};

fn plan(shape: &[usize], build: impl Fn(&mut Builder, Value) -> Result<Value>) -> String {
    let target = Target {
        merges_projections: true,
        unfolds_patches: true,
        access: |_, _, _| Access::Strided,
        ..TARGET
    };
    plan_for(&target, DType::F32, shape, build)
}

/// Five tokens of width 6, projected to `heads` of `size`. `twist` makes the weights differ.
fn project(g: &mut Builder, x: Value, [heads, size]: [usize; 2], twist: f64) -> Result<Value> {
    let (matrix, bias) = (
        weights(g, &[6, heads * size])?,
        weights(g, &[heads * size])?,
    );
    let (matrix, bias) = (g.mul(matrix, twist)?, g.add(bias, twist)?);
    let product = g.matmul(x, matrix)?;
    let sum = g.add(product, bias)?;
    g.reshape(sum, &[1, 5, heads, size].map(Dim::from))
}

fn attend(g: &mut Builder, queries: Value, x: Value) -> Result<[Value; 2]> {
    let operands = [
        project(g, queries, [2, 4], 0.5)?,
        project(g, x, [1, 4], -0.7)?,
        project(g, x, [1, 3], 0.9)?,
    ];
    let attention = Attention {
        scale: 0.5.into(),
        causal: false,
        zero_masked_rows: false,
        mask_replaces: false,
    };
    Ok([g.attention(attention, operands, None)?, operands[2]])
}

#[test]
fn projections_of_one_input_are_one_product() {
    assert_snapshot!(plan(&[5, 6], |g, x| Ok(attend(g, x, x)?[0])), @"
    b0: float32[5, 15] = matmul +bias [in0, ~c0, c1]
    b1: float32[1, 5, 2, 3] = attention scale=0.5000 [~b0, ~b0, ~b0]
    return [b1]
    ");
}

#[test]
fn queries_from_another_input_keep_their_own_product() {
    let plan = plan(&[5, 6], |g, x| {
        let other = g.mul(x, x)?;
        Ok(attend(g, other, x)?[0])
    });
    assert_eq!(plan.matches("= matmul").count(), 2, "{plan}");
}

#[test]
fn a_projection_with_another_reader_is_not_computed_twice() {
    let plan = plan(&[5, 6], |g, x| {
        let [attended, values] = attend(g, x, x)?;
        g.add(attended, values)
    });
    assert_eq!(plan.matches("= matmul").count(), 3, "{plan}");
    assert!(!plan.contains("[5, 15]"), "{plan}");
}

#[test]
fn only_windows_that_cover_the_image_become_patches() {
    let convolve = |g: &mut Builder, x| {
        let window = Window {
            stride: [2, 3],
            ..Window::new([2, 3])
        };
        let filter = weights(g, &[5, 2, 3, 4])?;
        g.conv(x, filter, window, 1)
    };
    assert_snapshot!(plan(&[2, 4, 9, 4], convolve), @"
    b0: float32[2, 2, 3, 2, 12] = copy [~in0]
    b1: float32[2, 2, 3, 5] = conv 1x1 [b0, c0]
    return [b1]
    ");
    let ragged = plan(&[2, 5, 9, 4], convolve);
    assert!(ragged.contains("conv 2x3"), "{ragged}");
}

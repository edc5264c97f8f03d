//! Draws, against the reference evaluator and against the probabilities that they should have.

use pteron_graph::{Axis, Op, Type};
use pteron_runtime::Sampling;
use pteron_tensor::{DType, Tensor};

use super::{Writer, effort, program};
use crate::harness::{Function, Loaded, noise};

/// What the device and the reference draw for each row of settings.
fn draws(logits: &[f32], settings: &[[f64; 4]]) -> [Vec<i64>; 2] {
    let shapes = [[settings.len(), logits.len()], [settings.len(), 4]];
    let axes = shapes.map(|shape| shape.map(Axis::Fixed));
    let function = Function::new(
        &[(DType::F32, &axes[0]), (DType::F64, &axes[1])],
        1,
        |g, inputs| {
            let ty = Type::new(DType::I64, [g.dim(inputs[0], 0)?]);
            Ok(vec![g.push(Op::Sample, inputs.to_vec(), ty)?])
        },
    );
    let inputs = [
        Tensor::from_vec(shapes[0].to_vec(), logits.repeat(settings.len())),
        Tensor::from_vec(shapes[1].to_vec(), settings.concat()),
    ];
    let results = [
        Loaded::new(function.clone()).call(&inputs).unwrap(),
        function.reference(&inputs),
    ];
    results.map(|outputs| outputs[0].elements().unwrap().to_vec())
}

#[test]
fn each_cut_keeps_the_tokens_that_it_should() {
    let logits = [0.1f32, 0.4, 0.0, 0.2, 0.2, 0.1].map(f32::ln);
    let chances = (0..10).map(|tenth| 0.05 + f64::from(tenth) / 10.0);
    for ([temperature, top_k, top_p], expected) in [
        ([1.0, 0.0, 1.0], [0, 1, 1, 1, 1, 3, 3, 4, 4, 5]),
        ([0.0, 0.0, 1.0], [1; 10]),
        ([1e-42, 0.0, 1.0], [1; 10]),
        ([1e30, 1.0, 1.0], [1; 10]),
        ([1e30, 99.0, 1.0], [0, 0, 1, 1, 3, 3, 4, 4, 5, 5]),
        ([1.0, 0.0, 0.0], [1; 10]),
        ([1.0, 0.0, 0.39], [1; 10]),
        ([0.5, 0.0, 0.6], [1; 10]),
        ([1.0, 3.0, 0.49], [1; 10]),
        ([0.5, 2.0, 1.0], [1, 1, 1, 1, 1, 1, 1, 3, 4, 4]),
        ([0.5, 0.0, 0.62], [1, 1, 1, 1, 1, 1, 1, 3, 4, 4]),
    ] {
        let settings: Vec<_> = chances
            .clone()
            .map(|chance| [temperature, top_k, top_p, chance])
            .collect();
        assert_eq!(
            draws(&logits, &settings),
            [expected; 2],
            "{:?}",
            settings[0]
        );
    }
}

#[test]
fn draws_from_a_large_vocabulary_match_the_reference() {
    let logits: Vec<_> = noise(&[9001], 5)
        .scalars()
        .map(|x| x.to_f64().powi(5) as f32 * 9.0)
        .collect();
    let chances = noise(&[effort(120, 6)], 6);
    let row = |(row, chance): (usize, pteron_tensor::Scalar)| {
        [
            [0.7, 1.0, 0.0, 2.0, 0.3][row % 5],
            [0.0, 40.0, 5000.0][row % 3],
            [0.9, 1.0][row % 2],
            chance.to_f64().abs(),
        ]
    };
    let [actual, expected] = draws(
        &logits,
        &chances.scalars().enumerate().map(row).collect::<Vec<_>>(),
    );
    assert_eq!(actual, expected);
}

#[test]
fn logits_that_are_not_finite_give_no_token() {
    let (inf, settings) = (f32::INFINITY, [[0.0, 0.0, 1.0, 0.5], [1.0, 2.0, 0.5, 0.5]]);
    for logits in [[1.0, f32::NAN, 0.0], [0.0, inf, 1.0], [-inf; 3]] {
        assert_eq!(draws(&logits, &settings), [[-1; 2]; 2], "{logits:?}");
    }
}

#[test]
fn seeds_draw_tokens_as_often_as_the_model_says() {
    let (mut writer, seeds) = (Writer::new(program("f32")), effort(2000, 20));
    let logits = writer.forward(35, 0, None).unwrap();
    let weights: Vec<_> = logits.scalars().map(|x| (x.to_f64() / 1.5).exp()).collect();

    let mut conversations: Vec<_> = (0..seeds).map(|_| writer.decoder().open()).collect();
    let turns = conversations
        .iter_mut()
        .zip(0..)
        .map(|(conversation, seed)| pteron_runtime::Turn {
            conversation: &mut **conversation,
            tokens: &[35],
            sampling: Some(Sampling {
                temperature: 1.5,
                seed,
                ..Sampling::GREEDY
            }),
        });
    let drawn = writer
        .lane
        .step(&mut turns.collect::<Vec<_>>(), &|| false)
        .unwrap();

    // Kolmogorov and Smirnov's test, at a level of one in a thousand.
    for token in 0..weights.len() {
        let share =
            drawn.iter().filter(|&&x| x <= Some(token as u32)).count() as f64 / seeds as f64;
        let expected = weights[..=token].iter().sum::<f64>() / weights.iter().sum::<f64>();
        assert!(
            (share - expected).abs() < 1.95 / (seeds as f64).sqrt(),
            "up to token {token}"
        );
    }
}

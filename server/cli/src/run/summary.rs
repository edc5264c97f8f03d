//! Outputs as a person would want to read them.

use std::io::{self, Write};

use pteron_tensor::{DType, EValue, Tensor};

use super::Outputs;

const ROWS: usize = 8;
const COLUMNS: usize = 10;
const LABELS: usize = 3;

pub(super) fn write(out: &mut impl Write, outputs: &Outputs) -> io::Result<()> {
    for (port, value) in outputs {
        let name = port.shown_name().escape_debug();
        let EValue::Tensor(tensor) = value else {
            writeln!(out, "{name}: {value}")?;
            continue;
        };
        writeln!(out, "{name}: {}{:?}", tensor.dtype(), tensor.shape())?;

        let width = tensor.shape().last().map_or(1, |&width| width.max(1));
        let rows = tensor.len() / width;
        for start in (0..rows.min(ROWS)).map(|row| row * width) {
            match port.labels.len() == width {
                true => writeln!(out, "  {}", top_labels(tensor, start, &port.labels))?,
                false => writeln!(out, "  {}", first_values(tensor, start, width))?,
            }
        }
        if rows > ROWS {
            writeln!(out, "  ... and {} more rows", rows - ROWS)?;
        }
    }
    Ok(())
}

fn first_values(tensor: &Tensor, start: usize, width: usize) -> String {
    let values = (start..start + width.min(COLUMNS)).map(|at| element(tensor, at));
    let more = (width > COLUMNS).then(|| "...".to_owned());
    values.chain(more).collect::<Vec<_>>().join(" ")
}

fn top_labels(tensor: &Tensor, start: usize, labels: &[String]) -> String {
    let score = |class: usize| tensor.get(start + class).to_f64();
    let mut classes: Vec<_> = (0..labels.len()).collect();
    classes.sort_by(|&a, &b| score(b).total_cmp(&score(a)));

    let show = |&class: &usize| format!("{:?} ({})", labels[class], element(tensor, start + class));
    let top: Vec<_> = classes.iter().take(LABELS).map(show).collect();
    format!("top labels: {}", top.join(", "))
}

fn element(tensor: &Tensor, position: usize) -> String {
    let scalar = tensor.get(position);
    match tensor.dtype() {
        DType::U64 => (scalar.to_i64() as u64).to_string(),
        dtype if dtype.is_float() => match scalar.to_f64() {
            x if x == 0.0 || (1e-3..1e6).contains(&x.abs()) => format!("{x:.4}"),
            x => format!("{x:.2e}"),
        },
        _ => scalar.to_string(),
    }
}

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::Duration;

use pteron_runtime::StepTime;

use crate::table::write_table;

/// The steps of a call, slowest first.
pub(super) fn write(out: &mut impl Write, mut steps: Vec<StepTime>) -> io::Result<()> {
    let total: Duration = steps.iter().map(|step| step.time).sum();
    steps.sort_by_key(|step| Reverse(step.time));
    let row = |step: StepTime| {
        [
            format!("{:.1?}", step.time),
            format!("{:.1}%", 100.0 * step.time.div_duration_f64(total)),
            format!("{:?}", step.shape),
            step.origin,
            step.operator,
        ]
    };
    write_table(
        out,
        ["TIME", "SHARE", "SHAPE", "FROM", "OPERATOR"],
        steps.into_iter().map(row),
    )
}

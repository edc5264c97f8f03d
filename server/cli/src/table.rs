use std::io::{self, Write};

use tabwriter::TabWriter;

/// Writes aligned columns and then a blank line, or nothing if there are no rows.
pub(crate) fn write_table<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }

    let mut table = TabWriter::new(out);
    for row in [titles.map(String::from)].into_iter().chain(rows) {
        let cells = row.map(|cell| {
            if cell.is_empty() {
                "-".into()
            } else {
                printable(&cell)
            }
        });
        writeln!(table, "{}", cells.join("\t"))?;
    }
    writeln!(table)?;
    table.flush()
}

/// Text from a file or a server, without anything that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

/// As [`printable`], for text that has lines and tabs. A carriage return could hide a line.
pub(crate) fn printable_lines(text: &str) -> String {
    let acts = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    text.replace('\r', "").replace(acts, "?")
}

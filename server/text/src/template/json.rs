//! The `tojson` filter. In Transformers it is Python's `json.dumps`, whose spacing a model has learnt.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::refuse;

const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 64;

pub(super) fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (&**comma, &**colon),
        Some(_) => return Err(refuse("tojson takes two separators")),
        None => (indent.map_or(", ", |_| ","), ": "),
    };
    let flag = |name| Ok::<_, Error>(options.get::<Option<bool>>(name)?.unwrap_or(false));
    let style = Style {
        indent: indent.map(|indent| indent.min(MAX_INDENT)),
        comma,
        colon,
        is_ascii: flag("ensure_ascii")?,
        is_sorted: flag("sort_keys")?,
    };
    options.assert_all_used()?;

    let mut out = String::new();
    style.write(state, &mut out, value, 0)?;
    Ok(out)
}

struct Style<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    is_ascii: bool,
    is_sorted: bool,
}

impl Style<'_> {
    fn write(
        &self,
        state: &State,
        out: &mut String,
        value: &Value,
        depth: usize,
    ) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(refuse("tojson was given a value that nests too deep"));
        }
        let (open, close) = match value.kind() {
            ValueKind::Map => ('{', '}'),
            ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
            _ => return pay_for(state, out, |out| self.scalar(out, value)),
        };

        let is_map = open == '{';
        let mut items = Vec::new();
        for item in value.try_iter()? {
            state.consume_fuel(1)?;
            items.push(item);
        }
        if is_map && self.is_sorted {
            items.sort();
        }
        out.push(open);
        for (at, item) in items.iter().enumerate() {
            pay_for(state, out, |out| {
                out.push_str(if at == 0 { "" } else { self.comma });
                self.new_line(out, depth + 1);
                if is_map {
                    self.string(out, &item.to_string());
                    out.push_str(self.colon);
                }
                Ok(())
            })?;
            let item = if is_map { &value.get_item(item)? } else { item };
            self.write(state, out, item, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(out, depth);
        }
        out.push(close);
        Ok(())
    }

    fn scalar(&self, out: &mut String, value: &Value) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(&value.is_true().to_string()),
            ValueKind::Number => out.push_str(&value.to_string()),
            ValueKind::String => self.string(out, value.as_str().unwrap_or_default()),
            kind => return Err(refuse(format!("tojson can't write a value that is {kind}"))),
        }
        Ok(())
    }

    fn string(&self, out: &mut String, text: &str) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if c.is_ascii() || !self.is_ascii {
                out.push(c);
                continue;
            }
            for unit in c.encode_utf16(&mut [0; 2]) {
                let _ = write!(out, "\\u{unit:04x}");
            }
        }
    }

    fn new_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.push_str(&" ".repeat(indent * depth));
        }
    }
}

/// A value that holds another many times over is far larger as text, so each part is paid for.
fn pay_for(
    state: &State,
    out: &mut String,
    write: impl FnOnce(&mut String) -> Result<(), Error>,
) -> Result<(), Error> {
    let before = out.len();
    write(out)?;
    state.consume_fuel(((out.len() - before) / 64) as u64)
}

//! Walks a JSON body without building a tree of it, so that it takes little more memory than its text.
//!
//! The parser is jiter, since serde_json can't read the NaN and Infinity that Python's clients send.

use std::ops::Range;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use pteron_pool::{Error, Quoted};
use pteron_proto::inference::InferParameter;
use pteron_proto::inference::infer_parameter::ParameterChoice;

use crate::MAX_RANK;
use crate::v2::{Parameters, integer};

/// The most keys in one object.
const MAX_KEYS: usize = 16;

/// Editors on Windows begin a file with it.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What is wrong at the place that the reader has come to.
pub(super) enum Fault {
    Syntax(JiterError),
    Meaning(String),
}

impl From<JiterError> for Fault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

pub(super) type Read<T> = Result<T, Fault>;

pub(super) fn refuse<T>(problem: impl Into<String>) -> Read<T> {
    Err(Fault::Meaning(problem.into()))
}

pub(super) struct Reader<'a> {
    json: Jiter<'a>,
    /// Where the JSON begins in the body.
    offset: usize,
}

/// Reads the one value in `body`. An error says where it went wrong.
pub(super) fn read<T>(body: &[u8], value: impl FnOnce(&mut Reader) -> Read<T>) -> Result<T, Error> {
    if let Err(error) = str::from_utf8(body) {
        return Err(Error::invalid(format!(
            "byte {} of the JSON is not UTF-8; send it as UTF-8, and if binary tensors follow it, \
             give its length in Inference-Header-Content-Length",
            error.valid_up_to()
        )));
    }
    let text = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    let mut reader = Reader {
        json: Jiter::new(text).with_allow_inf_nan(),
        offset: body.len() - text.len(),
    };

    let value = value(&mut reader).and_then(|value| Ok(reader.json.finish().map(|()| value)?));
    value.map_err(|fault| {
        let (problem, index) = match fault {
            Fault::Meaning(problem) => (problem, reader.json.current_index()),
            Fault::Syntax(JiterError { error_type, index }) => match error_type {
                JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => (
                    format!("data nests deeper than the limit of {MAX_RANK}"),
                    index,
                ),
                _ => (error_type.to_string(), index),
            },
        };
        let place = reader.json.error_position(index);
        Error::invalid(format!("the JSON is wrong at {place}: {problem}"))
    })
}

impl Reader<'_> {
    /// Has `field` read the value of each key. A key whose value is null counts as absent.
    pub(super) fn object(&mut self, field: impl FnMut(&mut Self, &str) -> Read<()>) -> Read<()> {
        self.object_of(MAX_KEYS, field)
    }

    /// The same for up to `limit` keys.
    pub(super) fn object_of(
        &mut self,
        limit: usize,
        mut field: impl FnMut(&mut Self, &str) -> Read<()>,
    ) -> Read<()> {
        let mut seen: Vec<String> = Vec::new();
        let mut next = self.json.next_object()?.map(String::from);
        while let Some(key) = next {
            if seen.contains(&key) {
                return refuse(format!("the key {} is given twice", Quoted(&key)));
            }
            if seen.len() == limit {
                return refuse(format!("an object has more keys than the limit of {limit}"));
            }
            match self.json.peek()? {
                Peek::Null => self.json.known_null()?,
                _ => field(self, &key)?,
            }
            seen.push(key);
            next = self.json.next_key()?.map(String::from);
        }
        Ok(())
    }

    /// `what` names the items, in the plural.
    pub(super) fn list<T>(
        &mut self,
        what: &str,
        limit: usize,
        mut item: impl FnMut(&mut Self) -> Read<T>,
    ) -> Read<Vec<T>> {
        let (mut items, mut next) = (Vec::new(), self.json.next_array()?);
        while next.is_some() {
            if items.len() == limit {
                return refuse(format!("there are more {what} than the limit of {limit}"));
            }
            items.push(item(self)?);
            next = self.json.array_step()?;
        }
        Ok(items)
    }

    /// What kind of value comes next.
    pub(super) fn peek(&mut self) -> Read<Peek> {
        Ok(self.json.peek()?)
    }

    pub(super) fn string(&mut self) -> Read<String> {
        Ok(self.json.next_str()?.into())
    }

    pub(super) fn flag(&mut self) -> Read<bool> {
        Ok(self.json.next_bool()?)
    }

    pub(super) fn integer(&mut self) -> Read<i64> {
        match self.scalar()? {
            ParameterChoice::Int64Param(number) => Ok(number),
            _ => refuse("expected an integer"),
        }
    }

    /// Checks a value's syntax, and gives its place in the body.
    pub(super) fn skip(&mut self) -> Read<Range<usize>> {
        let next = self.json.peek()?;
        let start = self.json.current_index();
        self.json.known_skip(next)?;
        Ok(self.offset + start..self.offset + self.json.current_index())
    }

    pub(super) fn parameters(&mut self) -> Read<Parameters> {
        let mut parameters = Parameters::new();
        self.object(|reader, key| {
            let parameter_choice = Some(reader.scalar()?);
            parameters.insert(key.into(), InferParameter { parameter_choice });
            Ok(())
        })?;
        Ok(parameters)
    }

    pub(super) fn scalar(&mut self) -> Read<ParameterChoice> {
        use ParameterChoice::{BoolParam, DoubleParam, Int64Param, StringParam, Uint64Param};
        match self.json.peek()? {
            Peek::String => self.string().map(StringParam),
            Peek::True | Peek::False => self.flag().map(BoolParam),
            next if next.is_num() => {
                let text = String::from_utf8_lossy(self.json.known_number_bytes(next)?);
                let signed = integer(&text).map(Int64Param);
                let whole = signed.or_else(|| integer(&text).map(Uint64Param));
                let number = whole.or_else(|| text.parse().ok().map(DoubleParam));
                number.map_or_else(|| refuse("expected a number"), Ok)
            }
            _ => refuse("expected a string, a number, true or false"),
        }
    }
}

//! An ONNX file as nested fields, so that a change to one keeps the lengths of those around it true.

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

/// Deeper than this, a message stays bytes.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model,
    Opset,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    Entry,
    Port,
    Type,
    TensorType,
    Shape,
    Axis,
}

#[derive(Clone, PartialEq)]
pub(super) struct Field {
    /// The message that it is a field of.
    pub(super) owner: Kind,
    pub(super) tag: u32,
    pub(super) value: Value,
}

#[derive(Clone, PartialEq)]
pub(super) enum Value {
    Number(i64),
    Float(f32),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

impl Kind {
    fn message_at(self, tag: u32) -> Option<Self> {
        use Kind::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 8) | (Function, 9) => Opset,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph, 5) | (Attribute, 5) => Tensor,
            (Tensor, 13) => Entry,
            (Graph, 11 | 12) => Port,
            (Port, 2) => Type,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Shape, 1) => Axis,
            _ => return None,
        })
    }
}

impl Field {
    /// The name of the graph's value that it reads or defines.
    pub(super) fn value_name(&mut self) -> Option<&mut Vec<u8>> {
        match (self.owner, self.tag, &mut self.value) {
            (Kind::Node, 1 | 2, Value::Bytes(name))
            | (Kind::Port, 1, Value::Bytes(name))
            | (Kind::Tensor, 8, Value::Bytes(name)) => Some(name),
            _ => None,
        }
    }
}

pub(super) fn decode(file: &[u8]) -> Option<Vec<Field>> {
    message(file, Kind::Model, 0)
}

fn message(mut rest: &[u8], owner: Kind, depth: usize) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (tag, wire_type) = decode_key(&mut rest).ok()?;
        let value = match wire_type {
            WireType::Varint => Value::Number(decode_varint(&mut rest).ok()? as i64),
            WireType::ThirtyTwoBit => {
                Value::Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?))
            }
            WireType::LengthDelimited => {
                let length = decode_varint(&mut rest).ok()? as usize;
                let body = rest.split_off(..length)?;
                match owner.message_at(tag).filter(|_| depth < MAX_DEPTH) {
                    Some(kind) => Value::Message(message(body, kind, depth + 1)?),
                    None => Value::Bytes(body.into()),
                }
            }
            _ => return None,
        };
        fields.push(Field { owner, tag, value });
    }
    Some(fields)
}

pub(super) fn encode(fields: &[Field]) -> Vec<u8> {
    let mut file = Vec::new();
    for field in fields {
        let body = match &field.value {
            Value::Number(number) => {
                encode_key(field.tag, WireType::Varint, &mut file);
                encode_varint(*number as u64, &mut file);
                continue;
            }
            Value::Float(number) => {
                encode_key(field.tag, WireType::ThirtyTwoBit, &mut file);
                file.extend(number.to_le_bytes());
                continue;
            }
            Value::Bytes(bytes) => bytes,
            Value::Message(inner) => &encode(inner),
        };
        encode_key(field.tag, WireType::LengthDelimited, &mut file);
        encode_varint(body.len() as u64, &mut file);
        file.extend(body);
    }
    file
}

/// Every field at any depth that is not itself a message.
pub(super) fn leaves(fields: &mut [Field]) -> Vec<&mut Field> {
    let (mut pending, mut found) = (Vec::from_iter(fields), Vec::new());
    while let Some(field) = pending.pop() {
        match field.value {
            Value::Message(ref mut inner) => pending.extend(inner),
            _ => found.push(field),
        }
    }
    found
}

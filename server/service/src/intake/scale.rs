//! Finds what a protocol buffer would take in memory, from its pieces and without decoding it.
//!
//! Two bytes on the wire can stand for a struct of hundreds, so a message's length is no guide.

use pteron_pool::{Error, Reason, Result};

use super::schema::{Field, MessageType, Schema};

/// Elements of lists of numbers aside. An input takes about five.
const MAX_FIELDS: usize = 32_768;
const MAX_DEPTH: usize = 8;

/// The largest of our structs in a list that has doubled, or the first node of a map.
const MESSAGE_WEIGHT: usize = 640;
const STRING_WEIGHT: usize = 64;

// Wire types.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// What the next bytes are.
#[derive(Clone, Copy)]
enum Next {
    Key,
    Number,
    Length(Field),
    /// `left` bytes with no fields in them. Each varint among them takes `varint_size` in memory.
    Payload {
        left: usize,
        varint_size: u8,
    },
}

pub(super) struct Scale {
    /// The messages that are open, outermost first, and where each ends.
    open: [(MessageType, u32); MAX_DEPTH],
    depth: usize,
    position: usize,
    next: Next,
    /// The bits so far of a varint, and how many they are.
    varint: (u64, u32),
    fields: usize,
    numbers: usize,
    structure: usize,
    tensor: Option<usize>,
}

impl Scale {
    /// For a message of `length` bytes, which gRPC keeps under 4 GiB.
    pub(super) fn new(message: MessageType, length: usize) -> Self {
        Self {
            open: [(message, length as u32); MAX_DEPTH],
            depth: 0,
            position: 0,
            next: Next::Key,
            varint: (0, 0),
            fields: 0,
            numbers: 0,
            structure: 0,
            tensor: None,
        }
    }

    /// The memory for the lists of numbers so far.
    pub(super) fn numbers(&self) -> usize {
        self.numbers
    }

    /// Where the first field of bytes that is a good part of the message starts, once that has come.
    pub(super) fn tensor(&self) -> Option<usize> {
        self.tensor
    }

    /// All the memory that decoding would add to the message's own.
    pub(super) fn weight(&self) -> usize {
        self.numbers + self.structure
    }

    pub(super) fn add(&mut self, mut piece: &[u8]) -> Result<()> {
        while let Some(&byte) = piece.first() {
            if let Next::Payload { left, varint_size } = self.next {
                let payload;
                (payload, piece) = piece.split_at(left.min(piece.len()));
                if varint_size > 0 {
                    let count = payload.iter().filter(|&&byte| byte < 0x80).count();
                    self.numbers += count * usize::from(varint_size);
                }
                self.position += payload.len();
                self.skip((left - payload.len()) as u64, varint_size)?;
            } else {
                piece = &piece[1..];
                self.position += 1;
                self.add_to_varint(byte)?;
            }

            while self.position == self.end() {
                if !matches!((self.next, self.varint), (Next::Key, (_, 0))) {
                    return Err(malformed());
                }
                let Some(outer) = self.depth.checked_sub(1) else {
                    break;
                };
                self.depth = outer;
            }
        }
        Ok(())
    }

    fn end(&self) -> usize {
        self.open[self.depth].1 as usize
    }

    fn add_to_varint(&mut self, byte: u8) -> Result<()> {
        let (bits, count) = self.varint;
        let more = u64::from(byte & 0x7f).checked_shl(count);
        let value = bits | more.ok_or_else(malformed)?;
        if byte >= 0x80 {
            self.varint = (value, count + 7);
            return Ok(());
        }

        self.varint = (0, 0);
        match std::mem::replace(&mut self.next, Next::Key) {
            Next::Key => self.begin_field(value >> 3, value & 7),
            Next::Length(field) => self.begin_payload(field, value),
            Next::Number | Next::Payload { .. } => Ok(()),
        }
    }

    fn begin_field(&mut self, number: u64, wire_type: u64) -> Result<()> {
        let field = Schema::field(self.open[self.depth].0, number);
        match field {
            _ if number == 0 => return Err(malformed()),
            Field::Numbers { size, .. } if wire_type != DELIMITED => {
                self.numbers += usize::from(size);
            }
            Field::Message(_) | Field::Text | Field::Bytes if wire_type != DELIMITED => {
                return Err(malformed());
            }
            _ if self.fields == MAX_FIELDS => {
                let message = format!("the request is past the limit of {MAX_FIELDS} fields");
                return Err(Error::new(Reason::MessageTooLarge, message));
            }
            _ => self.fields += 1,
        }

        match wire_type {
            VARINT => self.next = Next::Number,
            DELIMITED => self.next = Next::Length(field),
            FIXED_32 => self.skip(4, 0)?,
            FIXED_64 => self.skip(8, 0)?,
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn begin_payload(&mut self, field: Field, length: u64) -> Result<()> {
        let size = self.within(length)?;
        match field {
            Field::Message(message) => {
                self.structure += MESSAGE_WEIGHT;
                let place = self.open.get_mut(self.depth + 1).ok_or_else(malformed)?;
                *place = (message, (self.position + size) as u32);
                self.depth += 1;
                return Ok(());
            }
            Field::Numbers { size, is_varint } if is_varint => return self.skip(length, size),
            Field::Numbers { .. } => self.numbers += size,
            Field::Text => self.structure += STRING_WEIGHT + size,
            Field::Bytes => {
                self.structure += STRING_WEIGHT;
                if size >= self.open[0].1 as usize / 4 {
                    self.tensor.get_or_insert(self.position);
                }
            }
            Field::Other => {}
        }
        self.skip(length, 0)
    }

    fn skip(&mut self, length: u64, varint_size: u8) -> Result<()> {
        self.next = match self.within(length)? {
            0 => Next::Key,
            left => Next::Payload { left, varint_size },
        };
        Ok(())
    }

    /// `length`, if that many more bytes lie inside the innermost message.
    fn within(&self, length: u64) -> Result<usize> {
        let fits = length <= (self.end() - self.position) as u64;
        fits.then_some(length as usize).ok_or_else(malformed)
    }
}

fn malformed() -> Error {
    Error::invalid("the request is not a protocol buffer of this call's type")
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use pteron_proto::inference::model_infer_request::InferInputTensor;
    use pteron_proto::inference::{InferTensorContents, ModelInferRequest};

    use super::*;

    fn weigh(bytes: &[u8], piece: usize) -> Result<(usize, usize)> {
        let rpc = Schema::rpc("/inference.GRPCInferenceService/ModelInfer").unwrap();
        let mut scale = Scale::new(rpc.request, bytes.len());
        bytes.chunks(piece).try_for_each(|piece| scale.add(piece))?;
        Ok((scale.numbers, scale.structure))
    }

    fn sample() -> Vec<u8> {
        let contents = InferTensorContents {
            bool_contents: vec![true; 3],
            int_contents: vec![-1, 0, 300],
            fp64_contents: vec![0.5; 20],
            bytes_contents: vec![vec![0xff; 200].into()],
            ..Default::default()
        };
        let input = InferInputTensor {
            name: "abc".into(),
            shape: vec![1, i64::MAX],
            contents: Some(contents),
            ..Default::default()
        };
        let request = ModelInferRequest {
            inputs: vec![input, InferInputTensor::default()],
            raw_input_contents: vec![vec![0x2a; 300].into()],
            ..Default::default()
        };
        request.encode_to_vec()
    }

    #[test]
    fn the_weight_is_the_same_however_a_message_is_cut_up() {
        let numbers = 3 + 3 * 4 + 20 * 8 + 2 * 8;
        let structure = 3 * MESSAGE_WEIGHT + 3 * STRING_WEIGHT + "abc".len();
        for piece in 1..=sample().len() {
            assert_eq!(weigh(&sample(), piece), Ok((numbers, structure)));
        }
        assert!(2 * size_of::<InferInputTensor>() <= MESSAGE_WEIGHT);
    }

    #[test]
    fn the_place_of_the_first_large_tensor_is_found() {
        let request = ModelInferRequest {
            raw_input_contents: [[1; 8].into(), vec![2; 500], vec![3; 500]]
                .map(Into::into)
                .into(),
            ..Default::default()
        };
        let (bytes, path) = (
            request.encode_to_vec(),
            "/inference.GRPCInferenceService/ModelInfer",
        );
        let mut scale = Scale::new(Schema::rpc(path).unwrap().request, bytes.len());
        scale.add(&bytes).unwrap();
        assert_eq!(bytes[scale.tensor().unwrap()..][..500], [2; 500]);
    }

    #[test]
    fn numbers_weigh_the_same_unpacked() {
        assert_eq!(
            weigh(&[0x2a, 4, 0x18, 1, 0x18, 2], 1),
            Ok((16, MESSAGE_WEIGHT))
        );
    }

    #[test]
    fn a_damaged_message_is_refused_only_if_it_would_not_decode() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..5000 {
            let mut bytes = sample();
            bytes.truncate(if random.bool() {
                usize::MAX
            } else {
                random.usize(60..800)
            });
            bytes[random.usize(..60)] = random.u8(..);
            // Groups are a relic that no proto3 client sends.
            let has_group = bytes[..60]
                .iter()
                .zip(sample())
                .any(|(&a, b)| a != b && a & 7 == 3);
            if weigh(&bytes, 7).is_err() && !has_group {
                assert!(ModelInferRequest::decode(&bytes[..]).is_err(), "{bytes:?}");
                refused += 1;
            }
        }
        assert!(refused > 1000);
    }
}

//! Joins the pieces of a message. This is its one copy, so it is placed where kernels can read it.

use std::iter::repeat_n;

use bytes::Bytes;
use pteron_devices::HostBuffer;

/// A cache line, which suits every dtype.
const ALIGNMENT: usize = 64;

pub(super) struct Gather {
    buffer: HostBuffer,
    /// The bytes in front of the message, once it is known how many there should be.
    padding: Option<usize>,
}

impl Gather {
    pub(super) fn new(length: usize) -> Self {
        Self {
            buffer: HostBuffer::with_capacity(length + ALIGNMENT),
            padding: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.buffer.len() - self.padding.unwrap_or(0)
    }

    /// `tensor` is where the bytes that should be aligned start in the message, if that is known yet.
    pub(super) fn add(&mut self, piece: &[u8], tensor: Option<usize>) {
        if let (None, Some(tensor)) = (self.padding, tensor) {
            let address = self.buffer.as_ptr().addr().wrapping_add(tensor);
            let padding = address.wrapping_neg() % ALIGNMENT;
            self.buffer.splice(..0, repeat_n(0, padding));
            self.padding = Some(padding);
        }
        self.buffer.extend_from_slice(piece);
    }

    pub(super) fn finish(self) -> Bytes {
        self.buffer.freeze().slice(self.padding.unwrap_or(0)..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tensor_is_aligned_however_late_its_place_is_known() {
        let message: Vec<u8> = (0..200).collect();
        for tensor in 0..100 {
            let mut gather = Gather::new(message.len());
            for piece in message.chunks(7) {
                gather.add(piece, (gather.len() + 7 >= tensor).then_some(tensor));
            }
            let gathered = gather.finish();
            assert_eq!(gathered, message);
            assert_eq!(gathered[tensor..].as_ptr().addr() % ALIGNMENT, 0);
        }
    }
}

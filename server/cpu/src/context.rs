//! The memory that one launch sees. The arena is split around the output, so all of it is safe code.

use std::ops::Range;

use bytemuck::Pod;
use pteron_kernels::ThreadGroup;
use pteron_tensor::Tensor;

pub(crate) struct Context<'a> {
    pub(crate) memory: Memory<'a>,
    /// From the output's first element to its last.
    pub(crate) output: &'a mut [u8],
    pub(crate) scratch: &'a mut [u8],
    pub(crate) threads: &'a ThreadGroup,
}

/// What a launch may read.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a> {
    pub(crate) operands: &'a [Operand],
    pub(crate) inputs: &'a [Tensor],
    pub(crate) constants: &'a [Option<Tensor>],
    /// The arena up to the output.
    pub(crate) before: &'a [u8],
    /// Where the output ends, and the buffers from there on.
    pub(crate) after: (usize, &'a [u8]),
}

pub(crate) struct Operand {
    pub(crate) place: Place,
    /// From the first element to the last, within the place.
    pub(crate) bytes: Range<usize>,
}

pub(crate) enum Place {
    Input(usize),
    Constant(usize),
    /// The buffer that starts at this byte.
    Arena(usize),
}

impl<'a> Memory<'a> {
    /// The step's input at `position`, from its first element on.
    pub(crate) fn read<T: Pod>(&self, position: usize) -> &'a [T] {
        let Operand { place, bytes } = &self.operands[position];
        if bytes.is_empty() {
            return &[];
        }
        let whole = match *place {
            Place::Input(input) => tensor_bytes(&self.inputs[input]),
            Place::Constant(constant) => self.constants[constant]
                .as_ref()
                .map_or(&[][..], tensor_bytes),
            Place::Arena(start) if start < self.before.len() => &self.before[start..],
            Place::Arena(start) => &self.after.1[start - self.after.0..],
        };
        bytemuck::cast_slice(&whole[bytes.clone()])
    }
}

fn tensor_bytes(tensor: &Tensor) -> &[u8] {
    tensor.bytes()
}

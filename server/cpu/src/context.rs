//! The memory that one launch sees. It is split around the output, so all of this is safe code.

use std::ops::Range;

use bytemuck::Pod;
use pteron_kernels::ThreadGroup;
use pteron_tensor::Tensor;

pub(crate) struct Context<'a> {
    pub(crate) memory: Memory<'a>,
    /// From the output's first element to its last.
    pub(crate) output: &'a mut [u8],
    pub(crate) scratch: &'a mut [u8],
    pub(crate) pages: &'a mut dyn Iterator<Item = &'a mut [u8]>,
    pub(crate) threads: &'a ThreadGroup,
}

/// What a launch may read.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a> {
    pub(crate) operands: &'a [Operand],
    pub(crate) inputs: &'a [Tensor],
    pub(crate) constants: &'a [Option<Tensor>],
    pub(crate) arena: Around<'a>,
    pub(crate) state: Around<'a>,
}

pub(crate) struct Operand {
    pub(crate) place: Place,
    /// From the first element to the last, within the place.
    pub(crate) bytes: Range<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Input(usize),
    Constant(usize),
    Arena,
    State,
}

/// A block of memory without the stretch that is being written.
#[derive(Clone, Copy)]
pub(crate) struct Around<'a> {
    before: &'a [u8],
    gap: usize,
    after: &'a [u8],
}

impl<'a> Around<'a> {
    pub(crate) fn split(block: &'a mut [u8], written: Range<usize>) -> (Self, &'a mut [u8]) {
        let (before, rest) = block.split_at_mut(written.start);
        let (output, after) = rest.split_at_mut(written.len());
        let gap = written.end;
        (Self { before, gap, after }, output)
    }

    fn get(self, bytes: &Range<usize>) -> &'a [u8] {
        match bytes.start.checked_sub(self.gap) {
            Some(start) => &self.after[start..][..bytes.len()],
            None => &self.before[bytes.clone()],
        }
    }
}

impl<'a> Memory<'a> {
    /// The step's input at `position`, from its first element on.
    pub(crate) fn read<T: Pod>(&self, position: usize) -> &'a [T] {
        let Operand { place, bytes } = &self.operands[position];
        if bytes.is_empty() {
            return &[];
        }
        bytemuck::cast_slice(match *place {
            Place::Input(input) => &self.inputs[input].bytes()[bytes.clone()],
            Place::Constant(constant) => {
                let constant = self.constants[constant].as_ref();
                &constant.expect("a constant that is read is kept").bytes()[bytes.clone()]
            }
            Place::Arena => self.arena.get(bytes),
            Place::State => self.state.get(bytes),
        })
    }
}

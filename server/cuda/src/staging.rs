//! Carries a lane's inputs and outputs through pinned memory. The driver's own way with ordinary
//! memory is slower, and holds up the other lane's copies.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{iter, panic, thread};

use pteron_graph::Result;

use crate::driver::{Block, Context, Pinned, Stream};
use crate::lock;

const SIZE: usize = 8 << 20;

/// The GPU fetches one piece while the host fills the next.
const PIECE: usize = 1 << 20;

const PAGE: usize = 4096;

/// One core copies at a fraction of the bus's rate, so up to this many share a large input.
const MAX_THREADS: usize = 4;

/// The least that pays for starting a thread.
const LEAST_SHARE: usize = 2 << 20;

pub(crate) struct Staging {
    memory: Pinned,
    /// The bytes before this may still be on their way.
    used: usize,
    threads: usize,
}

impl Staging {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let memory = Pinned::new(context, SIZE)?;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            memory,
            used: 0,
            threads: cores.min(MAX_THREADS),
        })
    }

    /// Queues a copy, and need not wait for its end.
    pub(crate) fn send(
        &mut self,
        stream: &Stream,
        bytes: &[u8],
        block: &Block,
        offset: usize,
    ) -> Result<()> {
        let threads = self.threads.min(bytes.len() / LEAST_SHARE);
        if threads < 2 {
            return relay(
                stream,
                bytes,
                &mut self.memory,
                &mut self.used,
                block,
                offset,
            );
        }

        self.drain(stream)?;
        self.used = SIZE;
        let share = bytes.len().div_ceil(threads).next_multiple_of(PAGE);
        let shares = bytes
            .chunks(share)
            .zip((offset..offset + bytes.len()).step_by(share));
        let parts = self.memory.chunks_mut(SIZE / threads / PAGE * PAGE);
        side_by_side(
            shares.zip(parts).map(|((bytes, at), memory)| {
                move || relay(stream, bytes, memory, &mut 0, block, at)
            }),
        )
    }

    pub(crate) fn receive(
        &mut self,
        stream: &Stream,
        block: &Block,
        bytes: Range<usize>,
    ) -> Result<Vec<u8>> {
        let mut received = Vec::with_capacity(bytes.len());
        for start in bytes.clone().step_by(SIZE) {
            // The stream is in order, so this copy overwrites nothing that has yet to be sent.
            let staged = &mut self.memory[..SIZE.min(bytes.end - start)];
            stream.receive(block, start, staged)?;
            received.extend_from_slice(staged);
            self.used = 0;
        }
        Ok(received)
    }

    /// Waits for all that the stream has been given.
    pub(crate) fn drain(&mut self, stream: &Stream) -> Result<()> {
        stream.wait()?;
        self.used = 0;
        Ok(())
    }
}

/// Sends `bytes` through pinned `memory`, which has room for a piece. Its first `used` bytes may still
/// be on their way.
fn relay(
    stream: &Stream,
    bytes: &[u8],
    memory: &mut [u8],
    used: &mut usize,
    block: &Block,
    offset: usize,
) -> Result<()> {
    for (piece, at) in bytes.chunks(PIECE).zip((offset..).step_by(PIECE)) {
        if *used + piece.len() > memory.len() {
            stream.wait()?;
            *used = 0;
        }
        let staged = &mut memory[*used..][..piece.len()];
        staged.copy_from_slice(piece);
        *used += piece.len();
        // SAFETY: these bytes are next written after a wait.
        unsafe { stream.send(staged, block, at) }?;
    }
    Ok(())
}

/// Shares out the tasks among this thread and as many more as can be started, up to one for each.
fn side_by_side(tasks: impl ExactSizeIterator<Item: FnOnce() -> Result<()>> + Send) -> Result<()> {
    let (count, tasks) = (tasks.len(), Mutex::new(tasks));
    let work = || iter::from_fn(|| lock(&tasks).next()).try_for_each(|task| task());
    thread::scope(|scope| {
        let others = (1..count).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work));
        let others: Vec<_> = others.collect();
        work()?;
        (others.into_iter())
            .try_for_each(|other| other.join().unwrap_or_else(|it| panic::resume_unwind(it)))
    })
}

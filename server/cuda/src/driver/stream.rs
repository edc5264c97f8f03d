use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys::{self, CUstream_flags, CUstreamCaptureMode};
use pteron_graph::Result;

use super::{Block, Context, Function, check};

/// A queue of work on a GPU. It never waits for the default stream.
pub(crate) struct Stream {
    context: Arc<Context>,
    raw: sys::CUstream,
    is_recording: AtomicBool,
}

// SAFETY: a stream belongs to its context, and the driver lets any number of threads queue on it.
unsafe impl Send for Stream {}
// SAFETY: as for `Send`.
unsafe impl Sync for Stream {}

impl Stream {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        context.make_current()?;
        let (mut raw, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the context is current, and the pointer is to a local.
        check(unsafe { sys::cuStreamCreate(&raw mut raw, flags as u32) })?;
        let context = context.clone();
        Ok(Self {
            context,
            raw,
            is_recording: AtomicBool::new(false),
        })
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.is_recording.load(Relaxed)
    }

    /// For the libraries. The context is current afterwards.
    pub(crate) fn raw(&self) -> Result<sys::CUstream> {
        self.context.make_current().map(|()| self.raw)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        check(unsafe { sys::cuStreamSynchronize(self.raw()?) })
    }

    pub(crate) fn zero(&self, block: &Block) -> Result<()> {
        // SAFETY: the bytes are the block's.
        check(unsafe { sys::cuMemsetD8Async(block.address(), 0, block.size(), self.raw()?) })
    }

    /// # Safety
    /// `bytes` stay as they are until the stream has been waited for.
    pub(crate) unsafe fn send(&self, bytes: &[u8], block: &Block, offset: usize) -> Result<()> {
        let (to, from) = (block.locate(offset..offset + bytes.len())?, bytes.as_ptr());
        // SAFETY: the target lies in the block, and the caller keeps the source.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), bytes.len(), self.raw()?) })
    }

    /// Copies bytes to their offsets in a block, and waits.
    pub(crate) fn write<'a>(
        &self,
        block: &Block,
        pieces: impl IntoIterator<Item = (usize, &'a [u8])>,
    ) -> Result<()> {
        let mut pieces = pieces.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        // SAFETY: the bytes are borrowed until the wait is over.
        let sent =
            pieces.try_for_each(|(offset, bytes)| unsafe { self.send(bytes, block, offset) });
        self.wait().and(sent)
    }

    /// Copies from a block once the work so far is done, and waits.
    pub(crate) fn receive(&self, block: &Block, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (from, to) = (
            block.locate(offset..offset + bytes.len())?,
            bytes.as_mut_ptr(),
        );
        // SAFETY: the source lies in the block, and the target is borrowed until the wait is over.
        check(unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes.len(), self.raw()?) })?;
        self.wait()
    }

    /// # Safety
    /// `params` is the kernel's one argument, and all that it points to outlives the launch.
    pub(crate) unsafe fn launch(
        &self,
        function: &Function,
        [columns, rows]: [u32; 2],
        [width, height]: [u32; 2],
        params: &[u64],
    ) -> Result<()> {
        let mut argument = params.as_ptr().cast_mut().cast();
        let (stream, arguments, extra) = (self.raw()?, &raw mut argument, ptr::null_mut());
        // SAFETY: the driver copies the argument before it returns. The caller vouches for the rest.
        check(unsafe {
            sys::cuLaunchKernel(
                function.raw,
                columns,
                rows,
                1,
                width,
                height,
                1,
                0,
                stream,
                arguments,
                extra,
            )
        })
    }

    /// Records what `work` queues, and runs none of it. `work` may not allocate, free or wait.
    pub(crate) fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let _exclusive = self.context.exclusively()?;
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive, and the capture is ended below on this thread.
        check(unsafe { sys::cuStreamBeginCapture_v2(self.raw, mode) })?;
        self.is_recording.store(true, Relaxed);
        let queued = work();
        self.is_recording.store(false, Relaxed);

        let (mut recording, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, and the executable graph does not need its recording.
        unsafe {
            let ended = check(sys::cuStreamEndCapture(self.raw, &raw mut recording));
            let instantiate =
                |()| check(sys::cuGraphInstantiateWithFlags(&raw mut raw, recording, 0));
            let made = queued.and(ended).and_then(instantiate);
            if !recording.is_null() {
                sys::cuGraphDestroy(recording);
            }
            made?;
        }
        let context = self.context.clone();
        Ok(Graph { context, raw })
    }

    /// # Safety
    /// All that the graph's launches point to is still there.
    pub(crate) unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller vouches for it.
        check(unsafe { sys::cuGraphLaunch(graph.raw, self.raw()?) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(raw) = self.raw() {
            // SAFETY: the stream is ours. The driver lets its queued work finish.
            unsafe { sys::cuStreamDestroy_v2(raw) };
        }
    }
}

/// Launches that go to the GPU as one. It owns none of the memory that they use.
pub(crate) struct Graph {
    context: Arc<Context>,
    raw: sys::CUgraphExec,
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.context.make_current().is_ok() {
            // SAFETY: the graph is ours.
            unsafe { sys::cuGraphExecDestroy(self.raw) };
        }
    }
}

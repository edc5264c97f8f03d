//! From a kernel's source to a loaded function: by way of memory, the disk, or else NVRTC.

mod cache;
mod nvrtc;
mod source;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use pteron_graph::Result;
use pteron_runtime::CacheOptions;

pub use self::cache::{CacheEntry, KernelCache};
pub(crate) use self::nvrtc::Nvrtc;
use self::nvrtc::Output;
pub(crate) use self::source::{Source, Template, c_type, number, template};
use crate::driver::{Context, Function};
use crate::lock;

/// The most kernels that are compiled at once. NVRTC takes some 100 MiB for each.
const MAX_THREADS: usize = 8;

pub(crate) struct Compiler {
    context: Arc<Context>,
    nvrtc: &'static Nvrtc,
    output: Output,
    threads: usize,
    cache: Option<KernelCache>,
    /// Models share their kernels for as long as one of them is loaded.
    loaded: Mutex<HashMap<String, Weak<Function>>>,
}

impl Compiler {
    pub(crate) fn new(
        context: &Arc<Context>,
        threads: usize,
        cache: Option<CacheOptions>,
    ) -> Result<Self> {
        let nvrtc = Nvrtc::find()?;
        Ok(Self {
            context: context.clone(),
            output: nvrtc.output_for(context.architecture)?,
            nvrtc,
            threads: threads.clamp(1, MAX_THREADS),
            cache: cache.map(KernelCache::new),
            loaded: Mutex::default(),
        })
    }

    /// The compute capability that kernels may assume.
    pub(crate) fn architecture(&self) -> u32 {
        let (Output::Cubin(architecture) | Output::Ptx(architecture)) = self.output;
        architecture
    }

    /// A function for each source, in order.
    pub(crate) fn functions(&self, sources: &[Source]) -> Result<Vec<Arc<Function>>> {
        let compiled = AtomicBool::new(false);
        let share = |part: &[Source]| {
            let functions = part.iter().map(|source| self.function(source, &compiled));
            functions.collect::<Result<Vec<_>>>()
        };
        let parts = thread::scope(|scope| {
            let parts = sources.chunks(sources.len().div_ceil(self.threads).max(1));
            let threads: Vec<_> = parts.map(|part| scope.spawn(|| share(part))).collect();
            let joined = threads.into_iter().map(thread::ScopedJoinHandle::join);
            (joined.map(|part| part.unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
                .collect::<Result<Vec<_>>>()
        });

        lock(&self.loaded).retain(|_, function| function.strong_count() > 0);
        if let Some(cache) = self.cache.as_ref().filter(|_| compiled.into_inner()) {
            cache.trim();
        }
        Ok(parts?.concat())
    }

    fn function(&self, source: &Source, compiled: &AtomicBool) -> Result<Arc<Function>> {
        let key = self.key(source);
        if let Some(function) = lock(&self.loaded).get(&key).and_then(Weak::upgrade) {
            return Ok(function);
        }

        // SAFETY: it is given only what NVRTC has made, now or, as the checksum shows, earlier.
        let load = |image: &[u8]| unsafe { Function::load(&self.context, source.name, image) };
        let cached = self.cache.as_ref().and_then(|cache| cache.get(&key));
        let function = Arc::new(match cached.and_then(|image| load(&image).ok()) {
            Some(function) => function,
            None => {
                let image = self.nvrtc.compile(source.name, &source.text, self.output)?;
                self.cache.iter().for_each(|cache| cache.put(&key, &image));
                compiled.store(true, Relaxed);
                load(&image)?
            }
        });
        lock(&self.loaded).insert(key, Arc::downgrade(&function));
        Ok(function)
    }

    /// It differs whenever the compiled kernel could.
    fn key(&self, source: &Source) -> String {
        let options = self.output.options();
        let parts = [env!("CARGO_PKG_VERSION"), &self.nvrtc.version, &source.text];
        let parts = parts.into_iter().chain(options.iter().map(String::as_str));
        let hash = cache::hash(parts.map(str::as_bytes));
        let hash: u128 = bytemuck::pod_read_unaligned(&hash.as_ref()[..16]);
        format!("{}-{}-{hash:032x}", source.name, self.output.name())
    }
}

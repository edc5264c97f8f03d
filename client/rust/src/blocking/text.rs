use std::sync::Arc;

use super::{Driver, Module};
use crate::{Completion, Error, GenerateOptions, Prompt, TextChunk};

impl Module {
    /// See [`crate::Module::generate`].
    pub fn generate(
        &self,
        prompt: impl Into<Prompt>,
        options: &GenerateOptions,
    ) -> Result<Generation, Error> {
        Ok(Generation {
            inner: self.driver.wait(self.inner.generate(prompt, options))?,
            driver: self.driver.clone(),
        })
    }

    /// See [`crate::Module::conversation`].
    pub fn conversation(&self) -> Result<Conversation, Error> {
        Ok(Conversation {
            inner: self.driver.wait(self.inner.conversation())?,
            driver: self.driver.clone(),
        })
    }
}

/// A [`crate::Generation`] as an iterator.
#[derive(Debug)]
#[must_use = "dropping it cancels the generation"]
pub struct Generation {
    inner: crate::Generation,
    driver: Arc<Driver>,
}

impl Generation {
    /// See [`crate::Generation::finish`].
    pub fn finish(self) -> Result<Completion, Error> {
        self.driver.wait(self.inner.finish())
    }
}

impl Iterator for Generation {
    type Item = Result<TextChunk, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.driver.wait(self.inner.next())
    }
}

/// A [`crate::Conversation`] whose calls block.
#[derive(Debug)]
pub struct Conversation {
    inner: crate::Conversation,
    driver: Arc<Driver>,
}

impl Conversation {
    /// See [`crate::Conversation::version`].
    pub fn version(&self) -> u64 {
        self.inner.version()
    }

    /// See [`crate::Conversation::device`].
    pub fn device(&self) -> &str {
        self.inner.device()
    }

    /// See [`crate::Conversation::context_tokens`].
    pub fn context_tokens(&self) -> u32 {
        self.inner.context_tokens()
    }

    /// See [`crate::Conversation::generate`].
    pub fn generate(
        &mut self,
        prompt: impl Into<Prompt>,
        options: &GenerateOptions,
    ) -> Result<Turn<'_>, Error> {
        Ok(Turn {
            inner: self.driver.wait(self.inner.generate(prompt, options))?,
            driver: &self.driver,
        })
    }

    /// See [`crate::Conversation::resume`].
    pub fn resume(&mut self, options: &GenerateOptions) -> Result<Turn<'_>, Error> {
        Ok(Turn {
            inner: self.driver.wait(self.inner.resume(options))?,
            driver: &self.driver,
        })
    }

    /// See [`crate::Conversation::prefill`].
    pub fn prefill(&mut self, prompt: impl Into<Prompt>) -> Result<(), Error> {
        self.driver.wait(self.inner.prefill(prompt))
    }

    /// See [`crate::Conversation::reset`].
    pub fn reset(&mut self) -> Result<(), Error> {
        self.driver.wait(self.inner.reset())
    }

    /// See [`crate::Conversation::close`].
    pub fn close(self) {
        self.driver.wait(self.inner.close());
    }
}

/// A [`crate::Turn`] as an iterator.
#[derive(Debug)]
#[must_use = "dropping it ends the conversation"]
pub struct Turn<'a> {
    inner: crate::Turn<'a>,
    driver: &'a Driver,
}

impl Turn<'_> {
    /// See [`crate::Turn::stop`].
    pub fn stop(&mut self) {
        self.inner.stop();
    }

    /// See [`crate::Turn::finish`].
    pub fn finish(self) -> Result<Completion, Error> {
        self.driver.wait(self.inner.finish())
    }
}

impl Iterator for Turn<'_> {
    type Item = Result<TextChunk, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.driver.wait(self.inner.next())
    }
}

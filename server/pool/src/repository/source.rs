//! The files of one version of a model, as a listing saw them.

use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use pteron_devices::ByteCount;

use super::layout::is_read_by;
use crate::error::Cause;
use crate::{Error, Reason, Result};

/// What a language model has beside its program. Without the first, the others count for nothing.
pub(super) const TEXT_FILES: [&str; 3] = [
    pteron_text::Files::TOKENIZER,
    pteron_text::Files::CONFIG,
    pteron_text::Files::TEMPLATE,
];

/// Changes when a file does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) size: u64,
    identity: u64,
}

impl Stamp {
    pub(super) fn new(size: u64, identity: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        identity.hash(&mut hasher);
        let identity = hasher.finish();
        Self { size, identity }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct File {
    /// Within the repository. Clients see it, so it leaves out where the repository is.
    pub(super) path: PathBuf,
    /// Or why the file can't be read.
    pub(super) stamp: Result<Stamp, String>,
}

impl File {
    pub(super) fn size(&self) -> ByteCount {
        ByteCount::new(self.stamp.as_ref().map_or(0, |stamp| stamp.size))
    }

    pub(super) fn unreadable(&self, why: impl Display) -> Error {
        Error::damaged(format!("cannot read {}: {why}", shown(&self.path)))
            .caused_by(Cause::Passing)
    }

    pub(super) fn changed(&self) -> Error {
        let message = format!(
            "{} changed while it was being read; retry",
            shown(&self.path)
        );
        Error::new(Reason::Unavailable, message).caused_by(Cause::Changed)
    }
}

pub(super) fn shown(path: &Path) -> String {
    path.to_string_lossy().escape_debug().to_string()
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Files {
    pub(super) program: File,
    pub(super) data: Vec<File>,
    pub(super) model_toml: Option<File>,
    /// Those of [`TEXT_FILES`] that it has.
    pub(super) text: [Option<File>; 3],
}

/// A version's files, or what is wrong with them. Equal sources load the same model.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Source(pub(super) Result<Files>);

impl Source {
    pub(super) fn files(&self) -> Result<&Files> {
        self.0.as_ref().map_err(Error::clone)
    }

    pub(crate) fn has_tokenizer(&self) -> bool {
        self.0.as_ref().is_ok_and(|files| files.text[0].is_some())
    }

    /// The parser copies what it keeps, so the bytes briefly exist twice. For ONNX this is an
    /// estimate, since only the program says which files it needs.
    pub(crate) fn memory_to_read(&self) -> ByteCount {
        let files = self.0.iter().flat_map(|files| {
            let data = files.data.iter();
            data.filter(move |data| is_read_by(&files.program, data))
                .chain([&files.program])
        });
        files.map(|file| file.size() + file.size()).sum()
    }
}

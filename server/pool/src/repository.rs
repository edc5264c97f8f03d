//! Finds the models in a folder, from names alone. No model file is opened.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::path::{Path, PathBuf};

use crate::Source;
use crate::source::{has_extension, is_program, list, programs_in};

/// Models by name and version.
#[derive(Debug, Default)]
pub struct Repository(pub(crate) BTreeMap<String, BTreeMap<u64, Source>>);

impl Repository {
    /// Scans a repository, or takes one program file as the only model.
    pub fn open(path: &Path) -> io::Result<Self> {
        if !path.metadata()?.is_dir() {
            let name = stem(path).replace(|c| !is_name_character(c), "_");
            return Ok(Self::of_one(&name, Source::file(path)));
        }

        let mut repository = Self::default();
        let entries = list(path)?;
        for entry in &entries {
            if entry.is_dir() {
                repository.add_folder(entry);
            } else if is_program(entry) && !is_shadowed(entry, &entries) {
                repository.add(&stem(entry), 1, Source::file(entry));
            }
        }
        Ok(repository)
    }

    pub fn of_one(name: &str, source: Source) -> Self {
        Self([(name.into(), [(1, source)].into())].into())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    fn add_folder(&mut self, folder: &Path) {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let entries = match list(folder) {
            Ok(entries) => entries,
            Err(error) => return tracing::warn!(?folder, %error, "skipped a folder"),
        };

        if !programs_in(&entries).is_empty() {
            self.add(&name, 1, Source::folder(folder, None));
        }
        for entry in entries {
            let version = entry.file_name().and_then(|name| name.to_str());
            let Some(version) = version.and_then(parse_version) else {
                continue;
            };
            // An unreadable version is listed, lest an older one answer in its place.
            let holds_program = |files: Vec<PathBuf>| !programs_in(&files).is_empty();
            if entry.is_dir() && list(&entry).map_or(true, holds_program) {
                self.add(&name, version, Source::folder(&entry, Some(folder)));
            }
        }
    }

    fn add(&mut self, name: &str, version: u64, source: Source) {
        if !name.chars().all(is_name_character) {
            let rule = "a name may hold only letters, digits, '.', '_' and '-'";
            return tracing::warn!(?name, "skipped a model: {rule}");
        }

        match self.0.entry(name.into()).or_default().entry(version) {
            Entry::Vacant(entry) => drop(entry.insert(source)),
            Entry::Occupied(mut entry) => {
                let first = entry.get().clone();
                entry.insert(Source::conflict(first, source));
            }
        }
    }
}

/// Reads a version as folders and requests spell it: digits only.
pub fn parse_version(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '.' | '_' | '-')
}

fn stem(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default();
    stem.to_string_lossy().into_owned()
}

/// Whether `file` is the ONNX export of a model that is also here as a .pte.
fn is_shadowed(file: &Path, entries: &[PathBuf]) -> bool {
    let twin = |other: &PathBuf| has_extension(other, "pte") && stem(other) == stem(file);
    !has_extension(file, "pte") && entries.iter().any(twin)
}

//! Where one version of a model comes from, and how its files are read.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use pteron_devices::{Account, ByteCount, Lease, MemoryKind};
use pteron_graph::Program;

use crate::model_toml::{self, ModelToml};
use crate::{Description, Engine, Error, Reason, Result};

const MAX_MODEL_TOML: ByteCount = ByteCount::new(16 << 20);

/// One version of a model. Its files are looked up afresh for each load.
#[derive(Clone, Debug)]
pub struct Source(Place);

#[derive(Clone, Debug)]
enum Place {
    File(PathBuf),
    Folder {
        path: PathBuf,
        /// The model's folder, if `path` is a version within it.
        parent: Option<PathBuf>,
    },
    Embedded {
        program: &'static [u8],
        model_toml: &'static str,
    },
    /// Two places that claim the same name and version.
    Conflict(Box<[Source; 2]>),
}

struct Files {
    program: PathBuf,
    data: Vec<PathBuf>,
    model_toml: Option<PathBuf>,
}

/// Changes when a source's files do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(Vec<(PathBuf, u64, Option<SystemTime>)>);

impl Source {
    pub fn file(path: &Path) -> Self {
        Self(Place::File(path.into()))
    }

    /// A model that is part of the binary.
    pub fn embedded(program: &'static [u8], model_toml: &'static str) -> Self {
        Self(Place::Embedded {
            program,
            model_toml,
        })
    }

    pub(crate) fn folder(path: &Path, parent: Option<&Path>) -> Self {
        let (path, parent) = (path.into(), parent.map(Path::to_owned));
        Self(Place::Folder { path, parent })
    }

    pub(crate) fn conflict(first: Self, second: Self) -> Self {
        Self(Place::Conflict(Box::new([first, second])))
    }

    /// Reads and parses the files, under a lease from `account` that ends with this call. Blocks.
    pub fn read(
        &self,
        engine: &Engine,
        account: &Account,
    ) -> Result<(Arc<dyn Program>, Description)> {
        let mut lease = account.reserve(MemoryKind::Loading, ByteCount::ZERO)?;
        let (program, data, settings) = match self.0 {
            Place::Embedded {
                program,
                model_toml,
            } => {
                lease.resize(program.len().into())?;
                let settings = ModelToml::parse(model_toml.as_bytes())?;
                (Bytes::from_static(program), Vec::new(), settings)
            }
            _ => self.files()?.read(&mut lease)?,
        };

        let program = (engine.parse)(program, &data)?;
        let description = Description::new(&*program, settings)?;
        Ok((program, description))
    }

    /// `None` if the files can't be found or opened, which may change without their changing.
    pub(crate) fn stamp(&self) -> Option<Stamp> {
        let files = self.files().ok()?;
        let paths = [files.program].into_iter().chain(files.data);
        let stamps = paths.chain(files.model_toml).map(|path| {
            let metadata = open(&path).ok()?.metadata().ok()?;
            let target = path.canonicalize().ok()?;
            Some((target, metadata.len(), metadata.modified().ok()))
        });
        stamps.collect::<Option<_>>().map(Stamp)
    }

    fn files(&self) -> Result<Files> {
        match &self.0 {
            Place::File(program) => {
                program
                    .metadata()
                    .map_err(|error| unreadable(program, error))?;
                let folder = program.parent().filter(|folder| *folder != Path::new(""));
                let folder = folder.unwrap_or(Path::new("."));
                let entries = list(folder).map_err(|error| unreadable(folder, error))?;
                Ok(Files::beside(program, &entries))
            }
            Place::Folder { path, parent } => {
                let entries = list(path).map_err(|error| unreadable(path, error))?;
                let mut files = Files::beside(choose_program(&entries)?, &entries);
                let shared = parent.as_ref().map(|dir| dir.join(model_toml::FILE_NAME));
                files.model_toml = files.model_toml.or(shared.filter(|file| file.exists()));
                Ok(files)
            }
            Place::Conflict(both) => match (both[0].files(), both[1].files()) {
                (Ok(_), Ok(_)) => Err(Error::damaged(format!(
                    "{} and {} are the same version; remove one",
                    both[0], both[1]
                ))),
                (first, second) => first.or(second),
            },
            Place::Embedded { .. } => Err(Error::damaged("a built-in model has no files")),
        }
    }
}

/// Its place within the repository. Clients see this, so it leaves out where the repository is.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::File(path) => f.write_str(&file_name(path)),
            Place::Folder { path, parent } => {
                let mut folders = parent.iter().chain([path]);
                folders.try_for_each(|folder| write!(f, "{}/", file_name(folder)))
            }
            Place::Embedded { .. } => f.write_str("the built-in model"),
            Place::Conflict(both) => write!(f, "{}, {}", both[0], both[1]),
        }
    }
}

impl Files {
    /// Picks from a folder's `entries` those that belong to `program`.
    fn beside(program: &Path, entries: &[PathBuf]) -> Self {
        let mut others = programs_in(entries);
        others.retain(|other| other.file_stem() != program.file_stem());

        let is_data = |file: &&PathBuf| {
            let named_after = |other: &&Path| other.file_stem() == file.file_stem();
            has_extension(file, "ptd") && !file.is_dir() && !others.iter().any(named_after)
        };
        let model_toml = entries.iter().find(|f| f.ends_with(model_toml::FILE_NAME));
        let owns_folder = others.is_empty() || is_named_model(program);
        if model_toml.is_some() && !owns_folder && !others.iter().any(|p| is_named_model(p)) {
            let reason = "it is beside several programs; give this one a folder of its own";
            tracing::warn!(?program, "ignored model.toml: {reason}");
        }

        Self {
            program: program.into(),
            data: entries.iter().filter(is_data).cloned().collect(),
            model_toml: model_toml.filter(|_| owns_folder).cloned(),
        }
    }

    fn read(&self, lease: &mut Lease) -> Result<(Bytes, Vec<Bytes>, ModelToml)> {
        if has_extension(&self.program, "onnx") {
            let message = "ONNX files are not supported; export the model as a .pte";
            return Err(Error::new(Reason::Unsupported, message));
        }

        let settings = match self.model_toml.as_deref().map(Opened::new).transpose()? {
            Some(file) if file.size > MAX_MODEL_TOML => {
                let problem = format!("it is larger than the limit of {MAX_MODEL_TOML}");
                return Err(model_toml::refuse(&problem));
            }
            Some(file) => ModelToml::parse(&file.read()?)?,
            None => ModelToml::default(),
        };

        let program = Opened::new(&self.program)?;
        let data = self.data.iter().map(|path| Opened::new(path));
        let data = data.collect::<Result<Vec<_>>>()?;

        // The parser copies what it keeps, so the bytes briefly exist twice.
        let size = program.size + data.iter().map(|file| file.size).sum();
        lease.resize(size + size)?;

        let data = data.into_iter().map(Opened::read).collect::<Result<_>>()?;
        Ok((program.read()?, data, settings))
    }
}

/// A file whose size is settled, so that reading it can't outgrow its lease.
struct Opened<'a> {
    path: &'a Path,
    file: File,
    size: ByteCount,
}

impl<'a> Opened<'a> {
    fn new(path: &'a Path) -> Result<Self> {
        let file = open(path).map_err(|error| unreadable(path, error))?;
        let metadata = file.metadata().map_err(|error| unreadable(path, error))?;
        let size = ByteCount::new(metadata.len());
        Ok(Self { path, file, size })
    }

    fn read(self) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(self.size.get() as usize);
        let read = self.file.take(self.size.get()).read_to_end(&mut bytes);
        read.map_err(|error| unreadable(self.path, error))?;
        Ok(bytes.into())
    }
}

/// Refuses anything but a regular file, since opening a pipe could block for ever.
fn open(path: &Path) -> io::Result<File> {
    match path.metadata()?.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::damaged(format!("cannot read {}: {error}", file_name(path)))
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or(path.as_os_str());
    name.to_string_lossy().escape_debug().to_string()
}

/// A folder's entries in order, without those that begin with a dot.
pub(crate) fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            entries.push(entry.path());
        }
    }
    entries.sort();
    Ok(entries)
}

pub(crate) fn has_extension(path: &Path, wanted: &str) -> bool {
    let extension = path.extension();
    extension.is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

pub(crate) fn is_program(path: &Path) -> bool {
    (has_extension(path, "pte") || has_extension(path, "onnx")) && !path.is_dir()
}

pub(crate) fn programs_in(entries: &[PathBuf]) -> Vec<&Path> {
    let entries = entries.iter().map(PathBuf::as_path);
    entries.filter(|entry| is_program(entry)).collect()
}

fn is_named_model(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem == "model")
}

/// Among several programs, `model.*` wins, and then a .pte over an .onnx.
fn choose_program(entries: &[PathBuf]) -> Result<&Path> {
    let mut programs = programs_in(entries);
    let rank = |path: &Path| (is_named_model(path), has_extension(path, "pte"));
    let best = programs.iter().map(|path| rank(path)).max();
    programs.retain(|path| Some(rank(path)) == best);

    match programs[..] {
        [program] => Ok(program),
        [] => Err(Error::damaged("its folder no longer holds a .pte file")),
        [first, second, ..] => Err(Error::damaged(format!(
            "its folder holds both {} and {}; name the one to serve model.pte",
            file_name(first),
            file_name(second)
        ))),
    }
}

//! Where models come from. A store lists and fetches files, and `layout` makes models of a listing.

mod layout;
mod local;
mod remote;
mod source;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::{OptionFuture, join_all};
use pteron_devices::{Account, ByteCount, Lease, MemoryKind};
use pteron_graph::Program;
use tokio::task::spawn_blocking;

pub(crate) use layout::Scan;
pub use layout::parse_version;
use remote::Bucket;
pub(crate) use source::Source;
use source::{File, Stamp};

use crate::model_toml::{self, ModelToml};
use crate::policy::VersionPolicy;
use crate::text::{TextFiles, is_language_model};
use crate::{Description, Engine, Error, Reason, Result, lock};

const MAX_MODEL_TOML: ByteCount = ByteCount::new(16 << 20);
const MAX_TEXT_FILE: ByteCount = ByteCount::new(128 << 20);
const FILES_AT_ONCE: usize = 16;

/// A place that holds models.
pub struct Repository {
    store: Store,
    /// What each `NAME/model.toml` said of versions, so that a poll reads only those that changed.
    policies: Mutex<HashMap<PathBuf, (File, Result<VersionPolicy>)>>,
}

enum Store {
    Folder(PathBuf),
    /// One program in a folder whose other programs are ignored.
    File {
        folder: PathBuf,
        program: PathBuf,
    },
    /// One model's folder, in a folder whose other entries are ignored.
    Model {
        root: PathBuf,
        folder: PathBuf,
    },
    Bucket(Bucket),
    Embedded(Vec<(PathBuf, &'static [u8])>),
}

/// A model's files, parsed.
pub struct Parsed {
    pub program: Arc<dyn Program>,
    pub description: Description,
    pub(crate) settings: ModelToml,
    /// Only a language model's are read.
    pub(crate) text: Option<TextFiles>,
}

impl Repository {
    /// A folder of models, or one program file as the only model.
    pub fn open(path: &Path) -> io::Result<Self> {
        if path.metadata()?.is_dir() {
            return Ok(Self::new(Store::Folder(path.into())));
        }
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        Ok(Self::new(Store::File {
            folder: folder.unwrap_or(Path::new(".")).into(),
            program: path.file_name().unwrap_or_default().into(),
        }))
    }

    /// One model: its folder, with any versions, or its program file.
    pub fn open_model(path: &Path) -> io::Result<Self> {
        if !path.metadata()?.is_dir() {
            return Self::open(path);
        }
        let path = path.canonicalize()?;
        Ok(Self::new(Store::Model {
            root: path.parent().unwrap_or(&path).into(),
            folder: path.file_name().unwrap_or_default().into(),
        }))
    }

    /// An `s3://`, `gs://` or `az://` URL.
    pub fn open_url(url: &str) -> io::Result<Self> {
        Ok(Self::new(Store::Bucket(Bucket::open(url)?)))
    }

    /// A model that is part of the binary.
    pub fn embedded(name: &str, program: &'static [u8], model_toml: &'static str) -> Self {
        let folder = Path::new(name);
        Self::new(Store::Embedded(vec![
            (folder.join("model.pte"), program),
            (folder.join(model_toml::FILE_NAME), model_toml.as_bytes()),
        ]))
    }

    fn new(store: Store) -> Self {
        let policies = Mutex::default();
        Self { store, policies }
    }

    /// Parses the first model, which for a repository of one file is that file.
    pub async fn read_first(&self, engine: &Engine, account: &Account) -> Result<Parsed> {
        let scan = self.scan(None).await?;
        let source = scan
            .models
            .values()
            .flat_map(|versions| versions.values())
            .next();
        let source = source.ok_or_else(|| Error::damaged("there is no program"))?;
        self.read(source, engine, account).await
    }

    /// Finds every model, or `only` one, from names alone. No program is opened.
    pub(crate) async fn scan(&self, only: Option<&str>) -> Result<Scan> {
        let (mut scan, policies) = match &self.store {
            Store::Folder(root) => {
                let (root, only) = (root.clone(), only.map(String::from));
                let scan = move || {
                    let files = local::list(&root, only.as_deref())?;
                    Ok::<_, Error>(layout::models(files, only.as_deref()))
                };
                spawn_blocking(scan).await??
            }
            Store::File { folder, program } => {
                let (folder, program) = (folder.clone(), program.clone());
                let scan = move || {
                    let files = local::list_beside(&folder, &program)?;
                    Ok::<_, Error>(layout::one_model(&program, &files))
                };
                (spawn_blocking(scan).await??, Vec::new())
            }
            Store::Model { root, folder } => {
                let (root, folder) = (root.clone(), folder.clone());
                let scan = move || local::list_model(&root, &folder).map(layout::one_folder);
                spawn_blocking(scan).await?.map_err(unlisted)?
            }
            Store::Bucket(bucket) => layout::models(bucket.list(only).await?, only),
            Store::Embedded(files) => {
                let file = |(path, bytes): &(PathBuf, &[u8])| File {
                    path: path.clone(),
                    stamp: Ok(Stamp::new(bytes.len() as u64, ())),
                };
                layout::models(files.iter().map(file).collect(), only)
            }
        };

        for models in policies.chunks(FILES_AT_ONCE) {
            let read = join_all(models.iter().map(|(_, file)| self.policy(file))).await;
            for ((model, _), policy) in models.iter().zip(read) {
                // A store that is down says nothing about the model.
                match policy {
                    Err(error) if error.reason == Reason::Unavailable => return Err(error),
                    policy => scan.apply(model, policy),
                }
            }
        }
        if only.is_none() {
            let is_listed = |path: &PathBuf| {
                let model = path.parent().and_then(Path::to_str).unwrap_or_default();
                policies
                    .binary_search_by_key(&model, |(name, _)| name)
                    .is_ok()
            };
            lock(&self.policies).retain(|path, _| is_listed(path));
        }
        Ok(scan)
    }

    /// Reads and parses a version's files, under a lease from `account` that ends with this call.
    pub(crate) async fn read(
        &self,
        source: &Source,
        engine: &Engine,
        account: &Account,
    ) -> Result<Parsed> {
        let files = source.files()?;
        let mut settings = ModelToml::default();
        if let Some(file) = &files.model_toml {
            settings = self.settings(file).await?;
            if settings.versions.is_some() && file.path.components().count() > 2 {
                return Err(model_toml::refuse(
                    "versions belongs in the model.toml above the version folders",
                ));
            }
        }

        let mut lease = account.reserve(MemoryKind::Loading, source.memory_to_read())?;
        let (program, engine) = (self.fetch(&files.program).await?, engine.clone());
        let release = engine.release_freed_memory;

        let parse: Box<dyn FnOnce() -> _ + Send> = if layout::is_onnx(&files.program.path) {
            let (model, bounds) = (program.clone(), settings.bounds.clone());
            let names = spawn_blocking(move || (engine.external_files)(&model)).await??;
            let names = Vec::from_iter(names);
            let external = self
                .external_data(&files.program, names, &mut lease)
                .await?;
            Box::new(move || (engine.parse_onnx)(&program, &external, &bounds))
        } else {
            if !settings.bounds.is_empty() {
                return Err(model_toml::refuse("a .pte has its bounds from its export"));
            }
            let mut data = Vec::new();
            for file in &files.data {
                data.push(self.fetch(file).await?);
            }
            Box::new(move || (engine.parse)(program, &data))
        };

        let parse = move || {
            let program = parse();
            release();
            program
        };
        let program = spawn_blocking(parse).await??;
        let text = match &files.text {
            [Some(tokenizer), config, template] if is_language_model(&*program) => {
                Some(TextFiles {
                    tokenizer: self.text_file(tokenizer).await?,
                    config: OptionFuture::from(config.as_ref().map(|it| self.text_file(it)))
                        .await
                        .transpose()?,
                    template: OptionFuture::from(template.as_ref().map(|it| self.text_file(it)))
                        .await
                        .transpose()?,
                })
            }
            _ => None,
        };
        Ok(Parsed {
            description: Description::new(&*program, &settings)?,
            program,
            settings,
            text,
        })
    }

    async fn text_file(&self, file: &File) -> Result<Bytes> {
        if file.size() > MAX_TEXT_FILE {
            let name = source::shown(&file.path);
            let problem = format!("{name} is larger than the limit of {MAX_TEXT_FILE}");
            return Err(Error::damaged(problem));
        }
        self.fetch(file).await
    }

    /// The files that an ONNX `program` names, once `lease` covers them.
    async fn external_data(
        &self,
        program: &File,
        names: Vec<String>,
        lease: &mut Lease,
    ) -> Result<HashMap<String, Bytes>> {
        let (mut files, mut size) = (Vec::new(), program.size());
        for names in names.chunks(FILES_AT_ONCE) {
            for file in join_all(names.iter().map(|name| self.external(program, name))).await {
                let file = file?;
                size += file.size();
                files.push(file);
            }
        }
        lease.resize(size + size)?;

        let mut contents = Vec::new();
        for files in files.chunks(FILES_AT_ONCE) {
            for bytes in join_all(files.iter().map(|file| self.fetch(file))).await {
                contents.push(bytes?);
            }
        }
        Ok(names.into_iter().zip(contents).collect())
    }

    /// The file that an ONNX `program` calls `name`.
    async fn external(&self, program: &File, name: &str) -> Result<File> {
        // The folders beside a loose program are other models.
        let is_loose =
            !matches!(self.store, Store::File { .. }) && program.path.iter().count() == 1;
        if is_loose && name.contains('/') {
            return Err(Error::damaged(format!(
                "its data {name:?} is not beside it; give the model a folder of its own"
            )));
        }
        let (path, program) = (program.path.with_file_name(name), program.path.clone());
        Ok(match &self.store {
            Store::Folder(root) | Store::File { folder: root, .. } | Store::Model { root, .. } => {
                let root = root.clone();
                spawn_blocking(move || local::external(&root, &program, path, is_loose)).await?
            }
            Store::Bucket(bucket) => bucket.find(path).await?,
            Store::Embedded(_) => {
                return Err(Error::damaged("a built-in model has no other files"));
            }
        })
    }

    async fn policy(&self, file: &File) -> Result<VersionPolicy> {
        let known = lock(&self.policies).get(&file.path).cloned();
        if let Some((_, policy)) = known.filter(|(read, _)| read == file) {
            return policy;
        }
        let policy =
            (self.settings(file).await).map(|settings| settings.versions.unwrap_or_default());
        if policy.as_ref().err().is_none_or(Error::is_lasting) {
            lock(&self.policies).insert(file.path.clone(), (file.clone(), policy.clone()));
        }
        policy
    }

    async fn settings(&self, file: &File) -> Result<ModelToml> {
        if file.size() > MAX_MODEL_TOML {
            let problem = format!("it is larger than the limit of {MAX_MODEL_TOML}");
            return Err(model_toml::refuse(&problem));
        }
        ModelToml::parse(&self.fetch(file).await?)
    }

    /// The file as it was listed. If it has changed since, that is an error.
    async fn fetch(&self, file: &File) -> Result<Bytes> {
        let stamp = file.stamp.clone().map_err(|why| file.unreadable(why))?;
        match &self.store {
            Store::Folder(folder)
            | Store::File { folder, .. }
            | Store::Model { root: folder, .. } => {
                let (folder, file) = (folder.clone(), file.clone());
                spawn_blocking(move || local::fetch(&folder, &file, stamp)).await?
            }
            Store::Bucket(bucket) => bucket.fetch(file, stamp).await,
            Store::Embedded(files) => {
                let found = files.iter().find(|(path, _)| *path == file.path);
                found
                    .map(|(_, bytes)| Bytes::from_static(bytes))
                    .ok_or_else(|| file.changed())
            }
        }
    }
}

fn unlisted(why: impl std::fmt::Display) -> Error {
    Error::new(
        Reason::Unavailable,
        format!("cannot list the repository: {why}"),
    )
}

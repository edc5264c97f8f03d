//! A repository in an object store.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, RetryConfig};

use super::layout::{TRITON_FOLDER, is_model_file};
use super::source::{File, Stamp, shown};
use super::unlisted;
use crate::error::Cause;
use crate::{Error, Reason, Result};

/// A file comes in parts, a few at a time, so that no one request outlasts the client's timeout.
const PART_SIZE: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 4;

pub(super) struct Bucket {
    store: Box<dyn ObjectStore>,
    prefix: Path,
}

impl Bucket {
    /// Credentials and endpoints come from each provider's usual variables. Nothing is sent yet.
    pub(super) fn open(url: &str) -> io::Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() || bucket.contains(['@', ':']) || rest.contains('?') {
            return Err(io::Error::other(
                "the URL must be SCHEME://BUCKET/PREFIX; credentials and endpoints go in variables",
            ));
        }

        // The client refuses to start without a provider. It is an error only if there is one already.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(30),
            ..RetryConfig::default()
        };
        let store: Box<dyn ObjectStore> = match scheme.to_ascii_lowercase().as_str() {
            "s3" => Box::new(
                AmazonS3Builder::from_env()
                    .with_bucket_name(bucket)
                    .with_retry(retry)
                    .build()?,
            ),
            "gs" => Box::new(
                GoogleCloudStorageBuilder::from_env()
                    .with_bucket_name(bucket)
                    .with_retry(retry)
                    .build()?,
            ),
            "az" => Box::new(
                MicrosoftAzureBuilder::from_env()
                    .with_container_name(bucket)
                    .with_retry(retry)
                    .build()?,
            ),
            _ => {
                return Err(io::Error::other(
                    "a URL must begin with s3://, gs:// or az://",
                ));
            }
        };
        let prefix = Path::parse(prefix).map_err(io::Error::other)?;
        Ok(Self { store, prefix })
    }

    /// The files that may belong to models. With `only`, no other model's folder is listed.
    pub(super) async fn list(&self, only: Option<&str>) -> Result<Vec<File>> {
        let list = async {
            let (mut files, mut folder) = (Vec::new(), Some(self.prefix.clone()));
            if let Some(only) = only {
                let top = self.store.list_with_delimiter(Some(&self.prefix)).await?;
                files.extend(top.objects.iter().filter_map(|object| self.file(object)));
                folder = top
                    .common_prefixes
                    .into_iter()
                    .find(|path| path.filename() == Some(only));
            }
            if let Some(folder) = folder {
                let mut objects = self.store.list(Some(&folder));
                while let Some(object) = objects.try_next().await? {
                    files.extend(self.file(&object));
                }
            }
            Ok(files)
        };
        list.await.map_err(|error| unlisted(root_cause(&error)))
    }

    fn location(&self, path: &std::path::Path) -> Result<Path, object_store::path::Error> {
        let parts: Vec<_> = path.iter().map(|part| part.to_string_lossy()).collect();
        Path::parse(format!("{}/{}", self.prefix, parts.join("/")))
    }

    /// A file that a listing passes over.
    pub(super) async fn find(&self, path: PathBuf) -> Result<File> {
        let head = async {
            let options = GetOptions {
                head: true,
                ..GetOptions::default()
            };
            self.store.get_opts(&self.location(&path)?, options).await
        };
        let found: object_store::Result<_> = head.await;
        let stamp = match found {
            Ok(found) => Ok(stamp(&found.meta)),
            Err(object_store::Error::NotFound { .. }) => Err("there is no such object".into()),
            Err(error @ object_store::Error::InvalidPath { .. }) => Err(root_cause(&error)),
            Err(error) => return Err(unavailable(&path, &error)),
        };
        Ok(File { path, stamp })
    }

    pub(super) async fn fetch(&self, file: &File, listed: Stamp) -> Result<Bytes> {
        let location = self.location(&file.path);
        let location = &location.map_err(|error| file.unreadable(error))?;
        let failed = |error| match error {
            object_store::Error::NotFound { .. } => file.changed(),
            error => unavailable(&file.path, &error),
        };
        let get = |start: u64| async move {
            let range = Some((start..listed.size.min(start + PART_SIZE)).into());
            let part = self.store.get_opts(
                location,
                GetOptions {
                    range,
                    ..GetOptions::default()
                },
            );
            match part.await.map_err(failed)? {
                part if stamp(&part.meta) == listed => part.bytes().await.map_err(failed),
                _ => Err(file.changed()),
            }
        };

        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(listed.size as usize)
            .map_err(|error| file.unreadable(error))?;
        let starts = (0..listed.size).step_by(PART_SIZE as usize);
        let mut parts = stream::iter(starts).map(get).buffered(PARTS_AT_ONCE);
        while let Some(part) = parts.try_next().await? {
            bytes.extend_from_slice(&part);
        }
        Ok(bytes.into())
    }

    fn file(&self, object: &ObjectMeta) -> Option<File> {
        let parts: Vec<_> = object.location.prefix_match(&self.prefix)?.collect();
        let path: PathBuf = parts.iter().map(AsRef::<str>::as_ref).collect();
        let is_hidden = parts.iter().any(|part| part.as_ref().starts_with('.'));
        let stamp = Ok(stamp(object));
        let is_nested = parts
            .get(2)
            .is_some_and(|part| part.as_ref() == TRITON_FOLDER);
        (parts.len() <= 3 + usize::from(is_nested) && !is_hidden && is_model_file(&path))
            .then_some(File { path, stamp })
    }
}

fn unavailable(path: &std::path::Path, error: &object_store::Error) -> Error {
    let message = format!("cannot read {}: {}", shown(path), root_cause(error));
    Error::new(Reason::Unavailable, message).caused_by(Cause::Passing)
}

/// Listings and downloads quote a tag differently, and give times to different precisions.
fn stamp(object: &ObjectMeta) -> Stamp {
    match &object.e_tag {
        Some(tag) => Stamp::new(object.size, tag.trim_matches('"')),
        None => Stamp::new(object.size, object.last_modified.timestamp()),
    }
}

/// The outer errors hold the request's URL and the reply's body, and either may hold a credential.
fn root_cause(error: &object_store::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        (*error).source()
    });
    let text = causes.last().map(ToString::to_string).unwrap_or_default();
    let before_body = text.split(['<', '{', '\n']).next().unwrap_or_default();
    before_body.trim_end_matches([' ', ':']).into()
}

//! A repository in the file system. Everything here blocks.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::layout::{TRITON_FOLDER, is_model_file, parse_version};
use super::source::{File, Stamp};
use super::unlisted;
use crate::Result;

/// The files that may belong to models. With `only`, no other model's folder is entered.
pub(super) fn list(root: &Path, only: Option<&str>) -> Result<Vec<File>> {
    let mut files = Vec::new();
    let wanted = |name: &OsStr| only.is_none_or(|only| name == only);
    for model in read_folder(root, Path::new(""), wanted, &mut files).map_err(unlisted)? {
        files.extend(list_model(root, &model).unwrap_or_default());
    }
    Ok(files)
}

/// The files of one model's folder, and of its versions.
pub(super) fn list_model(root: &Path, model: &Path) -> io::Result<Vec<File>> {
    let mut files = Vec::new();
    let is_version = |name: &OsStr| name.to_str().and_then(parse_version).is_some();

    for version in read_folder(root, model, is_version, &mut files)? {
        // An unreadable version is listed, lest an older one answer in its place.
        let nested = read_folder(root, &version, |name| name == TRITON_FOLDER, &mut files);
        let read = nested.and_then(|nested| match nested.first() {
            Some(folder) => read_folder(root, folder, |_| false, &mut files).map(drop),
            None => Ok(()),
        });
        if let Err(error) = read {
            let (path, stamp) = (version.join("model.pte"), Err(error.to_string()));
            files.push(File { path, stamp });
        }
    }
    Ok(files)
}

/// The files that may belong to `program`, which counts whatever its name.
pub(super) fn list_beside(folder: &Path, program: &Path) -> Result<Vec<File>> {
    let mut files = Vec::new();
    read_folder(folder, Path::new(""), |_| false, &mut files).map_err(unlisted)?;
    if !files.iter().any(|file| file.path == program) {
        let metadata = folder.join(program).metadata();
        files.extend(metadata.is_ok().then(|| file(program.into(), metadata)));
    }
    Ok(files)
}

/// A file of external data. A link may lead only to a file that the program could name, or to one
/// beside the file that the program itself is a link to, as in Hugging Face's cache.
pub(super) fn external(root: &Path, program: &Path, path: PathBuf, is_loose: bool) -> File {
    let (program, full) = (root.join(program), root.join(&path));
    let metadata = full.canonicalize().and_then(|real| {
        let linked = program.canonicalize()?;
        let own = program.parent().unwrap_or(root).canonicalize()?;
        let lies_in = |folder: &Path, may_nest: bool| {
            real.strip_prefix(folder).is_ok_and(|below| {
                (may_nest || below.iter().count() == 1) && !below.iter().any(is_hidden)
            })
        };
        match lies_in(&own, !is_loose) || linked.parent().is_some_and(|x| lies_in(x, false)) {
            true => real.metadata(),
            false => Err(io::Error::other(
                "it is a link that leaves the model's folder, or leads to a hidden file",
            )),
        }
    });
    file(path, metadata)
}

/// Adds a folder's model files to `files`, and returns those of its folders that are `wanted`.
fn read_folder(
    root: &Path,
    folder: &Path,
    wanted: impl Fn(&OsStr) -> bool,
    files: &mut Vec<File>,
) -> io::Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for entry in root.join(folder).read_dir()? {
        let entry = entry?;
        let name = entry.file_name();
        let (is_file, is_folder) = (is_model_file(name.as_ref()), wanted(&name));
        if is_hidden(&name) || !(is_file || is_folder) {
            continue;
        }

        let metadata = match entry.file_type() {
            Ok(kind) if kind.is_dir() => None,
            Ok(kind) if kind.is_symlink() => Some(entry.path().metadata()),
            _ if is_file => Some(entry.metadata()),
            _ => continue,
        };
        match metadata.filter(|metadata| !metadata.as_ref().is_ok_and(Metadata::is_dir)) {
            None if is_folder => folders.push(folder.join(name)),
            Some(metadata) if is_file => files.push(file(folder.join(name), metadata)),
            _ => {}
        }
    }
    Ok(folders)
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

fn file(path: PathBuf, metadata: io::Result<Metadata>) -> File {
    let stamp = match metadata {
        Ok(metadata) if metadata.is_file() => Ok(stamp(&metadata)),
        // Opening a pipe could block for ever.
        Ok(_) => Err("it is not a regular file".into()),
        Err(error) => Err(error.to_string()),
    };
    File { path, stamp }
}

/// Tools that keep a file's time, as `cp -p` and `rsync -t` do, can't keep its inode's.
fn stamp(metadata: &Metadata) -> Stamp {
    #[cfg(unix)]
    let inode = {
        use std::os::unix::fs::MetadataExt;
        (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
    };
    #[cfg(not(unix))]
    let inode = metadata.created().ok();
    Stamp::new(metadata.len(), (metadata.modified().ok(), inode))
}

pub(super) fn fetch(root: &Path, file: &File, listed: Stamp) -> Result<Bytes> {
    let read = || {
        let opened = fs::File::open(root.join(&file.path))?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(listed.size as usize)?;
        (&opened).take(listed.size).read_to_end(&mut bytes)?;
        io::Result::Ok((stamp(&opened.metadata()?) == listed).then_some(bytes))
    };
    match read() {
        Ok(Some(bytes)) => Ok(bytes.into()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(file.unreadable(error)),
        _ => Err(file.changed()),
    }
}

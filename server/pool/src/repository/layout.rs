//! The rules by which a list of files becomes models and versions.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use super::source::{File, Files, Source, TEXT_FILES, shown};
use crate::model_toml::FILE_NAME;
use crate::policy::VersionPolicy;
use crate::{Error, Result};

const TRITON_CONFIG: &str = "config.pbtxt";

/// Triton lets a model with external data be a folder of this name in its version's.
pub(super) const TRITON_FOLDER: &str = "model.onnx";

/// What a repository held at one moment.
#[derive(Debug, Default)]
pub(crate) struct Scan {
    /// By name and version. Each has a version.
    pub(crate) models: BTreeMap<String, BTreeMap<u64, Arc<Source>>>,
    /// What was passed over, and why.
    pub(crate) warnings: BTreeSet<String>,
}

/// The models among `files`, or `only` one. Beside them, in order of name, comes the model.toml of
/// each that has version folders.
pub(super) fn models(files: Vec<File>, only: Option<&str>) -> (Scan, Vec<(String, File)>) {
    named_models(files, only, |folder| folder.into())
}

/// As [`models`], for the files of one folder, which counts whatever its name.
pub(super) fn one_folder(files: Vec<File>) -> (Scan, Vec<(String, File)>) {
    named_models(files, None, made_valid)
}

fn named_models(
    mut files: Vec<File>,
    only: Option<&str>,
    name_of: fn(&str) -> String,
) -> (Scan, Vec<(String, File)>) {
    fn parent(file: &File) -> &OsStr {
        file.path.parent().map_or(OsStr::new(""), Path::as_os_str)
    }
    files.sort_by_cached_key(|file| (parent(file).to_owned(), file.path.as_os_str().to_owned()));
    let folders: BTreeMap<_, _> = (files.chunk_by(|a, b| parent(a) == parent(b)))
        .map(|files| (parent(&files[0]), Folder::new(files)))
        .collect();

    let (mut scan, mut policies) = (Scan::default(), BTreeMap::new());
    if files.iter().any(|file| file.path.ends_with(TRITON_CONFIG)) {
        scan.warnings.insert(format!(
            "{TRITON_CONFIG} is not read; \"Coming from Triton\" in docs/onnx.md maps its settings to ours"
        ));
    }
    for (path, folder) in &folders {
        let mut parts = Path::new(path).iter().map(OsStr::to_string_lossy);
        let Some(name) = parts.next() else {
            scan.add_loose(folder, only);
            continue;
        };
        let Some(mut files) = folder
            .choose_program()
            .map(|program| Ok(folder.files_of(program?)))
        else {
            continue;
        };

        let version = match parts.next() {
            None => Some(1),
            Some(version) => {
                let mut below = parts.skip_while(|part| part == TRITON_FOLDER);
                parse_version(&version).filter(|_| below.next().is_none())
            }
        };
        let Some(version) = version.filter(|_| only.is_none_or(|only| name == only)) else {
            continue;
        };
        let above = Some(Path::new(&*name)).filter(|&above| above != Path::new(path));
        let above = above.and_then(|above| folders.get(above.as_os_str()));
        let name = name_of(&name);
        if let (Some(above), Ok(files)) = (above, &mut files) {
            above.lend_text_files(files);
        }
        if let Some(shared) = above.and_then(|above| above.model_toml) {
            policies.insert(name.clone(), shared.clone());
            if let Ok(files) = &mut files {
                files.model_toml.get_or_insert_with(|| shared.clone());
            }
        }
        scan.add(&name, version, files);
    }
    (scan, policies.into_iter().collect())
}

/// `program` as the only model, if it is among `files`.
pub(super) fn one_model(program: &Path, files: &[File]) -> Scan {
    let mut scan = Scan::default();
    if let Some(program) = files.iter().find(|file| file.path == program) {
        let mut files = files.to_vec();
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let name = made_valid(&stem(program).to_string_lossy());
        scan.add_beside_others(&name, &Folder::new(&files), program);
    }
    scan
}

impl Scan {
    /// Leaves out the versions that `policy` doesn't serve. If it can't be read, none may load.
    pub(super) fn apply(&mut self, model: &str, policy: Result<VersionPolicy>) {
        let Some(versions) = self.models.get_mut(model) else {
            return;
        };
        match policy {
            Ok(policy) => policy.select(versions),
            Err(error) => {
                let fault = Arc::new(Source(Err(error)));
                versions
                    .values_mut()
                    .for_each(|source| *source = fault.clone());
            }
        }
        if versions.is_empty() {
            self.models.remove(model);
            self.warnings.insert(format!(
                "skipped {model}: it has none of the versions in its {FILE_NAME}"
            ));
        }
    }

    fn add_loose(&mut self, folder: &Folder<'_>, only: Option<&str>) {
        let is_pte = |file: &&&File| has_extension(&file.path, "pte");
        let ptes: HashSet<_> = folder
            .programs
            .iter()
            .filter(is_pte)
            .map(|file| stem(file))
            .collect();
        for program in &folder.programs {
            let is_shadowed = !is_pte(&program) && ptes.contains(stem(program));
            if !is_shadowed && only.is_none_or(|only| stem(program) == only) {
                self.add_beside_others(&stem(program).to_string_lossy(), folder, program);
            }
        }
    }

    fn add_beside_others(&mut self, name: &str, folder: &Folder<'_>, program: &File) {
        let files = folder.files_of(program);
        let is_claimed = files.model_toml.is_some() || folder.stems.contains(OsStr::new("model"));
        if folder.model_toml.is_some() && !is_claimed {
            let advice = "it is beside several programs; give its program a folder of its own";
            self.warnings
                .insert(format!("ignored {FILE_NAME}: {advice}"));
        }
        self.add(name, 1, Ok(files));
    }

    fn add(&mut self, name: &str, version: u64, mut files: Result<Files>) {
        if !is_name(name) {
            let rule = "a name may hold only letters, digits, '.', '_' and '-'";
            self.warnings.insert(format!("skipped {name:?}: {rule}"));
            return;
        }

        let versions = self.models.entry(name.into()).or_default();
        if let Ok(second) = &files
            && let Some(first) = versions.get(&version)
        {
            files = first.files().and_then(|first| {
                let (first, second) = (shown(&first.program.path), shown(&second.program.path));
                Err(Error::damaged(format!(
                    "{first} and {second} are the same version; remove one"
                )))
            });
        }
        versions.insert(version, Arc::new(Source(files)));
    }
}

/// One folder's files, by role.
struct Folder<'a> {
    programs: Vec<&'a File>,
    /// Of the programs.
    stems: HashSet<&'a OsStr>,
    data: Vec<&'a File>,
    model_toml: Option<&'a File>,
    text: [Option<&'a File>; 3],
}

impl<'a> Folder<'a> {
    fn new(files: &'a [File]) -> Self {
        let programs: Vec<_> = files.iter().filter(|file| is_program(&file.path)).collect();
        Self {
            stems: programs.iter().map(|file| stem(file)).collect(),
            programs,
            data: files
                .iter()
                .filter(|file| has_extension(&file.path, "ptd") || is_onnx_data(&file.path))
                .collect(),
            model_toml: files.iter().find(|file| file.path.ends_with(FILE_NAME)),
            text: TEXT_FILES.map(|name| files.iter().find(|file| file.path.ends_with(name))),
        }
    }

    /// Among several programs, `model.*` wins, and then a .pte over an .onnx.
    fn choose_program(&self) -> Option<Result<&'a File>> {
        let rank = |file: &File| (stem(file) == "model", has_extension(&file.path, "pte"));
        let best = self.programs.iter().map(|file| rank(file)).max()?;
        let mut programs = self.programs.iter().filter(|file| rank(file) == best);
        Some(match (programs.next()?, programs.next()) {
            (program, None) => Ok(program),
            (first, Some(second)) => Err(Error::damaged(format!(
                "its folder holds both {} and {}; name the one to serve model.{}",
                shown(&first.path),
                shown(&second.path),
                if is_onnx(&first.path) { "onnx" } else { "pte" }
            ))),
        })
    }

    fn files_of(&self, program: &File) -> Files {
        let is_anothers = |name: &OsStr| name != stem(program) && self.stems.contains(name);
        let is_own = |file: &&&File| match (is_onnx(&program.path), is_onnx_data(&file.path)) {
            (true, true) => !is_anothers(onnx_data_stem(file)),
            (false, false) => !is_anothers(stem(file)),
            _ => false,
        };
        let data = self.data.iter().filter(is_own);
        let owns_folder =
            stem(program) == "model" || !self.stems.iter().any(|name| is_anothers(name));
        let mut files = Files {
            program: program.clone(),
            data: data.copied().cloned().collect(),
            model_toml: self.model_toml.filter(|_| owns_folder).cloned(),
            text: Default::default(),
        };
        self.lend_text_files(&mut files);
        files
    }

    /// Gives a .pte those that it lacks. A folder's programs may well be exports of one model.
    fn lend_text_files(&self, files: &mut Files) {
        if !is_onnx(&files.program.path) {
            for (own, lent) in files.text.iter_mut().zip(self.text) {
                *own = own.take().or(lent.cloned());
            }
        }
    }
}

/// Reads a version as folders and requests spell it: digits only.
pub fn parse_version(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

pub(super) fn is_model_file(path: &Path) -> bool {
    let is_data = has_extension(path, "ptd") || is_onnx_data(path);
    let mut names = TEXT_FILES.iter().chain([&FILE_NAME, &TRITON_CONFIG]);
    is_program(path) || is_data || names.any(|name| path.ends_with(name))
}

pub(super) fn is_onnx(path: &Path) -> bool {
    has_extension(path, "onnx")
}

/// External data may have any name. Files with the usual ones are watched for changes.
fn is_onnx_data(path: &Path) -> bool {
    let extension = path.extension().and_then(OsStr::to_str);
    extension.is_some_and(|end| end == "data" || end.starts_with("onnx_data"))
}

/// `NAME`, of `NAME.data`, `NAME.onnx.data` or `NAME.onnx_data*`.
fn onnx_data_stem(file: &File) -> &OsStr {
    match Path::new(stem(file)) {
        inner if is_onnx(inner) => inner.file_stem().unwrap_or_default(),
        inner => inner.as_os_str(),
    }
}

/// Whether `program` will read one of its data files, as far as their names tell.
pub(super) fn is_read_by(program: &File, data: &File) -> bool {
    !is_onnx(&program.path) || onnx_data_stem(data) == stem(program)
}

fn is_name(name: &str) -> bool {
    name.chars().all(is_name_character)
}

fn made_valid(name: &str) -> String {
    name.replace(|c| !is_name_character(c), "_")
}

fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '.' | '_' | '-')
}

fn is_program(path: &Path) -> bool {
    has_extension(path, "pte") || is_onnx(path)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    let extension = path.extension();
    extension.is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn stem(file: &File) -> &OsStr {
    file.path.file_stem().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::source::Stamp;
    use super::*;

    #[test]
    fn each_onnx_program_watches_its_own_data_and_what_is_nobodys() {
        let names = [
            "model.onnx",
            "model.onnx.data",
            "model.int8.onnx",
            "model.int8.onnx_data_1",
            "model.int8.data",
            "weights.data",
        ];
        let files = names.map(|name| File {
            path: name.into(),
            stamp: Ok(Stamp::new(1, ())),
        });
        let watched = |program| Folder::new(&files).files_of(&files[program]).data;
        assert_eq!(watched(0), [1, 5].map(|i| files[i].clone()));
        assert_eq!(watched(2), files[3..]);
    }
}

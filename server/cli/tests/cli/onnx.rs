//! ONNX files in a repository.

use std::fs;
use std::path::Path;

use crate::corpus::CORPUS;
use crate::fixture::Case;
use crate::process::{Server, assert_has, pteron};

fn copy(case: &str, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(CORPUS.join("onnx").join(case)).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}

#[tokio::test]
async fn a_triton_repository_is_served_as_it_stands() {
    let root = tempfile::tempdir().unwrap();
    let models = [("mlp", "1"), ("external-cnn", "3/model.onnx")];
    for (name, version) in models {
        copy(name, &root.path().join(name).join(version));
        fs::write(
            root.path().join(name).join("config.pbtxt"),
            "max_batch_size: 8",
        )
        .unwrap();
    }

    let server = Server::start(&[root.path().to_str().unwrap()]);
    assert_eq!(server.log.matches("config.pbtxt is not read").count(), 1);
    for (name, _) in models {
        let call = &Case::open(&CORPUS.join("onnx").join(name)).calls[0];
        let mut request = crate::process::v2_request(name, &call.inputs);
        request.inputs[0].name = "inputs_0".into();
        call.check(&server.v2(request).await.unwrap());
    }
}

#[test]
fn inspect_shows_the_files_names_and_the_bounds_of_model_toml() {
    let root = tempfile::tempdir().unwrap();
    copy("dynamic-text", root.path());
    fs::write(root.path().join("model.toml"), "[bounds]\nlength = 16").unwrap();

    let shown = pteron(&["inspect", root.path().join("model.onnx").to_str().unwrap()]).unwrap();
    assert_has(&shown, "inputs_0: int64[?, <=16]");
    assert_has(&shown, "log_softmax: float32[?, 4]");
}

#[cfg(unix)]
#[test]
fn a_link_may_lead_to_the_models_own_store_and_nowhere_else() {
    let root = tempfile::tempdir().unwrap();
    let [store, folder] = ["store", "folder"].map(|name| root.path().join(name));
    copy("external-cnn", &store);
    copy("external-cnn", &folder);
    let link = |name| {
        fs::remove_file(folder.join(name)).unwrap();
        std::os::unix::fs::symlink(store.join(name), folder.join(name)).unwrap();
        pteron(&["inspect", folder.join("model.onnx").to_str().unwrap()])
    };
    assert_has(
        &link("model.onnx.data").unwrap_err(),
        "leaves the model's folder",
    );
    link("model.onnx").unwrap();
}

#[cfg(unix)]
#[test]
fn a_link_may_not_lead_to_a_hidden_file() {
    let root = tempfile::tempdir().unwrap();
    copy("external-cnn", root.path());
    let [model, data, hidden] =
        ["model.onnx", "model.onnx.data", ".hidden"].map(|name| root.path().join(name));
    fs::rename(&data, &hidden).unwrap();
    std::os::unix::fs::symlink(hidden, data).unwrap();
    let refusal = pteron(&["inspect", model.to_str().unwrap()]).unwrap_err();
    assert_has(&refusal, "a hidden file");
}

#[test]
fn data_that_a_model_does_not_name_takes_no_memory() {
    let root = tempfile::tempdir().unwrap();
    copy("external-cnn", root.path());
    let sparse = fs::File::create(root.path().join("training.data")).unwrap();
    sparse.set_len(1 << 40).unwrap();
    pteron(&["inspect", root.path().join("model.onnx").to_str().unwrap()]).unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn a_loose_model_reads_no_other_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let [other, nested] = ["other", "nested"].map(|name| root.path().join(name));
    copy("external-cnn", &other);
    let file = fs::read(other.join("model.onnx")).unwrap();
    let naming = |location: &[u8; 15]| {
        let mut file = file.clone();
        while let Some(at) = file.windows(15).position(|x| x == b"model.onnx.data") {
            file[at..at + 15].copy_from_slice(location);
        }
        file
    };
    fs::create_dir_all(nested.join("other")).unwrap();
    for folder in [&other, &nested.join("other")] {
        fs::copy(other.join("model.onnx.data"), folder.join("weights.1")).unwrap();
    }
    fs::write(nested.join("model.onnx"), naming(b"other/weights.1")).unwrap();
    fs::write(root.path().join("path.onnx"), naming(b"other/weights.1")).unwrap();
    fs::write(root.path().join("link.onnx"), naming(b"link.onnx_data1")).unwrap();
    std::os::unix::fs::symlink("other/weights.1", root.path().join("link.onnx_data1")).unwrap();

    let server = Server::start(&[root.path().to_str().unwrap()]);
    let call = &Case::open(&other).calls[0];
    let infer = |name| {
        let mut request = crate::process::v2_request(name, &call.inputs);
        request.inputs[0].name = "inputs_0".into();
        server.v2(request)
    };
    call.check(&infer("nested").await.unwrap());
    for (name, reason) in [("path", "is not beside it"), ("link", "it is a link")] {
        assert_has(&infer(name).await.unwrap_err().to_string(), reason);
    }
}

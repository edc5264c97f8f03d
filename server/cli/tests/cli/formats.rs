//! The files and JSON that `pteron run` reads and writes.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{calls, program, read_tensor};
use crate::process::{assert_has, pteron};

const ZEROS: &str = "[[0, 0, 0], [0, 0, 0]]";

fn file(folder: &TempDir, name: &str, bytes: &[u8]) -> String {
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    path.to_str().unwrap().into()
}

/// A .npy file as NumPy lays it out.
fn npy(descr: &str, fortran: &str, shape: &str, data: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}");
    let header = format!("{header:117}\n");
    [
        b"\x93NUMPY\x01\x00\x76\x00",
        header.as_bytes(),
        &Vec::from_iter(data),
    ]
    .concat()
}

fn run(model: &str, args: &[&str]) -> Result<Value, String> {
    let printed = pteron(&[&["run", &program(model), "--json"], args].concat())?;
    Ok(serde_json::from_str(&printed).unwrap())
}

#[test]
fn every_spelling_of_a_tensor_reads_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let (rows, columns) = ([1f32, 2., 3., 4., 5., 6.], [1f32, 4., 2., 5., 3., 6.]);
    let npy = |descr, fortran, bytes: [[u8; 4]; 6]| npy(descr, fortran, "(2, 3)", bytes.concat());

    for input in [
        "[[1, 2.0, 3e0], [4, 5, 6]]".into(),
        r#"{"shape": [2, 3], "data": [1, 2, 3, 4, 5, 6]}"#.into(),
        r#"{"input_1": {"dtype": "float32", "data": [[1, 2, 3], [4, 5, 6]]}}"#.into(),
        file(
            &folder,
            "a=b.JSON",
            b"\xef\xbb\xbf[[1, 2, 3],\r\n [4, 5, 6],\r\n]\r\n",
        ),
        file(
            &folder,
            "c.npy",
            &npy("<f4", "False", rows.map(f32::to_le_bytes)),
        ),
        file(
            &folder,
            "big.npy",
            &npy(">f4", "False", rows.map(f32::to_be_bytes)),
        ),
        file(
            &folder,
            "fortran.npy",
            &npy("<f4", "True", columns.map(f32::to_le_bytes)),
        ),
    ] {
        assert_eq!(
            run("add", &[&input, ZEROS]).unwrap(),
            json!({"output_0": {"dtype": "float32", "shape": [2, 3], "data": rows}}),
            "{input}"
        );
    }
}

#[test]
fn what_is_saved_reads_back_with_its_nan_and_infinities() {
    let folder = tempfile::tempdir().unwrap();
    for (input, zeros, data) in [
        (
            "[[NaN, Infinity, -Infinity], [0.1, 1e-45, 3]]",
            ZEROS,
            json!(["NaN", "Infinity", "-Infinity", 0.1f32, 1e-45f32, 3.0]),
        ),
        ("[[], []]", "[[], []]", json!([])),
    ] {
        for name in ["out.npy", "out.safetensors", "out.json"] {
            let saved = file(&folder, name, b"");
            let first = run("add", &[input, zeros, "--output", &saved]).unwrap();
            let expected: Value = serde_json::from_str(&data.to_string()).unwrap();
            assert_eq!(first["output_0"]["data"], expected);
            assert_eq!(run("add", &[&format!("input_0={saved}"), zeros]), Ok(first));
        }
    }
}

#[test]
fn every_dtype_survives_safetensors_and_json_at_its_extremes() {
    let folder = tempfile::tempdir().unwrap();
    let call = calls("dtypes").remove(0);
    let (stored, as_json) = (
        file(&folder, "out.safetensors", b""),
        file(&folder, "in.json", b""),
    );

    // The program transposes most of its inputs, so its printed outputs give its inputs back.
    let views = call.inputs.iter().enumerate().map(|(position, value)| {
        let tensor = value.to_tensor().unwrap();
        let names = crate::fixture::DTYPES
            .iter()
            .find(|names| names.0 == tensor.dtype());
        let dtype = serde_json::from_value(json!(names.unwrap().1)).unwrap();
        let view = safetensors::tensor::TensorView::new(dtype, vec![2, 3], tensor.bytes());
        (format!("input_{position}"), view.unwrap())
    });
    let inputs = file(
        &folder,
        "in.safetensors",
        &safetensors::serialize(views, None).unwrap(),
    );
    let printed = run("dtypes", &[&inputs]).unwrap();
    let rows = |position: usize| {
        let x = &printed[format!("output_{position}")]["data"];
        let rows = match call.outputs[position].to_tensor().unwrap().shape() {
            [3, 2] => json!([[x[0], x[2], x[4]], [x[1], x[3], x[5]]]),
            _ => json!([[x[0], x[1], x[2]], [x[3], x[4], x[5]]]),
        };
        (format!("input_{position}"), rows)
    };
    std::fs::write(
        &as_json,
        Value::from_iter((0..call.inputs.len()).map(rows)).to_string(),
    )
    .unwrap();

    for inputs in [inputs, as_json] {
        run("dtypes", &[&inputs, "-o", &stored]).unwrap();
        let output = |position| read_tensor(stored.as_ref(), &format!("output_{position}"));
        call.check(&(0..call.outputs.len()).map(output).collect::<Vec<_>>());
    }
}

#[test]
fn an_input_that_cannot_be_read_exactly_is_refused_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    for (model, input, part) in [
        (
            "add",
            "[[1, 2], [3]]".into(),
            "at index [1]: found an array of 1, but the first row is an array of 2",
        ),
        (
            "add",
            "[[1, null]]".into(),
            "at index [0, 1]: null doesn't fit in float32",
        ),
        (
            "add",
            "[[\"1,5\"]]".into(),
            "the string \"1,5\" doesn't fit",
        ),
        ("add", "[[1e39]]".into(), "1e39 doesn't fit in float32"),
        (
            "bert-portable",
            "[[1.5]]".into(),
            "1.5 doesn't fit in int64",
        ),
        (
            "bert-portable",
            "[[9223372036854775808]]".into(),
            "doesn't fit in int64",
        ),
        (
            "add",
            r#"{"shape": [2, 2], "data": [1]}"#.into(),
            "doesn't fill the shape [2, 2]",
        ),
        (
            "add",
            r#"{"input_0": [[1]], "input_0": [[2]]}"#.into(),
            "input_0 is given twice",
        ),
        ("add", r#"{"x": [[1]]}"#.into(), "there is no input \"x\""),
        ("add", "[".repeat(50_000), "nesting is past the limit of 64"),
        ("add", "absent.npy".into(), "\"absent.npy\": "),
        (
            "add",
            file(&folder, "cat.jpg", b""),
            "must end in .npy, .safetensors or .json",
        ),
        (
            "add",
            file(&folder, "wide.json", b"\xff\xfe[\0]\0"),
            "save it as UTF-8",
        ),
        (
            "add",
            file(&folder, "junk.safetensors", b"junk"),
            "not a .safetensors file",
        ),
        (
            "add",
            file(&folder, "cut.npy", &npy("<f4", "False", "(1, 2)", [0; 7])),
            "has 7 bytes",
        ),
        (
            "add",
            file(
                &folder,
                "complex.npy",
                &npy("<c8", "False", "(1, 1)", [0; 8]),
            ),
            "it holds <c8",
        ),
        (
            "add",
            file(
                &folder,
                "double.npy",
                &npy("<f8", "False", "(1, 1)", [0; 8]),
            ),
            "float64",
        ),
    ] {
        assert_has(&run(model, &[&input, "[[1]]"]).unwrap_err(), part);
    }

    assert_has(&run("add", &[ZEROS]).unwrap_err(), "input_1 is missing");
    assert_has(
        &run("add", &[ZEROS; 3]).unwrap_err(),
        "the inputs don't add up",
    );
    let saved = file(&folder, "out.npy", b"");
    assert_has(
        &run("scalars", &[ZEROS, "-o", &saved]).unwrap_err(),
        "use .safetensors",
    );
}

use super::*;

#[tokio::test]
async fn every_layout_is_found_and_the_highest_version_is_the_default() {
    let folder = Folder::with(&[
        ("loose.pte", "fake scale=2"),
        ("loose.onnx", ""),
        ("v1.5_a-b/model.pte", "fake scale=3"),
        ("v1.5_a-b/other.pte", ""),
        ("odd/Export (1).PTE", "fake scale=4"),
        ("odd/._Export (1).PTE", ""),
        ("versioned/9/model.pte", "fake scale=9"),
        ("versioned/10/model.pte", "fake scale=10"),
        ("versioned/11/notes.txt", ""),
        ("versioned/old/model.pte", ""),
        (".hidden/model.pte", ""),
        ("bad name.pte", ""),
        ("docs/README.md", ""),
    ]);
    let pool = folder.pool().await;

    let found: Vec<_> = pool
        .models()
        .iter()
        .map(|m| format!("{}/{}", m.name, m.version))
        .collect();
    assert_eq!(
        found,
        [
            "loose/1",
            "odd/1",
            "v1.5_a-b/1",
            "versioned/9",
            "versioned/10"
        ]
    );
    for (name, answer) in [
        ("loose", 2.0),
        ("v1.5_a-b", 3.0),
        ("odd", 4.0),
        ("versioned", 10.0),
    ] {
        assert_eq!(call(&pool, name, 1.0).await, Ok(answer));
    }

    let version = |number| Target {
        version: Some(number),
        ..model("versioned")
    };
    assert_eq!(call_with(&pool, version(9), vec![1.0]).await, Ok(9.0));
    let missing = call_with(&pool, version(11), vec![1.0]).await;
    assert_refused(
        missing,
        Reason::ModelNotFound,
        "versioned: there is no version 11; choose from [9, 10]",
    );
    assert_refused(
        call(&pool, "../loose", 1.0).await,
        Reason::ModelNotFound,
        "the server has: loose, odd",
    );
}

#[cfg(unix)]
#[tokio::test]
async fn links_are_followed_and_a_broken_one_says_so() {
    let elsewhere = Folder::with(&[("real/model.pte", "fake scale=5")]);
    let folder = Folder::with(&[]);
    for (target, link) in [
        ("real", "a"),
        ("real/model.pte", "b.pte"),
        ("gone", "c.pte"),
    ] {
        std::os::unix::fs::symlink(elsewhere.path(target), folder.path(link)).unwrap();
    }
    let pool = folder.pool().await;

    assert_eq!(call(&pool, "a", 1.0).await, Ok(5.0));
    assert_eq!(call(&pool, "b", 1.0).await, Ok(5.0));
    assert_refused(
        call(&pool, "c", 1.0).await,
        Reason::DamagedModel,
        "cannot read c.pte",
    );
}

#[tokio::test]
async fn one_file_is_a_repository() {
    let folder = Folder::with(&[("my net.pte", "fake scale=2"), ("other.pte", "")]);
    let repository = Repository::open(&folder.path("my net.pte")).unwrap();
    let pool = Pool::open(repository, fake::engine(), PoolOptions::default())
        .await
        .unwrap();
    assert_eq!(call(&pool, "my_net", 4.0).await, Ok(8.0));
    assert!(!pool.has_model("other"));
}

#[tokio::test]
async fn a_program_gets_the_data_files_that_are_not_named_after_another() {
    let files = ["a.pte", "a.ptd", "b.pte", "base.ptd", "c/model.pte"];
    let folder = Folder::with(&files.map(|name| (name, "fake")));
    let pool = folder.pool().await;
    folder.write("c/late.ptd", "");

    for (name, data_files) in [("a", 2.0), ("b", 1.0), ("c", 1.0)] {
        assert_eq!(call(&pool, name, 1.0).await, Ok(data_files));
    }
}

#[tokio::test]
async fn an_ambiguous_model_is_refused_until_it_is_settled() {
    let files = [
        "twice.pte",
        "twice/1/model.pte",
        "two/a.pte",
        "two/b.pte",
        "foreign.onnx",
    ];
    let folder = Folder::with(&files.map(|name| (name, "fake scale=2")));
    let pool = folder.pool().await;

    assert_refused(
        call(&pool, "twice", 1.0).await,
        Reason::DamagedModel,
        "twice.pte and twice/1/model.pte",
    );
    assert_refused(
        call(&pool, "two", 1.0).await,
        Reason::DamagedModel,
        "both two/a.pte and two/b.pte",
    );
    assert_refused(
        call(&pool, "foreign", 1.0).await,
        Reason::Unsupported,
        "ONNX",
    );

    for (name, surplus) in [("twice", "twice.pte"), ("two", "two/b.pte")] {
        std::fs::remove_file(folder.path(surplus)).unwrap();
        assert_eq!(call(&pool, name, 1.0).await, Ok(2.0));
    }
}

#[tokio::test]
async fn model_toml_lies_beside_the_program_or_above_its_versions() {
    let folder = Folder::with(&[
        ("m/model.toml", "\u{feff}inputs = ['shared']\r\n"),
        ("m/1/model.pte", "fake"),
        ("m/2/model.pte", "fake"),
        ("m/2/model.toml", "inputs = ['own']"),
    ]);
    let pool = folder.pool().await;

    for (version, alias) in [(1, "shared"), (2, "own")] {
        let (_, description) = pool.describe("m", Some(version)).await.unwrap();
        let input = &description.methods[0].inputs[0];
        assert!(input.is_called(alias) && input.is_called("input_0"));
    }
}

#[tokio::test]
async fn a_wrong_model_toml_fails_its_model_and_names_the_fault() {
    for (text, fault) in [
        (
            "inputs = []\nlables = []",
            "m: model.toml: line 2: unknown field `lables`",
        ),
        ("inputs = 'x'", "line 1: invalid type"),
        (
            "inputs = ['x', 'y']",
            "inputs has 2 names, but the method has only 1",
        ),
        ("outputs = ['']", "is empty"),
        ("max_batch = 0", "max_batch must be from 1 to 1024"),
        ("versions = 'latest'", "expected versions such as [1, 3]"),
        (
            "device = 'cpu'\nprefer_device = 'cpu'",
            "either device or prefer_device",
        ),
        (
            "labels = ['a', 'b']",
            "2 labels need an output_0 whose last axis is 2",
        ),
    ] {
        let folder = Folder::with(&[("m/model.pte", "fake"), ("m/model.toml", text)]);
        assert_refused(
            call(&*folder.pool().await, "m", 1.0).await,
            Reason::DamagedModel,
            fault,
        );
    }
}

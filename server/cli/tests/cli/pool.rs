//! The pool with the real engine.

use pteron_client::{EValue, ErrorKind};

use crate::fixture::{calls, fixtures, in_project, program};
use crate::process::{Server, assert_has, pteron};

#[tokio::test]
async fn status_shows_what_is_where_and_why() {
    let devices = [
        "--device",
        "sim:0,memory=1KiB",
        "--device",
        "cpu,memory=64MiB",
    ];
    let server = Server::start(&[&[&*fixtures(), "--load", "lazy"], &devices[..]].concat());
    server
        .replay("resnet-xnnpack", &calls("resnet-xnnpack")[0])
        .await;
    let client = server.client().await;
    client.module("unsupported").load().await.unwrap_err();
    let _session = client.module("resnet-xnnpack").session().await.unwrap();

    let status = |args: &[&str]| {
        let text = pteron(&[&["status", "--server", &server.url], args].concat())?;
        Ok::<_, String>(text.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let all = status(&[]).unwrap();
    for part in [
        "sim:0 100 0 B 1.0 KiB - 0 (0 B) 0 (0 B) simulated on the CPU",
        "add 1 (default) unloaded",
        "resnet-xnnpack 1 (default) ready 0 cpu cache ",
        "KiB, weights ",
        "PROBLEM unsupported 1 the program needs",
        "SESSION OF VERSION DEVICE STATE IDLE resnet-xnnpack 1 cpu 0 B",
    ] {
        assert_has(&all, part);
    }
    assert!(!all.contains("LEAKED"));

    let one = status(&["resnet-xnnpack", "--plan"]).unwrap();
    for part in [
        "cpu cpu chosen: it had room",
        "cpu sim:0 too full: no room could be made",
        "plan of forward:",
    ] {
        assert_has(&one, part);
    }
    assert_has(&status(&["resnet"]).unwrap_err(), "no model \"resnet\"");
}

#[test]
fn run_prints_a_profile_on_request() {
    let server = Server::start(&[]);
    let (file, sample) = (
        in_project("models/digits/model.pte"),
        in_project("models/digits/sample.json"),
    );
    for model in [&[&*file][..], &["digits", "--server", &server.url]] {
        let mut command = std::process::Command::new(crate::process::BINARY);
        let output = command
            .arg("run")
            .args(model)
            .args([&sample, "--profile"])
            .output()
            .unwrap();
        let profile = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.success() && profile.starts_with("TIME"),
            "{profile}"
        );
        assert_has(&profile, "[1, 10]");
    }
}

#[tokio::test]
async fn batched_answers_equal_the_recorded_ones() {
    let server = Server::of_fixtures();
    let (client, mut largest) = (server.client().await, 0);
    for name in [
        "bert-xnnpack",
        "resnet-portable",
        "vit-xnnpack",
        "methods",
        "scalars",
    ] {
        let mut callers = tokio::task::JoinSet::new();
        for call in (0..12).flat_map(|_| calls(name)) {
            let module = client.module(name);
            callers.spawn(async move {
                let reply = module
                    .execute(&call.method, call.inputs.clone())
                    .await
                    .unwrap();
                call.check_values(&reply.outputs);
                reply.batch_size
            });
        }
        largest = callers.join_all().await.into_iter().fold(largest, u32::max);
    }
    assert!(largest > 1);
}

#[cfg(target_os = "linux")]
fn entries(server: &Server, folder: &str) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(format!("/proc/{}/{folder}", server.child.id()));
    entries
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn after_200_unloads_and_200_failed_loads_memory_threads_and_descriptors_are_level() {
    let folder = tempfile::tempdir().unwrap();
    // The padding makes a file that is kept by mistake stand out.
    let mut good = std::fs::read(program("dtypes")).unwrap();
    good.resize(1 << 20, 0);
    std::fs::write(folder.path().join("good.pte"), &good).unwrap();
    let server = Server::start(&[
        folder.path().to_str().unwrap(),
        "--poll",
        "0",
        "--threads",
        "1",
    ]);
    let (client, inputs): (_, Vec<EValue>) =
        (server.client().await, calls("dtypes").remove(0).inputs);

    let mut levels = Vec::new();
    for cycles in [20, 200] {
        for cycle in 0..cycles {
            client.module("good").forward(inputs.clone()).await.unwrap();
            client.module("good").unload().await.unwrap();
            std::fs::write(folder.path().join("bad.pte"), vec![7; (1 << 20) + cycle]).unwrap();
            assert_eq!(
                client.module("bad").load().await.unwrap_err().kind(),
                ErrorKind::DamagedModel
            );
        }
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"));
        let kib: usize = line.unwrap().trim_end_matches("kB").trim().parse().unwrap();
        levels.push((
            kib,
            entries(&server, "task").len(),
            entries(&server, "fd").len(),
        ));
    }

    // Threads for blocking work come and go, a few at a time.
    let (first, last) = (levels[0], levels[1]);
    assert!(
        last.0 < first.0 + 4096 && last.1 <= first.1 + 3 && last.2 <= first.2,
        "{levels:?}"
    );
    let status = client.status().await.unwrap();
    assert!(
        status.leaks.is_empty() && status.devices[0].memory.keys().eq(["arena"]),
        "{status:?}"
    );
    assert_eq!(
        server.metric("pteron_model_loads_total{model=\"bad\""),
        220.0
    );
}

#[cfg(target_os = "linux")]
#[test]
fn threads_follow_the_cores_that_the_process_may_use() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let core = allowed.unwrap().trim().split([',', '-']).next().unwrap();

    let compute_threads = |flags: &[&str]| {
        let mut command = std::process::Command::new("taskset");
        let server = Server::spawn(
            command
                .args(["-c", core, crate::process::BINARY, "serve"])
                .args(flags),
        );
        let names = entries(&server, "task")
            .into_iter()
            .filter_map(|task| std::fs::read_to_string(task.join("comm")).ok());
        names
            .filter(|name| !["io", "pteron"].contains(&name.trim()))
            .count()
    };
    // Three threads are three lanes, and the two workers that a lone one takes.
    assert_eq!(
        [compute_threads(&[]), compute_threads(&["--threads", "3"])],
        [1, 5]
    );
}

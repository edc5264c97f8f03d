use std::time::Duration;

use pteron_service::{Config, Load};

type Pairs<'a> = &'a [(&'static str, &'a str)];

fn load(file: &str, variables: Pairs, flags: Pairs) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pteron.toml");
    std::fs::write(&path, file).unwrap();

    let variables = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()));
    let flags = flags.iter().map(|&(key, value)| (key, value.into()));
    Config::load(Some(&path), variables, flags).map_err(|error| error.to_string())
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let config = load(
        "\u{feff}threads = 1\r\nmax_queue = 1\r\nload = 'lazy'\r\ndevice = ['cpu', 'sim:0']\r\n",
        &[
            ("PTERON_THREADS", "2"),
            ("PTERON_MAX_QUEUE", "2"),
            ("PTERON_LOAD", ""),
        ],
        &[("threads", "3"), ("device", "cpu,memory=1GiB")],
    )
    .unwrap();
    assert_eq!(
        (config.threads, config.max_queue, config.load),
        (3, 2, Load::Lazy)
    );
    assert_eq!(config.device, ["cpu,memory=1GiB".parse().unwrap()]);
}

#[test]
fn every_setting_reads_the_same_from_a_file_and_a_variable() {
    let settings = [
        ("PTERON_REPOSITORY", "models"),
        ("PTERON_GRPC", "[::1]:1"),
        ("PTERON_HTTP", "0.0.0.0:2"),
        ("PTERON_LOAD", "lazy"),
        ("PTERON_DEVICE", "cpu,memory=50%; sim:1"),
        ("PTERON_THREADS", "777"),
        ("PTERON_MAX_QUEUE", "4"),
        ("PTERON_MAX_MESSAGE_SIZE", "5 MiB"),
        ("PTERON_DRAIN_DELAY", "600ms"),
        ("PTERON_DRAIN_TIMEOUT", "7m"),
        ("PTERON_LOG", "warn"),
    ];
    let line = |(name, value): (&str, &str)| format!("{} = '{value}'\n", name[7..].to_lowercase());

    let config = load("", &settings, &[]).unwrap();
    assert_eq!(
        config,
        load(&settings.map(line).concat(), &[], &[]).unwrap()
    );
    assert_eq!(
        (config.max_message_size.get(), config.device.len()),
        (5 << 20, 2)
    );
    assert_eq!(config.drain_timeout, Duration::from_secs(420));
}

#[test]
fn a_fault_names_its_key() {
    for (file, fault) in [
        ("thread = 2", "pteron.toml: unknown field `thread`"),
        ("[server]\nthreads = 2", "unknown field `server`"),
        ("threads = 1.5", "for key `threads`"),
        ("threads = true", "for key `threads`"),
        ("grpc = 8001", "expected HOST:PORT"),
        ("device = []", "for key `device`"),
        (
            "device = ['cpu,mem=1']",
            "\"mem\" is neither memory nor priority",
        ),
        ("max_message_size = 128", "from 1KiB to 2GiB"),
        ("drain_timeout = 30", "for key `drain_timeout`"),
        ("log = ''", "for key `log`"),
        ("load = lazy", "line 1"),
    ] {
        let error = load(file, &[], &[]).unwrap_err();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn the_variables_of_a_kubernetes_service_pass_unremarked_but_a_typo_does_not() {
    let variables = [
        ("PTERON_PORT", "tcp://192.0.2.1:8001"),
        ("PTERON_PORT_8001_TCP_ADDR", "192.0.2.1"),
        ("PTERON_SERVICE_HOST", "192.0.2.1"),
        ("PTERON_SERVICE_PORT_GRPC", "8001"),
        ("PTERON_GRPC_PORT", "tcp://192.0.2.2:8001"),
        ("PTERON_THREDS", "2"),
        ("THREADS", "2"),
    ];
    let expected = Config {
        unknown_variables: vec!["PTERON_THREDS".into()],
        ..Config::default()
    };
    assert_eq!(load("", &variables, &[]), Ok(expected));
}

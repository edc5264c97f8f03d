//! Generation through the server.

use pteron_client::{GenerateOptions, Prompt};

use super::Machine;
use crate::client_text::greedy;
use crate::fixture::in_project;

#[tokio::test]
#[ignore = "needs the stand-in"]
async fn a_gpu_generates_what_transformers_does_and_the_host_keeps_the_tokenizer() {
    let (machine, case) = (Machine::new(), &greedy()[5]);
    let server = machine.serve_from(&in_project("tests/text_models"), &["--device", "cuda"]);
    let llama = server.client().await.module("f32");
    let options = GenerateOptions::new().with_max_new_tokens(64);
    let generation = llama.generate(Prompt::text(&case.prompt), &options).await;
    let answer = generation.unwrap().finish().await.unwrap();
    assert_eq!((&answer.text, &*answer.device), (&case.text, "cuda:0"));

    let used = |device, kind| {
        server.metric(&format!(
            r#"pteron_device_memory_used_bytes{{device="{device}",kind="{kind}"}}"#
        ))
    };
    assert!(used("cpu", "weights") > 0.0 && used("cuda:0", "state") == 0.0);
    llama.unload().await.unwrap();
    let began = std::time::Instant::now();
    while used("cpu", "weights") + used("cuda:0", "weights") > 0.0 {
        assert!(began.elapsed().as_secs() < 30, "its memory was never freed");
    }
}

//! Has a language model answer a question. Serve one, and then:
//!
//!     cargo run --example chat URL MODEL QUESTION

use std::io::Write;

use pteron_client::{ChatMessage, Client, GenerateOptions};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, model, question] = &arguments[..] else {
        return Err("usage: chat URL MODEL QUESTION".into());
    };
    let llama = Client::connect(url).await?.module(model);

    let options = GenerateOptions::new().with_max_new_tokens(64);
    let question = ChatMessage::user(question);
    let mut answer = llama.generate(question, &options).await?;
    while let Some(chunk) = answer.next().await {
        print!("{}", chunk?.text);
        std::io::stdout().flush()?;
    }
    println!("\n{} tokens", answer.finish().await?.generated_tokens);
    Ok(())
}

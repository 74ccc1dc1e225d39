//! A counter service that announces each change on a topic, with callers and a watcher. They are
//! tasks of one runtime here, and would be the same in separate programs.
//!
//! `cargo run --release --example tokio --features tokio`

use std::time::Duration;

use futures_util::StreamExt;
use nearwire::tokio::{Client, Publisher, Server, Subscriber};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CALLERS: usize = 100;

#[tokio::main]
async fn main() -> Result {
    let service = format!("shm://counter-{}", std::process::id());
    let topic = format!("{service}/changes");
    let changes = Subscriber::open(format!("{topic}?overflow=block")).await?;
    let counter =
        tokio::spawn(count(Server::open(&service).await?, Publisher::open(&topic).await?));

    // Clones of a client share its connection, and their calls are in flight together.
    let client = Client::open(&service).await?;
    let mut callers = tokio::task::JoinSet::new();
    for _ in 0..CALLERS {
        let client = client.clone();
        callers.spawn(async move {
            tokio::time::timeout(Duration::from_secs(60), client.call(b"add")).await
        });
    }

    // The stream ends when the publisher closes.
    let mut changes: Vec<_> = changes.collect().await;
    assert_eq!(changes.len(), CALLERS);
    if let Some(last) = changes.pop() {
        println!("the counter reached {}", String::from_utf8_lossy(&last?));
    }
    while let Some(reply) = callers.join_next().await {
        // The task, its timeout and the call can each fail.
        reply???;
    }
    counter.await?
}

async fn count(mut server: Server, mut changes: Publisher) -> Result {
    for total in 1..=CALLERS {
        let (request, total) = (server.recv().await?, total.to_string());
        changes.send(total.as_bytes()).await?;
        request.reply(total.as_bytes())?;
    }
    Ok(())
}

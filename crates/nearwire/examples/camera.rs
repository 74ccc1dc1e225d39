//! A camera that feeds a recorder, which must get every frame, and a slow viewer, which wants only
//! the latest. Each is a process, and each frame is written once.
//!
//! `cargo run --release --example camera`

use std::process::Command;
use std::time::Duration;

use nearwire::{ErrorKind, Message, Publisher, Subscriber};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const FRAME: usize = 1920 * 1080 * 3;
const FRAMES: u8 = 100;

fn main() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, topic] if role == "recorder" => recorder(topic),
        [role, topic] if role == "viewer" => viewer(topic),
        _ => camera(&format!("shm://camera-{}", std::process::id())),
    }
}

fn camera(topic: &str) -> Result {
    let start = |role| Command::new(std::env::current_exe()?).args([role, topic]).spawn();
    let consumers = [start("recorder")?, start("viewer")?];
    let mut camera = Publisher::open(topic)?;
    camera.wait_for_subscribers_timeout(2, Duration::from_secs(60))?;
    for number in 0..FRAMES {
        let mut frame = camera.loan(FRAME)?;
        frame.fill(number);
        camera.send_loan(frame)?;
    }
    drop(camera);
    for mut consumer in consumers {
        assert!(consumer.wait()?.success());
    }
    Ok(())
}

fn recorder(topic: &str) -> Result {
    let mut frames = Subscriber::open(format!("{topic}?overflow=block&depth=4"))?;
    let mut recorded = 0;
    while let Some(frame) = next(&mut frames)? {
        assert_eq!([frame[0], frame[FRAME - 1]], [recorded; 2]);
        recorded += 1;
    }
    assert_eq!(recorded, FRAMES);
    println!("recorder: all {recorded} frames");
    Ok(())
}

fn viewer(topic: &str) -> Result {
    let mut frames = Subscriber::open(format!("{topic}?depth=1"))?;
    let mut shown = 0;
    while let Some(_frame) = next(&mut frames)? {
        std::thread::sleep(Duration::from_millis(10));
        shown += 1;
    }
    assert_eq!(shown + frames.missed(), u64::from(FRAMES));
    println!("viewer: {shown} frames, and {} skipped", frames.missed());
    Ok(())
}

/// The next frame, or `None` once the camera has closed. A camera that was killed is an error.
fn next(frames: &mut Subscriber) -> Result<Option<Message>> {
    match frames.recv() {
        Err(error) if error.kind() == ErrorKind::Closed => Ok(None),
        frame => Ok(Some(frame?)),
    }
}

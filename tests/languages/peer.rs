//! The Rust peer. `test_languages.py` says what each role does.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

use nearwire::array::Layout;
use nearwire::{Client, ErrorKind, Message, Receiver, Result, Sender, Server, arrays, typed};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const DESCRIPTOR: u8 = 7;
const ARRAY: u8 = 100;
const PARTS: u8 = 101;
const ARRAYS: u8 = 102;
const META: &str = r#"{"frame":7}"#;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Pose {
    frame: u64,
    position: [f32; 2],
}

fn send_array(tx: &mut Sender, shape: &[usize], items: impl Iterator<Item = u16>) -> Result<()> {
    let layout = Layout::new("<u2", 2, shape)?;
    let mut loan = tx.loan(layout.message_len())?;
    let bytes: Vec<u8> = items.flat_map(u16::to_le_bytes).collect();
    layout.write(&mut loan)?.copy_from_slice(&bytes);
    loan.set_tag(ARRAY);
    tx.send_loan(loan)
}

fn read_array(message: &[u8]) -> Result<(Vec<usize>, Vec<u16>)> {
    let (layout, items) = Layout::read(message)?;
    assert_eq!(layout.dtype(), "<u2");
    let items = items.as_chunks().0.iter().copied().map(u16::from_le_bytes);
    Ok((layout.shape().into(), items.collect()))
}

fn send_arrays(
    tx: &mut Sender,
    arrays: &[(&str, &Layout<'_>, &[u8])],
    meta: Option<&str>,
) -> Result<()> {
    let layouts = arrays.iter().map(|&(name, layout, _)| (name, layout.clone()));
    let layout = arrays::Layout::new(layouts, meta)?;
    let mut loan = tx.loan(layout.message_len())?;
    for (place, (.., items)) in layout.write(&mut loan)?.into_iter().zip(arrays) {
        place.copy_from_slice(items);
    }
    loan.set_tag(ARRAYS);
    tx.send_loan(loan)
}

fn answer_parts(tx: &mut Sender, message: &Message) -> Result<()> {
    let mut parts: Vec<_> = message.parts()?.iter().collect();
    parts.reverse();
    tx.send_parts_within(PARTS, &parts, None)
}

fn answer_arrays(tx: &mut Sender, message: &Message) -> Result<()> {
    let read = message.arrays()?;
    let mut arrays: Vec<_> = read.iter().collect();
    arrays.reverse();
    send_arrays(tx, &arrays, read.meta())
}

fn ask_with_parts_and_arrays(tx: &mut Sender, rx: &mut Receiver) -> Result<()> {
    let long = vec![7; 70_000];
    tx.send_parts_within(PARTS, &[&b"head"[..], b"", &long], None)?;
    assert!(rx.recv()?.parts()?.iter().eq([&long[..], b"", b"head"]));

    let (rgb, depth) = (Layout::new("|u1", 1, &[1, 3])?, Layout::new("<f4", 4, &[2])?);
    let rgb = ("rgb", &rgb, &[1, 2, 3][..]);
    let depth = ("depth", &depth, [0.5f32, 1.5].as_bytes());
    send_arrays(tx, &[rgb, depth], Some(META))?;
    let reply = rx.recv()?;
    let arrays = reply.arrays()?;
    assert!(arrays.iter().eq([depth, rgb]) && arrays.meta() == Some(META));
    Ok(())
}

fn step(from: &str, to: &str) -> Result<()> {
    let mut rx = typed::Receiver::<Pose>::open(from)?;
    let mut tx = typed::Sender::<Pose>::open(to)?;
    loop {
        match rx.recv() {
            Ok(pose) => tx.send(&Pose { frame: pose.frame + 1, position: pose.position })?,
            Err(error) if error.kind() == ErrorKind::InvalidData => println!("{error}"),
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

fn reversed(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().rev().copied().collect()
}

fn answer((mut tx, mut rx): (Sender, Receiver)) -> Result<()> {
    loop {
        match rx.recv() {
            Ok(message) if message.tag() == ARRAY => {
                let (shape, items) = read_array(&message)?;
                send_array(&mut tx, &shape, items.into_iter().map(|item| 2 * item))?;
            }
            Ok(message) if message.tag() == PARTS => answer_parts(&mut tx, &message)?,
            Ok(message) if message.tag() == ARRAYS => answer_arrays(&mut tx, &message)?,
            Ok(message) => tx.send_tagged(message.tag() + 1, &reversed(&message))?,
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

fn ask((mut tx, mut rx): (Sender, Receiver)) -> Result<()> {
    for (tag, size) in (0..).zip([0, 1, 32, 1000, 70_000, 3_000_000]) {
        let bytes: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
        tx.send_tagged(tag, &bytes)?;
        let answer = rx.recv()?;
        assert!(answer.tag() == tag + 1 && *answer == reversed(&bytes));
    }
    send_array(&mut tx, &[2, 3], 1000..1006)?;
    assert_eq!(read_array(&rx.recv()?)?, (vec![2, 3], (2000..2012).step_by(2).collect()));
    ask_with_parts_and_arrays(&mut tx, &mut rx)?;
    println!("ok");
    Ok(())
}

fn give(mut tx: Sender) -> Result<()> {
    tx.send_batch(&["o", "k"])?;
    tx.send_with_fds_within(DESCRIPTOR, b"\n", &[std::io::stdout().as_fd()], None)
}

fn take(mut rx: Receiver) -> Result<()> {
    let (first, second, mut last) = (rx.recv()?, rx.recv()?, rx.recv()?);
    assert_eq!(last.tag(), DESCRIPTOR);
    let mut output = File::from(last.take_fds().remove(0));
    output.write_all(&[&*first, &*second, &*last].concat()).unwrap();
    Ok(())
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().collect();
    match (&*words[1], &words[2]) {
        ("answer", _) => answer(nearwire::parent()?),
        ("listen", address) => answer(nearwire::listen(address)?.accept()?),
        ("ask", address) => ask(nearwire::connect(address)?),
        ("spawn", scheme) => {
            let mut command = std::process::Command::new(&words[3]);
            command.args(&words[4..]);
            let (mut child, tx, rx) = nearwire::spawn(command, scheme)?;
            ask((tx, rx))?;
            assert!(child.wait().unwrap().success());
            Ok(())
        }
        ("give", address) => give(Sender::open(address)?),
        ("take", address) => take(Receiver::open(address)?),
        ("step", address) => step(address, &words[3]),
        ("work", address) => {
            let mut server = Server::open(address)?;
            let request = server.recv()?;
            request.reply(&reversed(&request))
        }
        (_, address) => {
            println!("{}", Client::open(address)?.call(b"ko")?.escape_ascii());
            Ok(())
        }
    }
}

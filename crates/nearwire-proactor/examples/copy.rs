//! A file copy with futures, which keeps several blocks under way.
//!
//! `cargo run -p nearwire-proactor --example copy -- FROM TO`

use std::io;

use nearwire_proactor::{Access, Fd, Handle, Proactor, join, join_all};

const BLOCK: u64 = 256 << 10;
const LANES: u64 = 8;

async fn copy(io: &Handle, from: &str, to: &str) -> io::Result<u64> {
    let (stat, source) = join(io.stat(from), io.open(from, Access::Read)).await;
    let (stat, source) = (stat?, source?);
    if io.stat(to).await.is_ok_and(|other| other == stat) {
        return Err(io::Error::other("the two are the same file"));
    }
    let target = io.open(to, Access::Create).await?;
    let lanes = (0..LANES).map(|lane| copy_lane(io, &source, &target, lane, stat.len));
    join_all(lanes).await.into_iter().collect::<io::Result<()>>()?;
    io.close(target).await?;
    Ok(stat.len)
}

/// Copies every eighth block.
async fn copy_lane(io: &Handle, source: &Fd, target: &Fd, lane: u64, len: u64) -> io::Result<()> {
    for start in (lane * BLOCK..len).step_by((LANES * BLOCK) as usize) {
        let (mut offset, end) = (start, len.min(start + BLOCK));
        while offset < end {
            let bytes = io.read_at(source, (end - offset) as usize, offset).await?;
            if bytes.is_empty() {
                return Err(io::Error::other("the file has shrunk"));
            }
            let count = bytes.len() as u64;
            io.write_all_at(target, bytes, offset).await?;
            offset += count;
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let [_, from, to] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(io::Error::other("usage: copy FROM TO"));
    };
    let mut proactor = Proactor::new()?;
    let len = proactor.block_on(copy(&proactor.handle(), from, to))??;
    println!("copied {len} bytes with {}", proactor.backend());
    Ok(())
}

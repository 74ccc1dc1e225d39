//! A channel as a stream of bytes.

use std::ffi::{c_int, c_void};
use std::io::{BufRead, Write};
use std::mem::MaybeUninit;

use crate::arguments::{bytes, give, given, timeout};
use crate::channel::{nw_receiver, nw_sender};
use crate::status::{Outcome, free, guard, nw_status};

/// Buffers bytes for a sender.
pub struct nw_writer {
    writer: nearwire::io::Writer,
    has_ended: bool,
}

/// Gives the bytes of one message after another.
pub struct nw_reader {
    reader: nearwire::io::Reader,
    /// How many bytes the last call gave.
    given: usize,
}

/// Takes a sender on any scheme but udp, also if it fails.
///
/// `relative` is 0, or the parent or child of this process that reads the stream. If that process
/// goes, a wait fails with NW_PEER_LOST on every scheme. Both sides must name the other, or neither.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_open(
    sender: Option<Box<nw_sender>>,
    relative: c_int,
    out: Option<&mut MaybeUninit<Option<Box<nw_writer>>>>,
) -> nw_status {
    give(out, || {
        let mut writer = nearwire::io::Writer::new(given(sender, "sender")?.0)?;
        (relative > 0).then(|| writer.watch(relative as u32)).transpose()?;
        Ok(nw_writer { writer, has_ended: false })
    })
}

fn timed(writer: Option<&mut nw_writer>, timeout_ns: i64) -> Outcome<&mut nearwire::io::Writer> {
    let writer = &mut given(writer, "writer")?.writer;
    writer.set_timeout(timeout(timeout_ns));
    Ok(writer)
}

/// Takes some of the bytes, at least one, and says how many. It sends them when it has a message's
/// worth. After a failure it has taken none.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_writer_write(
    writer: Option<&mut nw_writer>,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
    taken: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    guard(|| {
        let taken = given(taken, "taken")?.write(0);
        // SAFETY: the caller passes that many bytes.
        *taken = timed(writer, timeout_ns)?.write(unsafe { bytes(data, size) }?)?;
        Ok(())
    })
}

/// Sends what is buffered.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_flush(writer: Option<&mut nw_writer>, timeout_ns: i64) -> nw_status {
    guard(|| Ok(timed(writer, timeout_ns)?.flush()?))
}

/// Sends what is buffered, and ends the stream. After a timeout it can be repeated.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_end(mut writer: Option<&mut nw_writer>, timeout_ns: i64) -> nw_status {
    guard(|| {
        timed(writer.as_deref_mut(), timeout_ns)?.end()?;
        given(writer, "writer").map(|writer| writer.has_ended = true)
    })
}

/// After nw_writer_end has succeeded, it is as nw_sender_close. Before, it cuts the stream: the
/// reader gets what was flushed, and then NW_PEER_LOST.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_close(writer: Option<Box<nw_writer>>) -> nw_status {
    guard(|| {
        match writer {
            Some(own) if own.has_ended => own.writer.finish()?,
            Some(own) => own.writer.abort(),
            None => {}
        }
        Ok(())
    })
}

/// Takes a receiver, as nw_writer_open takes a sender.
#[unsafe(no_mangle)]
extern "C" fn nw_reader_open(
    receiver: Option<Box<nw_receiver>>,
    relative: c_int,
    out: Option<&mut MaybeUninit<Option<Box<nw_reader>>>>,
) -> nw_status {
    give(out, || {
        let mut reader = nearwire::io::Reader::new(given(receiver, "receiver")?.0)?;
        (relative > 0).then(|| reader.watch(relative as u32)).transpose()?;
        Ok(nw_reader { reader, given: 0 })
    })
}

/// Waits for the next bytes, which last until the next call. At the end of the stream `*size` is 0.
#[unsafe(no_mangle)]
extern "C" fn nw_reader_next(
    reader: Option<&mut nw_reader>,
    timeout_ns: i64,
    data: Option<&mut MaybeUninit<*const c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    guard(|| {
        let (data, size) = (given(data, "data")?, given(size, "size")?.write(0));
        let own = given(reader, "reader")?;
        own.reader.consume(std::mem::take(&mut own.given));
        own.reader.set_timeout(timeout(timeout_ns));
        let next = own.reader.fill_buf()?;
        data.write(next.as_ptr().cast());
        (*size, own.given) = (next.len(), next.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nw_reader_close(reader: Option<Box<nw_reader>>) {
    free(reader);
}

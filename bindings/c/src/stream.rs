//! A channel as a stream of bytes.

use std::ffi::{c_int, c_void};
use std::io::{BufRead, Write};
use std::mem::MaybeUninit;

use crate::arguments::{bytes, required, timeout};
use crate::channel::{nw_receiver, nw_sender};
use crate::results::return_handle;
use crate::status::{Outcome, free, guard, nw_status};

/// Buffers bytes for a sender.
pub struct nw_writer {
    writer: nearwire::io::Writer,
    has_ended: bool,
}

/// Gives the bytes of one message after another.
pub struct nw_reader {
    reader: nearwire::io::Reader,
    /// How many bytes the last `nw_reader_next` gave. C may still read them, so they are consumed
    /// only by the next call.
    lent: usize,
}

/// Makes a writer of a sender on any scheme but udp. The sender's handle is used up, even if the
/// call fails.
///
/// `relative` is 0, or the id of the parent or child of this process that reads the stream. If that
/// process ends, a wait fails with NW_PEER_LOST on every scheme. Both sides must name the other, or
/// neither.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_open(
    sender: Option<Box<nw_sender>>,
    relative: c_int,
    out: Option<&mut MaybeUninit<Option<Box<nw_writer>>>>,
) -> nw_status {
    return_handle(out, || {
        let mut writer = nearwire::io::Writer::new(required(sender, "sender")?.end)?;
        if relative > 0 {
            writer.watch(relative as u32)?;
        }
        Ok(nw_writer { writer, has_ended: false })
    })
}

/// The writer, with the timeout of the present call set.
fn with_timeout(writer: Option<&mut nw_writer>, timeout_ns: i64) -> Outcome<&mut nw_writer> {
    let handle = required(writer, "writer")?;
    handle.writer.set_timeout(timeout(timeout_ns));
    Ok(handle)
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
        let taken = required(taken, "taken")?.write(0);
        let handle = with_timeout(writer, timeout_ns)?;
        // SAFETY: the caller passes that many bytes.
        let data = unsafe { bytes(data, size) }?;
        *taken = handle.writer.write(data)?;
        Ok(())
    })
}

/// Sends what is buffered.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_flush(writer: Option<&mut nw_writer>, timeout_ns: i64) -> nw_status {
    guard(|| Ok(with_timeout(writer, timeout_ns)?.writer.flush()?))
}

/// Sends what is buffered, and ends the stream. After a timeout it can be repeated.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_end(writer: Option<&mut nw_writer>, timeout_ns: i64) -> nw_status {
    guard(|| {
        let handle = with_timeout(writer, timeout_ns)?;
        handle.writer.end()?;
        handle.has_ended = true;
        Ok(())
    })
}

/// Frees a writer. If nw_writer_end has succeeded, it closes the sender as nw_sender_close does.
/// Otherwise it aborts the stream: the reader gets what was flushed, and then NW_PEER_LOST.
#[unsafe(no_mangle)]
extern "C" fn nw_writer_close(writer: Option<Box<nw_writer>>) -> nw_status {
    guard(|| {
        match writer {
            Some(handle) if handle.has_ended => handle.writer.finish()?,
            Some(handle) => handle.writer.abort(),
            None => {}
        }
        Ok(())
    })
}

/// Makes a reader of a receiver, whose handle is used up even if the call fails. `relative` is 0, or
/// the id of the parent or child that writes the stream, as for nw_writer_open.
#[unsafe(no_mangle)]
extern "C" fn nw_reader_open(
    receiver: Option<Box<nw_receiver>>,
    relative: c_int,
    out: Option<&mut MaybeUninit<Option<Box<nw_reader>>>>,
) -> nw_status {
    return_handle(out, || {
        let mut reader = nearwire::io::Reader::new(required(receiver, "receiver")?.into_end())?;
        if relative > 0 {
            reader.watch(relative as u32)?;
        }
        Ok(nw_reader { reader, lent: 0 })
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
        let data = required(data, "data")?;
        let size = required(size, "size")?.write(0);
        let handle = required(reader, "reader")?;
        handle.reader.consume(std::mem::take(&mut handle.lent));
        handle.reader.set_timeout(timeout(timeout_ns));
        let next = handle.reader.fill_buf()?;
        data.write(next.as_ptr().cast());
        *size = next.len();
        handle.lent = next.len();
        Ok(())
    })
}

/// Gives the receiver back, for the next stream. The reader's handle is used up, even if the call
/// fails.
#[unsafe(no_mangle)]
extern "C" fn nw_reader_into_receiver(
    reader: Option<Box<nw_reader>>,
    out: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    return_handle(out, || Ok(required(reader, "reader")?.reader.into_inner().into()))
}

/// Frees a reader, and closes its receiver.
#[unsafe(no_mangle)]
extern "C" fn nw_reader_close(reader: Option<Box<nw_reader>>) {
    free(reader);
}

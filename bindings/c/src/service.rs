//! Request and reply: direct, through a broker, or on NATS.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null;

use nearwire::Call;
use nearwire::embed::Source;

use crate::arguments::{bytes, c_string, required, timeout};
use crate::batch::{checked, nw_bytes};
use crate::loan::{consume_if_sent, nw_loan};
use crate::message::{nw_message, return_message};
use crate::origin::nw_origin;
use crate::pool::{self, Pool, Pooled};
use crate::results::{handle_from_end, return_opened, return_pooled, return_value};
use crate::status::{close, free, guard, nw_status};

/// No call has this number.
pub const NW_NO_CALL: u64 = 0;

/// Answers the calls of any number of clients.
pub struct nw_server {
    pub end: nearwire::Server,
    address: CString,
}

handle_from_end!(nw_server, nearwire::Server, nw_loan, nw_request);

/// A call that waits for its answer.
pub struct nw_request(nearwire::Request);

impl Pooled for nw_request {
    fn pool() -> &'static Pool<Self> {
        static POOL: Pool<nw_request> = Pool::new();
        &POOL
    }
}

/// Calls a server.
pub struct nw_client {
    pub end: nearwire::Client,
    address: CString,
}

handle_from_end!(nw_client, nearwire::Client, nw_loan);

/// The library counts calls from 0, and C from 1, so that 0 is free for `NW_NO_CALL`.
fn call_to_c(call: Call) -> u64 {
    call.0 + 1
}

/// `NW_NO_CALL` wraps around to a number that no call has, which the library refuses.
fn call_from_c(call: u64) -> Call {
    Call(call.wrapping_sub(1))
}

/// Becomes the owner of a name on shm://. With the address of a broker, such as
/// "tcp://host:port?queue=name", or of NATS, it is one worker among any number.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_server_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_server>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { return_opened(address, out, |address| nearwire::Server::open(address)) }
}

/// Waits for the next request.
#[unsafe(no_mangle)]
extern "C" fn nw_server_recv(
    server: Option<&mut nw_server>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<Option<pool::Box<nw_request>>>>,
) -> nw_status {
    return_pooled(out, || {
        let server = required(server, "server")?;
        Ok(nw_request(server.end.take(timeout(timeout_ns))?))
    })
}

/// How many clients were connected during the last call. It is 0 through a broker or NATS, and for
/// a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_server_clients(server: Option<&nw_server>) -> usize {
    server.map_or(0, |server| server.end.clients())
}

/// The server's address, until it is closed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_server_address(server: Option<&nw_server>) -> *const c_char {
    server.map_or(null(), |server| server.address.as_ptr())
}

/// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
/// NW_TIMED_OUT, and again when that may have changed. The server closes it.
#[unsafe(no_mangle)]
extern "C" fn nw_server_descriptor(
    server: Option<&mut nw_server>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    return_value(out, || Ok(required(server, "server")?.end.descriptor()?.as_raw_fd()))
}

/// Frees the server. It fails if a broker or NATS did not take an answer.
#[unsafe(no_mangle)]
extern "C" fn nw_server_close(server: Option<Box<nw_server>>) -> nw_status {
    close(server, |server| server.end.close())
}

/// The bytes of a request, until it is freed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_request_data(request: Option<&nw_request>) -> *const c_void {
    request.map_or(null(), |request| request.0.as_ptr().cast())
}

/// How many bytes a request has. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_request_size(request: Option<&nw_request>) -> usize {
    request.map_or(0, |request| request.0.len())
}

/// Says where a request came from.
#[unsafe(no_mangle)]
extern "C" fn nw_request_origin(
    request: Option<&nw_request>,
    out: Option<&mut MaybeUninit<nw_origin>>,
) -> nw_status {
    return_value(out, || Ok(required(request, "request")?.0.message().into()))
}

/// Answers the call, once. If this fails, the call fails too.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_request_reply(
    request: Option<&nw_request>,
    data: *const c_void,
    size: usize,
) -> nw_status {
    guard(|| {
        let request = required(request, "request")?;
        // SAFETY: the caller passes that many bytes.
        let reply = unsafe { bytes(data, size) }?;
        Ok(request.0.reply(reply)?)
    })
}

/// Answers the call with one message of up to NW_MAX_PARTS parts, for nw_parts_read.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_request_reply_parts(
    request: Option<&nw_request>,
    parts: *const nw_bytes,
    count: usize,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes that many parts, each with its bytes.
        let parts = unsafe { checked(parts, count, "parts") }?;
        Ok(required(request, "request")?.0.reply_parts(parts)?)
    })
}

/// Fails the call with NW_REJECTED and the first 4 KiB of `reason`.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_request_reject(
    request: Option<&nw_request>,
    reason: *const c_char,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes a string.
        let reason = unsafe { c_string(reason, "reason") }?.to_string_lossy();
        Ok(required(request, "request")?.0.reject(&reason)?)
    })
}

/// Lends `size` bytes for the reply.
#[unsafe(no_mangle)]
extern "C" fn nw_request_loan(
    request: Option<&nw_request>,
    size: usize,
    out: Option<&mut MaybeUninit<Option<pool::Box<nw_loan>>>>,
) -> nw_status {
    return_pooled(out, || Ok(nw_loan(required(request, "request")?.0.loan(size)?)))
}

/// Answers the call with a loan, and makes `*loan` null, also if the answer fails.
#[unsafe(no_mangle)]
extern "C" fn nw_request_reply_loan(
    request: Option<&nw_request>,
    loan: Option<&mut Option<pool::Box<nw_loan>>>,
) -> nw_status {
    guard(|| {
        let request = required(request, "request")?;
        let pointer = required(loan, "loan")?;
        let loan = required(pointer.take(), "*loan")?;
        Ok(request.0.reply_loan(loan.into_inner().0)?)
    })
}

/// Fails the call with NW_UNANSWERED now, unless it has been answered. The request's bytes stay
/// readable, and it must still be freed.
#[unsafe(no_mangle)]
extern "C" fn nw_request_dismiss(request: Option<&nw_request>) -> nw_status {
    guard(|| {
        required(request, "request")?.0.dismiss();
        Ok(())
    })
}

/// Frees a request. A call that has not been answered fails with NW_UNANSWERED.
#[unsafe(no_mangle)]
extern "C" fn nw_request_free(request: Option<pool::Box<nw_request>>) {
    free(request);
}

/// Connects to a server, a broker or NATS, which may take 5 seconds to come (?connect_timeout).
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_client_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_client>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { return_opened(address, out, |address| nearwire::Client::open(address)) }
}

/// Sends a request, and waits for its reply. After a timeout the server may still act on it.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_client_call(
    client: Option<&mut nw_client>,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    return_message(out, || {
        // SAFETY: the caller passes that many bytes.
        let request = unsafe { bytes(data, size) }?;
        let client = required(client, "client")?;
        Ok(client.end.call_within(request, timeout(timeout_ns))?)
    })
}

/// Like nw_client_call, with a request of up to NW_MAX_PARTS parts, for nw_parts_read.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_client_call_parts(
    client: Option<&mut nw_client>,
    parts: *const nw_bytes,
    count: usize,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    return_message(out, || {
        // SAFETY: the caller passes that many parts, each with its bytes.
        let parts = unsafe { checked(parts, count, "parts") }?;
        let client = required(client, "client")?;
        Ok(client.end.call_parts_within(parts, timeout(timeout_ns))?)
    })
}

/// Lends `size` bytes for a request. Without a server, it waits for one as a call does.
#[unsafe(no_mangle)]
extern "C" fn nw_client_loan(
    client: Option<&mut nw_client>,
    size: usize,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<Option<pool::Box<nw_loan>>>>,
) -> nw_status {
    return_pooled(out, || {
        let client = required(client, "client")?;
        Ok(nw_loan(client.end.loan_within(size, timeout(timeout_ns))?))
    })
}

/// Like nw_client_call, with a loan. `*loan` is null once the request has gone.
#[unsafe(no_mangle)]
extern "C" fn nw_client_call_loan(
    client: Option<&mut nw_client>,
    loan: Option<&mut Option<pool::Box<nw_loan>>>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    return_message(out, || {
        let client = &mut required(client, "client")?.end;
        consume_if_sent(loan, |loan| client.call_loan_within(loan, timeout(timeout_ns)))
    })
}

/// Sends a request without waiting for its reply, and gives the number of the call.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_client_start(
    client: Option<&mut nw_client>,
    data: *const c_void,
    size: usize,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<u64>>,
) -> nw_status {
    return_value(out, || {
        // SAFETY: the caller passes that many bytes.
        let request = unsafe { bytes(data, size) }?;
        let client = required(client, "client")?;
        Ok(call_to_c(client.end.start_within(request, timeout(timeout_ns))?))
    })
}

/// Like nw_client_start, with a loan. It makes `*loan` null, unless it fails.
#[unsafe(no_mangle)]
extern "C" fn nw_client_start_loan(
    client: Option<&mut nw_client>,
    loan: Option<&mut Option<pool::Box<nw_loan>>>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<u64>>,
) -> nw_status {
    return_value(out, || {
        let client = &mut required(client, "client")?.end;
        let call =
            consume_if_sent(loan, |loan| client.start_loan_within(loan, timeout(timeout_ns)))?;
        Ok(call_to_c(call))
    })
}

/// Waits for the reply to a call, which ends it. After a timeout it stays open.
#[unsafe(no_mangle)]
extern "C" fn nw_client_wait(
    client: Option<&mut nw_client>,
    call: u64,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    return_message(out, || {
        let client = &mut required(client, "client")?.end;
        Ok(client.wait_within(call_from_c(call), timeout(timeout_ns))?)
    })
}

/// Waits until any call is answered or fails, and gives its number for nw_client_wait. It gives
/// NW_NO_CALL at once if no call is open.
#[unsafe(no_mangle)]
extern "C" fn nw_client_wait_any(
    client: Option<&mut nw_client>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<u64>>,
) -> nw_status {
    return_value(out, || {
        let call = required(client, "client")?.end.wait_any_within(timeout(timeout_ns))?;
        Ok(call.map_or(NW_NO_CALL, call_to_c))
    })
}

/// Gives a call that has been answered or has failed, or else NW_NO_CALL. It never waits.
#[unsafe(no_mangle)]
extern "C" fn nw_client_try_wait_any(
    client: Option<&mut nw_client>,
    out: Option<&mut MaybeUninit<u64>>,
) -> nw_status {
    return_value(out, || {
        let call = required(client, "client")?.end.try_wait_any()?;
        Ok(call.map_or(NW_NO_CALL, call_to_c))
    })
}

/// Ends a call and discards its reply. The server is not told.
#[unsafe(no_mangle)]
extern "C" fn nw_client_cancel(client: Option<&mut nw_client>, call: u64) -> nw_status {
    guard(|| {
        required(client, "client")?.end.cancel(call_from_c(call));
        Ok(())
    })
}

/// A descriptor that is readable until nw_client_try_wait_any gives NW_NO_CALL, and again when that
/// may have changed. The client closes it.
#[unsafe(no_mangle)]
extern "C" fn nw_client_descriptor(
    client: Option<&mut nw_client>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    return_value(out, || Ok(required(client, "client")?.end.descriptor()?.as_raw_fd()))
}

/// The client's address, until it is closed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_client_address(client: Option<&nw_client>) -> *const c_char {
    client.map_or(null(), |client| client.address.as_ptr())
}

/// Ends the open calls, discards their replies, and frees the handle.
#[unsafe(no_mangle)]
extern "C" fn nw_client_close(client: Option<Box<nw_client>>) {
    free(client);
}

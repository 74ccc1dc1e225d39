//! Request and reply: direct, through a broker, or on NATS.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null;

use nearwire::embed::{Calls, Source};

use crate::arguments::{bytes, descriptor, give, given, open, string, tell, timeout};
use crate::message::{deliver, nw_loan, nw_message, spend};
use crate::status::{close, free, guard, nw_status};

/// No call has this number.
pub const NW_NO_CALL: u64 = 0;

/// Answers the calls of any number of clients.
pub struct nw_server(nearwire::Server);

/// A call that waits for its answer.
pub struct nw_request(nearwire::Request);

/// Calls a server.
pub struct nw_client(nearwire::Client);

/// The library counts calls from 0.
fn number(call: u64) -> u64 {
    call + 1
}

fn of_number(number: u64) -> u64 {
    number.wrapping_sub(1)
}

/// Becomes the owner of a name on shm://. With the address of a broker, such as
/// "tcp://host:port?queue=name", or of NATS, it is one worker among any number.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_server_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_server>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { open(address, out, |address| nearwire::Server::open(address).map(nw_server)) }
}

/// Waits for the next request.
#[unsafe(no_mangle)]
extern "C" fn nw_server_recv(
    server: Option<&mut nw_server>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<Option<Box<nw_request>>>>,
) -> nw_status {
    give(out, || Ok(nw_request(given(server, "server")?.0.take(timeout(timeout_ns))?)))
}

/// As nw_receiver_descriptor.
#[unsafe(no_mangle)]
extern "C" fn nw_server_descriptor(
    server: Option<&mut nw_server>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    tell(out, || descriptor(&mut given(server, "server")?.0))
}

/// Frees the server. It fails if a broker or NATS did not take an answer.
#[unsafe(no_mangle)]
extern "C" fn nw_server_close(server: Option<Box<nw_server>>) -> nw_status {
    close(server, |server| server.0.close())
}

/// The bytes of a request, until it is freed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_request_data(request: Option<&nw_request>) -> *const c_void {
    request.map_or(null(), |request| request.0.as_ptr().cast())
}

/// 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_request_size(request: Option<&nw_request>) -> usize {
    request.map_or(0, |request| request.0.len())
}

/// Answers the call, once. If this fails, the call fails too.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_request_reply(
    request: Option<&nw_request>,
    data: *const c_void,
    size: usize,
) -> nw_status {
    // SAFETY: the caller passes that many bytes.
    guard(|| Ok(given(request, "request")?.0.reply(unsafe { bytes(data, size) }?)?))
}

/// Fails the call with NW_REJECTED and the first 4 KiB of `reason`.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_request_reject(
    request: Option<&nw_request>,
    reason: *const c_char,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes a string.
        let reason = unsafe { string(reason, "reason") }?.to_string_lossy();
        Ok(given(request, "request")?.0.reject(&reason)?)
    })
}

/// Lends `size` bytes for the reply.
#[unsafe(no_mangle)]
extern "C" fn nw_request_loan(
    request: Option<&nw_request>,
    size: usize,
    out: Option<&mut MaybeUninit<Option<Box<nw_loan>>>>,
) -> nw_status {
    give(out, || Ok(nw_loan(given(request, "request")?.0.loan(size)?)))
}

/// Answers the call with a loan, and makes `*loan` null, also if the answer fails.
#[unsafe(no_mangle)]
extern "C" fn nw_request_reply_loan(
    request: Option<&nw_request>,
    loan: Option<&mut Option<Box<nw_loan>>>,
) -> nw_status {
    guard(|| {
        let request = given(request, "request")?;
        Ok(request.0.reply_loan(given(given(loan, "loan")?.take(), "*loan")?.0)?)
    })
}

/// A call that has not been answered fails with NW_UNANSWERED.
#[unsafe(no_mangle)]
extern "C" fn nw_request_free(request: Option<Box<nw_request>>) {
    free(request);
}

/// Connects to a server, a broker or NATS, which may take 5 seconds to come (?connect_timeout).
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_client_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_client>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { open(address, out, |address| nearwire::Client::open(address).map(nw_client)) }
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
    deliver(out, || {
        // SAFETY: the caller passes that many bytes.
        let request = unsafe { bytes(data, size) }?;
        Ok(given(client, "client")?.0.call_within(request, timeout(timeout_ns))?)
    })
}

/// Lends `size` bytes for a request. Without a server, it waits for one as a call does.
#[unsafe(no_mangle)]
extern "C" fn nw_client_loan(
    client: Option<&mut nw_client>,
    size: usize,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<Option<Box<nw_loan>>>>,
) -> nw_status {
    give(out, || Ok(nw_loan(given(client, "client")?.0.loan_within(size, timeout(timeout_ns))?)))
}

/// Like nw_client_call, with a loan. `*loan` is null once the request has gone.
#[unsafe(no_mangle)]
extern "C" fn nw_client_call_loan(
    client: Option<&mut nw_client>,
    loan: Option<&mut Option<Box<nw_loan>>>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    deliver(out, || {
        let client = &mut given(client, "client")?.0;
        let reply = spend(loan, |loan| Ok(client.call_loan_within(loan, timeout(timeout_ns))?))?;
        Ok(reply?)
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
    tell(out, || {
        // SAFETY: the caller passes that many bytes.
        let request = unsafe { bytes(data, size) }?;
        Ok(number(given(client, "client")?.0.start_within(request, timeout(timeout_ns))?))
    })
}

/// Like nw_client_start, with a loan, as in nw_sender_send_loan.
#[unsafe(no_mangle)]
extern "C" fn nw_client_start_loan(
    client: Option<&mut nw_client>,
    loan: Option<&mut Option<Box<nw_loan>>>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<u64>>,
) -> nw_status {
    tell(out, || {
        let client = &mut given(client, "client")?.0;
        spend(loan, |loan| Ok(number(client.start_loan_within(loan, timeout(timeout_ns))?)))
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
    deliver(out, || {
        let client = &mut given(client, "client")?.0;
        Ok(client.wait_within(of_number(call), timeout(timeout_ns))?)
    })
}

/// Waits for a call for which nw_client_wait returns at once. NW_NO_CALL if no call is open.
#[unsafe(no_mangle)]
extern "C" fn nw_client_wait_any(
    client: Option<&mut nw_client>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<u64>>,
) -> nw_status {
    tell(out, || {
        let call = given(client, "client")?.0.wait_any_within(timeout(timeout_ns))?;
        Ok(call.map_or(NW_NO_CALL, number))
    })
}

/// A call for which nw_client_wait returns at once, or NW_NO_CALL.
#[unsafe(no_mangle)]
extern "C" fn nw_client_try_wait_any(
    client: Option<&mut nw_client>,
    out: Option<&mut MaybeUninit<u64>>,
) -> nw_status {
    tell(out, || Ok(given(client, "client")?.0.answered()?.map_or(NW_NO_CALL, number)))
}

/// Ends a call and discards its reply. The server is not told.
#[unsafe(no_mangle)]
extern "C" fn nw_client_cancel(client: Option<&mut nw_client>, call: u64) -> nw_status {
    guard(|| given(client, "client").map(|client| client.0.give_up(of_number(call))))
}

/// A descriptor that is readable until nw_client_try_wait_any gives NW_NO_CALL, and again when that
/// may have changed. The client closes it.
#[unsafe(no_mangle)]
extern "C" fn nw_client_descriptor(
    client: Option<&mut nw_client>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    tell(out, || Ok(given(client, "client")?.0.descriptor()?.as_raw_fd()))
}

#[unsafe(no_mangle)]
extern "C" fn nw_client_close(client: Option<Box<nw_client>>) {
    free(client);
}

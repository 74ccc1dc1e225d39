//! With `?reserve` the library does not allocate for a message, and neither must this layer.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: both calls ask the same of their caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: both calls ask the same of their caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

type Handle = *mut c_void;

#[repr(C)]
struct Bytes(*const u8, usize);

unsafe extern "C" {
    fn nw_channel(scheme: *const c_char, tx: &mut Handle, rx: &mut Handle) -> c_int;
    fn nw_sender_send(tx: Handle, data: *const u8, size: usize, tag: u8, ns: i64) -> c_int;
    fn nw_sender_send_batch(tx: Handle, at: &Bytes, count: usize, ns: i64, sent: Handle) -> c_int;
    fn nw_sender_loan(tx: Handle, size: usize, out: &mut Handle) -> c_int;
    fn nw_sender_send_loan(tx: Handle, loan: &mut Handle, tag: u8, ns: i64) -> c_int;
    fn nw_sender_close(tx: Handle) -> c_int;
    fn nw_receiver_recv_into(rx: Handle, to: &mut u8, size: usize, ns: i64, n: &mut usize)
    -> c_int;
    fn nw_receiver_close(rx: Handle) -> c_int;
    fn nw_server_open(address: *const c_char, out: &mut Handle) -> c_int;
    fn nw_server_recv(server: Handle, ns: i64, out: &mut Handle) -> c_int;
    fn nw_server_close(server: Handle) -> c_int;
    fn nw_request_reply(request: Handle, data: *const u8, size: usize) -> c_int;
    fn nw_request_free(request: Handle);
    fn nw_client_open(address: *const c_char, out: &mut Handle) -> c_int;
    fn nw_client_start(client: Handle, data: *const u8, size: usize, ns: i64, n: &mut u64)
    -> c_int;
    fn nw_client_wait(client: Handle, call: u64, ns: i64, out: &mut Handle) -> c_int;
    fn nw_client_close(client: Handle);
    fn nw_message_free(message: Handle);
}

const FOREVER: i64 = -1;

/// The first round is not counted, because the two ends meet in it.
fn allocations_in(mut round: impl FnMut()) -> usize {
    round();
    let before = ALLOCATIONS.get();
    (0..200).for_each(|_| round());
    ALLOCATIONS.get() - before
}

#[test]
fn sends_batches_loans_and_receives_do_not_allocate() {
    let [mut tx, mut rx, mut loan] = [null_mut(); 3];
    let batch = Bytes(b"b".as_ptr(), 1);
    // SAFETY: each call gets what the header asks for.
    unsafe {
        assert_eq!(nw_channel(c"shm?reserve=1MiB".as_ptr(), &mut tx, &mut rx), 0);
        let count = allocations_in(|| {
            assert_eq!(nw_sender_send(tx, b"a".as_ptr(), 1, 0, FOREVER), 0);
            assert_eq!(nw_sender_send_batch(tx, &batch, 1, FOREVER, null_mut()), 0);
            assert_eq!(nw_sender_loan(tx, 1, &mut loan), 0);
            assert_eq!(nw_sender_send_loan(tx, &mut loan, 0, FOREVER), 0);
            for _ in 0..3 {
                assert_eq!(nw_receiver_recv_into(rx, &mut 0, 1, FOREVER, &mut 0), 0);
            }
        });
        assert_eq!((count, nw_sender_close(tx), nw_receiver_close(rx)), (0, 0, 0));
    }
}

#[test]
fn calls_and_requests_do_not_allocate() {
    let address = format!("shm://c-allocations-{}?reserve=1MiB", std::process::id());
    let address = CString::new(address).unwrap();
    let [mut server, mut client, mut request, mut reply] = [null_mut(); 4];
    let mut call = 0;
    // SAFETY: each call gets what the header asks for.
    unsafe {
        assert_eq!(nw_server_open(address.as_ptr(), &mut server), 0);
        assert_eq!(nw_client_open(address.as_ptr(), &mut client), 0);
        let count = allocations_in(|| {
            assert_eq!(nw_client_start(client, b"a".as_ptr(), 1, FOREVER, &mut call), 0);
            assert_eq!(nw_server_recv(server, FOREVER, &mut request), 0);
            assert_eq!(nw_request_reply(request, b"b".as_ptr(), 1), 0);
            nw_request_free(request);
            assert_eq!(nw_client_wait(client, call, FOREVER, &mut reply), 0);
            nw_message_free(reply);
        });
        nw_client_close(client);
        assert_eq!((count, nw_server_close(server)), (0, 0));
    }
}

//! The system's libzmq, loaded when it is needed so that nothing else depends on it.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::Talker;

type Pointer = *mut c_void;

pub const REQ: c_int = 3;
pub const REP: c_int = 4;
const DEALER: c_int = 5;
const ROUTER: c_int = 6;

// SAFETY: loading it runs only the C++ runtime's set-up.
static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new("libzmq.so.5") }.ok());

pub fn is_installed() -> bool {
    LIBRARY.is_some()
}

/// # Safety
///
/// `T` is the function's type in `zmq.h`.
unsafe fn function<T: Copy>(name: &str) -> Result<T> {
    let library = LIBRARY.as_ref().context("libzmq5 is not installed")?;
    // SAFETY: the caller has the type right, and the library is never unloaded.
    Ok(*unsafe { library.get::<T>(name.as_bytes()) }?)
}

type Transfer = unsafe extern "C" fn(Pointer, *mut u8, usize, c_int) -> c_int;

/// It lasts as long as the process.
pub struct Socket {
    raw: Pointer,
    send: Transfer,
    recv: Transfer,
    buffer: Vec<u8>,
}

fn context() -> Result<Pointer> {
    // SAFETY: that is its type, and it needs nothing.
    Ok(unsafe { function::<unsafe extern "C" fn() -> Pointer>("zmq_ctx_new")?() })
}

fn attach(context: Pointer, kind: c_int, how: &str, port: u16) -> Result<Pointer> {
    let address = CString::new(format!("tcp://127.0.0.1:{port}"))?;
    // SAFETY: those are their types. Both check their handle, and the address outlives the call.
    unsafe {
        let socket = function::<unsafe extern "C" fn(Pointer, c_int) -> Pointer>("zmq_socket")?(
            context, kind,
        );
        let attach = function::<unsafe extern "C" fn(Pointer, *const c_char) -> c_int>(how)?;
        ensure!(
            attach(socket, address.as_ptr()) == 0,
            "{how}: {}",
            std::io::Error::last_os_error()
        );
        Ok(socket)
    }
}

/// Passes requests from the first port to the second, and replies back.
pub fn proxy([clients, workers]: [u16; 2]) -> Result<()> {
    let context = context()?;
    let back = attach(context, DEALER, "zmq_bind", workers)?;
    let front = attach(context, ROUTER, "zmq_bind", clients)?;
    // SAFETY: that is its type, both sockets are this thread's, and the third may be null.
    unsafe {
        function::<unsafe extern "C" fn(Pointer, Pointer, Pointer) -> c_int>("zmq_proxy")?(
            front,
            back,
            std::ptr::null_mut(),
        )
    };
    Ok(())
}

impl Socket {
    pub fn connect(kind: c_int, port: u16, size: usize) -> Result<Self> {
        // SAFETY: those are their types, but for the constness of a pointer.
        let (send, recv) = unsafe { (function("zmq_send")?, function("zmq_recv")?) };
        Ok(Self {
            raw: attach(context()?, kind, "zmq_connect", port)?,
            send,
            recv,
            buffer: vec![0; size],
        })
    }

    fn put(&self, bytes: &[u8]) -> Result<()> {
        // SAFETY: the socket is this thread's, and the call only reads that many bytes.
        let sent = unsafe { (self.send)(self.raw, bytes.as_ptr().cast_mut(), bytes.len(), 0) };
        ensure!(sent >= 0, "zmq_send: {}", std::io::Error::last_os_error());
        Ok(())
    }

    fn get(&mut self) -> Result<()> {
        // SAFETY: the socket is this thread's, and the call writes that many bytes at most.
        let len = unsafe { (self.recv)(self.raw, self.buffer.as_mut_ptr(), self.buffer.len(), 0) };
        ensure!(len as usize == self.buffer.len(), "zmq_recv gave {len}");
        Ok(())
    }
}

impl Talker for Socket {
    fn call(&mut self, request: &[u8]) -> Result<bool> {
        self.put(request).and_then(|()| self.get()).map(|()| self.buffer == request)
    }

    fn echo(&mut self) -> Result<()> {
        self.get().and_then(|()| self.put(&self.buffer))
    }
}

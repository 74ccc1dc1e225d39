//! The calls that give a sender and a receiver together.

use std::os::fd::{AsRawFd, IntoRawFd, RawFd};

use nearwire::{Address, embed};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::class::{end_class, try_open};
use super::receiving::{Receiver, iterates_itself, source_methods};
use super::sending::Sender;
use crate::error::OrRaise;
use crate::handle::end::End;
use crate::handle::local_peer::{LocalPeer, Side};
use crate::handle::shared::Handle;
use crate::interpreter::{descriptor, threads};
use crate::signals::blocking;

type Pair = (Sender, Receiver);
type LibraryPair = (nearwire::Sender, nearwire::Receiver);

fn wrap((tx, rx): LibraryPair, peer: LocalPeer) -> Pair {
    (Sender::new(tx, peer.clone()), Receiver::new(rx, peer))
}

fn wrap_connected(ends: LibraryPair) -> Pair {
    let peer = LocalPeer::named(ends.0.address(), Side::Connector);
    wrap(ends, peer)
}

fn wrap_accepted(ends: LibraryPair, listener: &Handle<nearwire::Listener>) -> Pair {
    wrap(ends, listener.local_peer.clone())
}

impl End for nearwire::Listener {
    fn address(&self) -> &Address {
        self.address()
    }

    fn local_peer(&self) -> LocalPeer {
        LocalPeer::named(self.address(), Side::Owner)
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }
}

end_class! {
    /// The owner of a name that others `connect` to.
    Listener, nearwire::listen
}
source_methods!(Listener, accept, try_accept, Pair, wrap_accepted);
iterates_itself!(Listener);

/// Becomes the owner of a name that others `connect` to.
#[pyfunction]
pub fn listen(py: Python<'_>, address: &str) -> PyResult<Listener> {
    Listener::open(py, address)
}

/// Connects both ways to a name on which someone listens, or will within 5 s.
#[pyfunction]
pub fn connect(py: Python<'_>, address: &str) -> PyResult<Pair> {
    blocking(py, || nearwire::connect(address)).map(wrap_connected)
}

#[pyfunction]
pub fn _try_connect(py: Python<'_>, address: &str, waited: f64) -> PyResult<Option<Pair>> {
    Ok(try_open(py, address, waited, nearwire::connect)?.map(wrap_connected))
}

/// Makes both ends of a one-way channel without a name.
#[pyfunction]
#[pyo3(signature = (scheme="shm"))]
pub fn channel(py: Python<'_>, scheme: &str) -> PyResult<Pair> {
    blocking(py, || nearwire::channel(scheme)).map(|ends| wrap(ends, LocalPeer::pair()))
}

/// Starts a program with a two-way connection to it, and gives its `subprocess.Popen` and the
/// ends. There, `parent` gives the other ends. Further options go to `Popen`.
#[pyfunction]
#[pyo3(signature = (args, scheme="shm", **options))]
pub fn spawn<'py>(
    args: &Bound<'py, PyAny>,
    scheme: &str,
    options: Option<&Bound<'py, PyDict>>,
) -> PyResult<(Bound<'py, PyAny>, Sender, Receiver)> {
    threads::allow_exit();
    let py = args.py();
    let options = options.map_or_else(|| Ok(PyDict::new(py)), PyDictMethods::copy)?;
    let option = |name| Ok::<_, PyErr>(options.get_item(name)?.filter(|value| !value.is_none()));
    let base_environment = match option("env")? {
        Some(given) => given,
        None => py.import("os")?.getattr("environ")?,
    };
    let environment = py.get_type::<PyDict>().call1((base_environment,))?;
    let started = embed::spawn_with(scheme, |name, value, fds| {
        let pass_fds = PyList::new(py, fds.iter().map(AsRawFd::as_raw_fd))?;
        if let Some(given) = option("pass_fds")? {
            pass_fds.call_method1("extend", (given,))?;
        }
        environment.set_item(name, value)?;
        options.set_item("env", environment)?;
        options.set_item("pass_fds", pass_fds)?;
        let child = py.import("subprocess")?.call_method("Popen", (args,), Some(&options))?;
        PyResult::Ok((child.getattr("pid")?.extract()?, child))
    });
    let (child, tx, rx) = started.or_raise(py)??;
    let (tx, rx) = wrap((tx, rx), LocalPeer::default());
    Ok((child, tx, rx))
}

/// The ends to a child of `multiprocessing`, and a descriptor for the caller to pass on and close.
#[pyfunction]
pub fn _child_connection(py: Python<'_>, address: &str) -> PyResult<(Sender, Receiver, RawFd)> {
    let (tx, rx, fd) = blocking(py, || embed::child_connection(address))?;
    let (tx, rx) = wrap((tx, rx), LocalPeer::default());
    Ok((tx, rx, fd.into_raw_fd()))
}

/// That child's ends. The caller keeps the descriptor.
#[pyfunction]
pub fn _parent_connection(address: &str, fd: &Bound<'_, PyAny>) -> PyResult<Pair> {
    let copy = descriptor::borrow(fd)?.try_clone_to_owned()?;
    let ends = blocking(fd.py(), || embed::parent_connection(address, copy))?;
    Ok(wrap(ends, LocalPeer::default()))
}

/// In a program started by `spawn`, gives the connection to its parent. It works once.
#[pyfunction]
pub fn parent(py: Python<'_>) -> PyResult<Pair> {
    blocking(py, nearwire::parent).map(|ends| wrap(ends, LocalPeer::default()))
}

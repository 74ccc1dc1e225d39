//! The ways to get ends other than by their classes.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nearwire::{Address, ErrorKind, embed};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::error::{OrRaise, complain};
use crate::handle::seconds;
use crate::link::{Link, Side};
use crate::signals::blocking;
use crate::sinks::Sender;
use crate::sources::{Listener, Receiver};
use crate::threads;

pub type Pair = (Sender, Receiver);

type LibraryPair = (nearwire::Sender, nearwire::Receiver);

pub fn pair((tx, rx): LibraryPair, link: Link) -> Pair {
    (Sender::new(tx, link.clone()), Receiver::new(rx, link))
}

fn connected(ends: LibraryPair) -> Pair {
    let link = Link::named(ends.0.address(), Side::Visitor);
    pair(ends, link)
}

/// One attempt to open an end, for `nearwire.aio`.
pub fn attempt<T: Send>(
    py: Python<'_>,
    address: &str,
    waited: f64,
    open: impl FnOnce(Address) -> nearwire::Result<T> + Send,
) -> PyResult<Option<T>> {
    let waited = seconds(Some(waited))?.unwrap_or(Duration::MAX);
    py.detach(|| embed::try_open(address, waited, open)).or_raise(py)
}

pub fn duplicate(fd: RawFd) -> PyResult<OwnedFd> {
    if fd < 0 {
        return Err(PyValueError::new_err("a descriptor cannot be negative"));
    }
    // SAFETY: the call takes any number, and at worst fails. It gives none of the standard three.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => Err(std::io::Error::last_os_error().into()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Becomes the owner of a name that others `connect` to.
#[pyfunction]
pub fn listen(py: Python<'_>, address: &str) -> PyResult<Listener> {
    Listener::open(py, address)
}

/// Connects both ways to a name on which someone listens, or will within 5 s.
#[pyfunction]
pub fn connect(py: Python<'_>, address: &str) -> PyResult<Pair> {
    blocking(py, || nearwire::connect(address)).map(connected)
}

#[pyfunction]
pub fn _try_connect(py: Python<'_>, address: &str, waited: f64) -> PyResult<Option<Pair>> {
    Ok(attempt(py, address, waited, nearwire::connect)?.map(connected))
}

/// Makes both ends of a one-way channel without a name.
#[pyfunction]
#[pyo3(signature = (scheme="shm"))]
pub fn channel(py: Python<'_>, scheme: &str) -> PyResult<Pair> {
    blocking(py, || nearwire::channel(scheme)).map(|ends| pair(ends, Link::pair()))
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
    let given = |name| Ok::<_, PyErr>(options.get_item(name)?.filter(|value| !value.is_none()));
    let environment = given("env")?.map_or_else(|| py.import("os")?.getattr("environ"), Ok)?;
    let environment = py.get_type::<PyDict>().call1((environment,))?;
    let started = embed::spawn_with(scheme, |name, value, fds| {
        let kept = PyList::new(py, fds.iter().map(AsRawFd::as_raw_fd))?;
        given("pass_fds")?.map(|more| kept.call_method1("extend", (more,))).transpose()?;
        environment.set_item(name, value)?;
        options.set_item("env", environment)?;
        options.set_item("pass_fds", kept)?;
        py.import("subprocess")?.call_method("Popen", (args,), Some(&options))
    });
    let (child, tx, rx) = started.or_raise(py)??;
    let (tx, rx) = pair((tx, rx), Link::default());
    Ok((child, tx, rx))
}

/// In a program started by `spawn`, gives the connection to its parent. It works once.
#[pyfunction]
pub fn parent(py: Python<'_>) -> PyResult<Pair> {
    blocking(py, nearwire::parent).map(|ends| pair(ends, Link::default()))
}

enum Travelling {
    Sender(Box<nearwire::Token<nearwire::Sender>>),
    Receiver(Box<nearwire::Token<nearwire::Receiver>>),
}

/// An end on its way across a fork. One process opens the token, and the other closes it.
#[pyclass(frozen, generic, module = "nearwire")]
pub struct Token(Mutex<Option<Travelling>>);

impl Token {
    pub fn sender(token: nearwire::Token<nearwire::Sender>) -> Self {
        Self(Some(Travelling::Sender(token.into())).into())
    }

    pub fn receiver(token: nearwire::Token<nearwire::Receiver>) -> Self {
        Self(Some(Travelling::Receiver(token.into())).into())
    }
}

#[pymethods]
impl Token {
    /// Makes the end this process's own. Only one process can.
    fn open<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let token = self.0.lock().take();
        match token.ok_or_else(|| complain(py, ErrorKind::Closed, "this token is closed"))? {
            Travelling::Sender(token) => {
                Sender::new(blocking(py, || token.open())?, Link::default()).into_bound_py_any(py)
            }
            Travelling::Receiver(token) => {
                Receiver::new(blocking(py, || token.open())?, Link::default()).into_bound_py_any(py)
            }
        }
    }

    /// Gives up this process's copy.
    fn close(&self) {
        *self.0.lock() = None;
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}

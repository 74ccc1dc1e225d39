//! Hands an end to a forked child.

use nearwire::ErrorKind;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::receiving::Receiver;
use super::sending::Sender;
use crate::error::{self, OrRaise};
use crate::handle::local_peer::LocalPeer;
use crate::signals::blocking;

enum EndToken {
    Sender(Box<nearwire::Token<nearwire::Sender>>),
    Receiver(Box<nearwire::Token<nearwire::Receiver>>),
}

/// An end on its way across a fork. One process opens the token, and the other closes it.
#[pyclass(frozen, generic, module = "nearwire")]
pub struct Token(Mutex<Option<EndToken>>);

macro_rules! into_token {
    ($(#[$doc:meta])* $end:ident) => {
        #[pymethods]
        impl $end {
            $(#[$doc])*
            fn into_token(&self, py: Python<'_>) -> PyResult<Token> {
                let end = self.0.take_end(py)?;
                self.0.local_peer.split();
                let token = py.detach(|| end.into_token()).or_raise(py)?;
                Ok(Token(Mutex::new(Some(EndToken::$end(Box::new(token))))))
            }
        }
    };
}

into_token! {
    /// Turns this end into a token that can cross a fork.
    Sender
}

into_token! {
    /// Turns this end into a token that can cross a fork. It must not own a name.
    Receiver
}

#[pymethods]
impl Token {
    /// Makes the end this process's own. Only one process can.
    fn open<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let token = self.0.lock().take();
        match token {
            Some(EndToken::Sender(token)) => {
                let tx = blocking(py, || token.open())?;
                Sender::new(tx, LocalPeer::default()).into_bound_py_any(py)
            }
            Some(EndToken::Receiver(token)) => {
                let rx = blocking(py, || token.open())?;
                Receiver::new(rx, LocalPeer::default()).into_bound_py_any(py)
            }
            None => Err(error::new(py, ErrorKind::Closed, "this token is closed")),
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

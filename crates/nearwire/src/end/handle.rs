//! The steps that every public call takes: it refuses a forked child, and names itself and the
//! address in its error.

use std::fmt;
use std::os::fd::BorrowedFd;

use crate::address::Address;
use crate::address::options::Wait;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::watched::{Fetch, Watched};
use nearwire_sys::fork::Origin;

/// The state of an end, with its owner and its address.
pub struct Handle<T> {
    pub inner: T,
    /// The process that may use the end. A forked child has a copy of every end, and must leave it
    /// alone. `None` once the end is closed, and while it is inside a token.
    pub owner: Option<Origin>,
    pub address: Address,
}

impl<T> Handle<T> {
    pub fn new(inner: T, address: Address) -> Self {
        Self { inner, owner: Some(Origin::here()), address }
    }

    #[inline(always)]
    pub fn is_owned(&self) -> bool {
        self.owner.is_some_and(Origin::is_here)
    }

    /// Makes the end nobody's, and says whether it was this process's to close.
    pub fn give_up(&mut self) -> bool {
        self.owner.take().is_some_and(Origin::is_here)
    }

    /// Runs the public call `name`.
    #[inline(always)]
    pub fn call<'a, R>(
        &'a mut self,
        name: &'static str,
        run: impl FnOnce(&'a mut T) -> Result<R>,
    ) -> Result<R> {
        let result =
            if self.is_owned() { run(&mut self.inner) } else { Err(Error::of(ErrorKind::Forked)) };
        result.map_err(|error| error.at(&self.address.redacted, name))
    }

    /// Runs `close`, unless the end is closed already or belongs to another process.
    pub fn close(&mut self, close: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        if !self.give_up() {
            return Ok(());
        }
        close(&mut self.inner).map_err(|error| error.at(&self.address.redacted, "close"))
    }
}

impl<E: Fetch> Handle<Watched<E>> {
    /// Runs the public call `name`, which takes the next item.
    #[inline(never)]
    pub fn take(&mut self, name: &'static str, mut deadline: Deadline) -> Result<E::Item> {
        self.call(name, |watched| watched.take(&mut deadline))
    }

    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        self.call("descriptor", Watched::descriptor)
    }

    /// Whether a fast path may go straight to the transport: this process owns the end, and no item
    /// that was fetched ahead has to come first.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        self.inner.ahead.is_none() && self.is_owned()
    }

    /// As for [`Pollable::shares_cpu`](crate::wait::watched::Pollable::shares_cpu), and `None` if
    /// this end must not spin.
    pub fn shares_cpu(&self) -> Option<bool> {
        let may_spin = self.is_owned() && self.address.options.wait != Wait::Sleep;
        if may_spin { self.inner.end.shares_cpu() } else { None }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// Makes a public end [`Waitable`](crate::WaitSet). `$handle` is its field with the [`Handle`], and
/// `$released` an `Option` field that a receive empties first. In a forked child the end counts as
/// ready, so that its next call gives `Forked`.
macro_rules! waitable {
    ($end:ty, $handle:tt $(, $released:ident)?) => {
        impl $crate::wait::set::Waitable for $end {}

        impl $crate::wait::set::WaitSource for $end {
            fn is_ready(&mut self, asks_kernel: bool) -> bool {
                $(self.$released = None;)?
                !self.$handle.is_owned() || self.$handle.inner.is_ready(asks_kernel)
            }

            fn shares_cpu(&self) -> Option<bool> {
                self.$handle.shares_cpu()
            }

            fn arm(&mut self) -> Option<$crate::wait::wakeup::Wakeup<'_>> {
                $crate::wait::watched::Pollable::arm(&mut self.$handle.inner.end)
            }
        }
    };
}
pub(crate) use waitable;

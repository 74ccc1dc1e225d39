//! Which process an end belongs to, and how it changes hands.

use std::os::fd::OwnedFd;

use crate::sys::fd;
use crate::sys::fork::Origin;
use crate::sys::private::Pass;
use crate::{Error, ErrorKind, Result};

/// A [`Sender`](crate::Sender) or [`Receiver`](crate::Receiver) on its way across a `fork`.
///
/// After the fork one process opens the token and the other drops it. The peer notices nothing,
/// unless every copy is dropped: then it finds this end lost.
#[derive(Debug)]
pub struct Token<End> {
    // Dropped before the descriptor that it is for.
    pub(crate) pass: Option<Pass>,
    pub(crate) end: End,
    pub(crate) ticket: OwnedFd,
}

/// A descriptor that can be read once, by whichever process comes first.
pub(crate) fn ticket() -> Result<OwnedFd> {
    fd::event(1)
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Tenure {
    Of(Origin),
    /// Nobody's: inside a token, or closed.
    Travelling,
}

impl Tenure {
    pub fn redeem(ticket: &OwnedFd) -> Result<Self> {
        match rustix::io::read(ticket, &mut [0; 8]) {
            Ok(_) => Ok(Self::Of(Origin::here())),
            Err(_) => Err(Error::new(ErrorKind::InUse, "another process has opened this token")
                .remedy("open it on one side of the fork, and drop it on the other")),
        }
    }

    /// Makes the end nobody's, and says whether it was this process's to close.
    pub fn end(&mut self) -> bool {
        std::mem::replace(self, Self::Travelling).is_here()
    }

    #[inline(always)]
    pub fn is_here(self) -> bool {
        matches!(self, Self::Of(origin) if origin.is_here())
    }

    #[inline(always)]
    pub fn check(self) -> Result<()> {
        if self.is_here() { Ok(()) } else { Err(Error::of(ErrorKind::Forked)) }
    }
}

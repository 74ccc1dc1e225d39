//! How an end changes hands across a `fork`.

use nearwire_sys::close_on_fork::Pass;
use nearwire_sys::event::EventFd;
use nearwire_sys::fork::Origin;

use crate::end::handle::Handle;
use crate::error::{Error, ErrorKind, Result};

/// A [`Sender`](crate::Sender) or [`Receiver`](crate::Receiver) on its way across a `fork`.
///
/// After the fork one process opens the token and the other drops it. The peer notices nothing,
/// unless every copy is dropped: then it finds this end lost.
#[derive(Debug)]
pub struct Token<End> {
    /// Keeps the end's descriptor open in a forked child. It must be dropped before that descriptor.
    pub(super) pass: Option<Pass>,
    pub(super) end: End,
    /// An eventfd that can be read once, by whichever process opens the token first.
    pub(super) claim: EventFd,
}

/// Has the transport `prepare` for the move, and leaves the end without an owner. Gives the token's
/// `claim`.
pub(super) fn depart<T>(
    handle: &mut Handle<T>,
    prepare: impl FnOnce(&mut T) -> Result<()>,
) -> Result<EventFd> {
    let claim = handle.call("into_token", |inner| {
        let claim = EventFd::new()?;
        claim.set();
        prepare(inner).map(|()| claim)
    })?;
    handle.owner = None;
    Ok(claim)
}

/// Makes the end this process's, unless another was first, and has the transport `resume` here.
pub(super) fn arrive<T>(
    handle: &mut Handle<T>,
    claim: &EventFd,
    resume: impl FnOnce(&mut T) -> Result<()>,
) -> Result<()> {
    if !claim.take() {
        let error = Error::new(ErrorKind::InUse, "another process has opened this token")
            .remedy("open it on one side of the fork, and drop it on the other");
        return Err(error.at(&handle.address.redacted, "open"));
    }
    handle.owner = Some(Origin::here());
    handle.call("open", resume)
}

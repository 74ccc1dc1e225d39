//! What a handle needs to know of the end that it wraps.

use nearwire::{Address, Result};

use super::local_peer::LocalPeer;

/// One of the library's ends.
pub trait End: Sized + Send + 'static {
    /// Whether messages go into it, so that its peer must learn how its program ended.
    const IS_SINK: bool = false;

    /// Whether it aborts if it is dropped or left open, even by a program that ends well.
    const MUST_BE_CLOSED: bool = false;

    /// Whether a second one can open its address and do the same work, so that it can be pickled.
    const CAN_REOPEN: bool = false;

    fn address(&self) -> &Address;

    /// For an end that was opened by its address: whether this process also has its peer.
    fn local_peer(&self) -> LocalPeer {
        LocalPeer::default()
    }

    /// Whether it gives jobs or requests, which await an `ack` or an answer.
    fn needs_settling(&self) -> bool {
        false
    }

    /// The values of its numeric properties, such as `senders`. The handle keeps a copy, so that
    /// they can be read while another thread waits in the end.
    fn counts(&self) -> [u64; 2] {
        [0; 2]
    }

    fn close(self) -> Result<()>;

    /// Like [`close`](Self::close), when closing has made another thread's call raise `Closed`.
    fn close_after_stop(self) -> Result<()> {
        self.close()
    }

    /// Leaves for a program that has failed. That program has its own error, so none is reported.
    fn abort(self) {}
}

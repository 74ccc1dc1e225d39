//! What a receiving end does to each message that did not come straight through `shm`: it takes the
//! stamp off, compares the schema, and corrects what the transport cannot know of the sender.

use nearwire_sys::clock::Tick;
use nearwire_sys::process::user_of;
use rustix::process::geteuid;

use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::message::peer::Source;
use crate::message::{parts, stamp};

#[derive(Debug)]
pub struct Inspector {
    reads_stamps: bool,
    schema: Option<Box<str>>,
    /// Whether the transport's peer is a broker, which only passes messages on.
    is_relayed: bool,
    /// Whether this process made both ends. The kernel then names it as the peer, wherever the
    /// sender has gone since.
    pub made_both_ends: bool,
    /// The child that is the sender, and when its user was last checked.
    child: Option<(u32, Tick)>,
    /// Whether that child has been seen to run as another user.
    has_foreign_child: bool,
    /// With `?trust`.
    trusts_all: bool,
}

impl Inspector {
    /// `None` on `shm`, which knows its senders and compares schemas when they connect.
    pub fn new(address: &Address) -> Option<Self> {
        address.is_remote().then(|| Self {
            reads_stamps: stamp::is_in_band(address),
            schema: address.schema().map(Into::into),
            is_relayed: address.scheme() == Scheme::Shm,
            made_both_ends: false,
            child: None,
            has_foreign_child: false,
            trusts_all: address.options.trust,
        })
    }

    /// Trusts the sender, which is this child, only until it is seen to run as another user.
    pub fn watch_child(&mut self, pid: u32) {
        self.child = Some((pid, Tick::STALE));
        self.has_foreign_child = user_of(pid) != Some(geteuid().as_raw());
    }

    /// Fails with `Incompatible` if the message's sender has another schema.
    #[inline]
    pub fn inspect(&mut self, message: &mut Message) -> Result<()> {
        // A child can drop its privileges at any time. Only objects and tables depend on trust.
        if let Some((pid, checked)) = &mut self.child
            && parts::may_have_parts(message)
            && std::mem::replace(checked, Tick::now()) != *checked
        {
            self.has_foreign_child |= user_of(*pid).is_some_and(|user| user != geteuid().as_raw());
        }
        let source = message.source_mut();
        if self.is_relayed {
            *source = Source::default();
        }
        if self.made_both_ends {
            source.pid = 0;
        }
        source.is_trusted &= !self.has_foreign_child;
        source.trusts_all = self.trusts_all;
        let theirs = if self.reads_stamps { message.take_stamp() } else { None };
        match (&self.schema, theirs) {
            (Some(ours), Some(theirs)) if ours.as_bytes() != theirs => {
                Err(Error::other_schema(ours, "the peer", &String::from_utf8_lossy(theirs)))
            }
            _ => Ok(()),
        }
    }
}

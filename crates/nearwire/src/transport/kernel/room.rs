//! Why a sender that leaves asks the kernel for more room.

/// What a sender that leaves needs more room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// The rest of a message. Some room is still kept back.
    ForTail,
    /// The sign of an abort.
    ForSign,
}

//! The messages that end a stream where the scheme cannot: an empty one, or [`ABORT_MARK`].

use nearwire_wire::frame::Framing;

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};

/// The message that marks an abort. A writer splits data that would make just this message.
pub const ABORT_MARK: &[u8; 8] = b"\xffNWcut\x00\xc1";

/// Whether the end of a stream on `address` needs a mark. It fails if there can be no stream.
pub fn needs_end_mark(address: &Address, call: &'static str) -> Result<bool> {
    let capabilities = address.scheme().capabilities();
    if !capabilities.reliable || address.options.framing == Framing::Lines {
        let cause = "udp and ?framing=lines would not keep a stream's bytes as they are";
        let error =
            Error::new(ErrorKind::Unsupported, cause).remedy("use tcp://, or ?framing=none");
        return Err(error.at(&address.redacted, call));
    }
    Ok(!capabilities.tells_close)
}

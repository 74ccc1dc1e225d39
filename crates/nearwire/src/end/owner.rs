//! Which process may use an end. A forked child has a copy of every end, and must leave it alone.

use nearwire_sys::fork::Origin;

use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub enum Owner {
    Process(Origin),
    /// The end is closed, or inside a token.
    Nobody,
}

impl Owner {
    pub fn this_process() -> Self {
        Self::Process(Origin::here())
    }

    /// Makes the end nobody's, and says whether it was this process's to close.
    pub fn give_up(&mut self) -> bool {
        std::mem::replace(self, Self::Nobody).is_here()
    }

    #[inline(always)]
    pub fn is_here(self) -> bool {
        matches!(self, Self::Process(origin) if origin.is_here())
    }

    #[inline(always)]
    pub fn check(self) -> Result<()> {
        if self.is_here() { Ok(()) } else { Err(Error::of(ErrorKind::Forked)) }
    }
}

//! The duty to answer one request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::UNANSWERED;
use crate::end::Limit;
use crate::sys::fork::Origin;
use crate::{Address, Error, ErrorKind, Loan, Result};

const LONGEST_REASON: usize = 4096;

/// Sends a reply or a reason. A connection that is lost is no error, since the client learns of it.
type Back = Box<dyn Fn(Result<&[u8], &str>) -> Result<()> + Send + Sync>;

/// Dropping it fails the call.
pub struct Slip {
    back: Back,
    is_answered: AtomicBool,
    origin: Origin,
    limit: Limit,
    address: Arc<str>,
}

impl Slip {
    pub fn new(address: &Address, back: Back) -> Self {
        let (limit, address) = (Limit::of(&address.options), address.text.clone());
        Self { back, is_answered: false.into(), origin: Origin::here(), limit, address }
    }

    pub fn loan(&self, len: usize) -> Result<Loan> {
        self.vet(len)
            .and_then(|()| Loan::private(len))
            .map_err(|error| error.at(&self.address, "loan"))
    }

    /// If a reply cannot be sent, the client gets the same error as the caller.
    pub fn answer(&self, answer: Result<&[u8], &str>) -> Result<()> {
        let sent = self.origin.check().and_then(|()| {
            if self.is_answered.swap(true, Ordering::Relaxed) {
                return Err(Error::new(ErrorKind::InvalidData, "this request has been answered"));
            }
            let answer = answer.map_err(|reason| {
                let end = (0..=LONGEST_REASON.min(reason.len()))
                    .rfind(|&end| reason.is_char_boundary(end));
                &reason[..end.unwrap_or(0)]
            });
            self.vet(answer.map_or(0, <[u8]>::len)).and_then(|()| (self.back)(answer)).inspect_err(
                |error| {
                    let _ = (self.back)(Err(&format!(
                        "it could not send its reply: {}",
                        error.cause()
                    )));
                },
            )
        });
        sent.map_err(|error| error.at(&self.address, "reply"))
    }

    pub fn dismiss(&self) {
        let _ = self.answer(Err(UNANSWERED));
    }

    fn vet(&self, len: usize) -> Result<()> {
        if len <= self.limit.bytes { Ok(()) } else { Err(self.limit.error(len as u64)) }
    }
}

impl Drop for Slip {
    fn drop(&mut self) {
        if !*self.is_answered.get_mut() {
            self.dismiss();
        }
    }
}

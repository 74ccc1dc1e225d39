//! Loans: messages that are written in place, and then sent.

use std::ffi::c_void;
use std::ptr::null_mut;

use crate::arguments::required;
use crate::pool::{self, Pool, Pooled};
use crate::status::{Outcome, free, guard, nw_status};

/// A message being written in place. Freed instead of sent, it sends nothing.
pub struct nw_loan(pub nearwire::Loan);

impl Pooled for nw_loan {
    fn pool() -> &'static Pool<Self> {
        static POOL: Pool<nw_loan> = Pool::new();
        &POOL
    }
}

/// The bytes to fill, until the loan is sent or freed. On shm:// they are aligned to 64 bytes, and
/// hold what an earlier message left there. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_loan_data(loan: Option<&mut nw_loan>) -> *mut c_void {
    loan.map_or(null_mut(), |loan| loan.0.as_mut_ptr().cast())
}

/// How many bytes a loan has. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_loan_size(loan: Option<&nw_loan>) -> usize {
    loan.map_or(0, |loan| loan.0.len())
}

/// Shortens a loan to `size` bytes, if it is longer.
#[unsafe(no_mangle)]
extern "C" fn nw_loan_truncate(loan: Option<&mut nw_loan>, size: usize) -> nw_status {
    guard(|| {
        required(loan, "loan")?.0.truncate(size);
        Ok(())
    })
}

/// Frees a loan without sending it.
#[unsafe(no_mangle)]
extern "C" fn nw_loan_free(loan: Option<pool::Box<nw_loan>>) {
    free(loan);
}

/// If `send` gets the loan sent, frees it and makes the caller's pointer null. Otherwise the caller
/// keeps the loan, and can try again.
pub fn consume_if_sent<T>(
    pointer: Option<&mut Option<pool::Box<nw_loan>>>,
    send: impl FnOnce(&mut nearwire::Loan) -> nearwire::Result<T>,
) -> Outcome<T> {
    let pointer = required(pointer, "loan")?;
    let loan = required(pointer.as_deref_mut(), "*loan")?;
    let result = send(&mut loan.0);
    if loan.0.is_sent() {
        *pointer = None;
    }
    Ok(result?)
}

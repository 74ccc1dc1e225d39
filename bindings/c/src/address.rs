//! The parts of an address.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStringExt;
use std::ptr::{null, null_mut};

use nearwire::Address;

use crate::arguments::{required, utf8};
use crate::results::to_c;
use crate::status::{guard, nw_status};

/// The parts of an address. Later versions may add fields at the end.
#[repr(C)]
pub struct nw_address {
    /// Such as "shm".
    scheme: *const c_char,
    /// What stands between "://" and "?".
    name: *const c_char,
    /// The name, percent-decoded, for the schemes whose names are paths. Empty if it holds a NUL.
    path: *const c_char,
    /// The address without its credentials, for a log.
    redacted: *const c_char,
    /// How many senders a receiver waits for before it is NW_CLOSED, or 0 without ?senders.
    expected_senders: usize,
    /// The longest message that the address allows, in bytes. The kernel may allow less.
    message_limit: usize,
    /// The name that ?schema gives to what the messages hold, or null.
    schema: *const c_char,
}

/// The struct that C sees, and the strings that it points to. `public` comes first, so a pointer
/// to it is also a pointer to the whole.
#[repr(C)]
struct Owned {
    public: nw_address,
    _strings: [CString; 4],
    _schema: Option<CString>,
}

impl From<Address> for Owned {
    fn from(address: Address) -> Self {
        let scheme = to_c(address.scheme().capabilities().name);
        let name = to_c(address.name());
        let path = CString::new(address.path().into_os_string().into_vec()).unwrap_or_default();
        let redacted = to_c(address.redacted());
        let schema = address.schema().map(to_c);
        let public = nw_address {
            scheme: scheme.as_ptr(),
            name: name.as_ptr(),
            path: path.as_ptr(),
            redacted: redacted.as_ptr(),
            expected_senders: address.expected_senders().unwrap_or(0),
            message_limit: address.message_limit(),
            schema: schema.as_ref().map_or(null(), |schema| schema.as_ptr()),
        };
        Self { public, _strings: [scheme, name, path, redacted], _schema: schema }
    }
}

/// Checks an address, and gives its parts. It opens nothing. Free the result with nw_address_free.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_address_parse(
    address: *const c_char,
    out: Option<&mut MaybeUninit<*mut nw_address>>,
) -> nw_status {
    guard(|| {
        let out = required(out, "out")?.write(null_mut());
        // SAFETY: the caller passes a string.
        let address = Address::parse(unsafe { utf8(address, "address") }?)?;
        *out = Box::into_raw(Box::new(Owned::from(address))).cast();
        Ok(())
    })
}

/// Frees what nw_address_parse gave, with its strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_address_free(address: *mut nw_address) {
    if !address.is_null() {
        // SAFETY: the caller gives up a pointer from `nw_address_parse`, which boxed an `Owned`.
        drop(unsafe { Box::from_raw(address.cast::<Owned>()) });
    }
}

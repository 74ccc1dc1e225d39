//! What each scheme can do.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use nearwire::{Address, Capabilities, Scheme};

use crate::arguments::{required, utf8};
use crate::results::to_c;
use crate::status::{guard, nw_status};

/// What a scheme can do with its default options. Later versions may add fields at the end.
#[repr(C)]
pub struct nw_capabilities {
    /// How the scheme is written in an address.
    name: *const c_char,
    /// The `option_count` options that its addresses take, besides wait and max_message.
    options: *const *const c_char,
    option_count: usize,
    /// The longest message in bytes, with the kernel's usual settings. nw_sender_max_message gives
    /// the real limit.
    max_message: usize,
    /// Whether nw_receiver_open works.
    named: bool,
    /// Whether nw_listen and nw_connect work.
    duplex: bool,
    /// Whether each sender's messages all arrive, in order, and a full channel holds it back.
    reliable: bool,
    /// Whether messages carry a tag.
    tags: bool,
    /// Whether a higher tag overtakes a lower one.
    priorities: bool,
    /// Whether several senders can use one name at once.
    many_senders: bool,
    /// Whether several receivers can share one name. Each message goes to one of them.
    many_receivers: bool,
    /// Whether the kernel object can be waited on with poll.
    pollable: bool,
    /// Whether descriptors can travel with a message.
    descriptors: bool,
    /// Whether queued messages can outlive both ends.
    persistent: bool,
    /// Whether file permissions decide who may use a name.
    permissions: bool,
    /// Whether it reaches other machines.
    network: bool,
    /// Whether a receiver learns that its senders have gone.
    tells_close: bool,
    /// Whether a peer's death always differs from its close.
    tells_death: bool,
}

/// The struct that C sees, and the strings that it points to. `public` comes first, so a pointer
/// to it is also a pointer to the whole.
#[repr(C)]
struct Owned {
    public: nw_capabilities,
    _name: CString,
    _options: Vec<CString>,
    _option_pointers: Vec<*const c_char>,
}

impl From<Capabilities> for Owned {
    fn from(can: Capabilities) -> Self {
        let name = to_c(can.name);
        let options: Vec<_> = can.options.iter().map(to_c).collect();
        let option_pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let public = nw_capabilities {
            name: name.as_ptr(),
            options: option_pointers.as_ptr(),
            option_count: option_pointers.len(),
            max_message: can.max_message,
            named: can.named,
            duplex: can.duplex,
            reliable: can.reliable,
            tags: can.tags,
            priorities: can.priorities,
            many_senders: can.many_senders,
            many_receivers: can.many_receivers,
            pollable: can.pollable,
            descriptors: can.descriptors,
            persistent: can.persistent,
            permissions: can.permissions,
            network: can.network,
            tells_close: can.tells_close,
            tells_death: can.tells_death,
        };
        Self { public, _name: name, _options: options, _option_pointers: option_pointers }
    }
}

/// The name of each scheme that has channels, padded with NULs. A name that leaves no room for one
/// fails the build.
static SCHEME_NAMES: [[u8; 16]; Scheme::ALL.len()] = {
    let mut names = [[0; 16]; Scheme::ALL.len()];
    let mut index = 0;
    while index < names.len() {
        let name = Scheme::ALL[index].capabilities().name.as_bytes();
        assert!(name.len() < names[index].len());
        names[index].split_at_mut(name.len()).0.copy_from_slice(name);
        index += 1;
    }
    names
};

/// The name of a scheme that has channels, counting from 0. Null past the last.
#[unsafe(no_mangle)]
extern "C" fn nw_scheme_name(index: usize) -> *const c_char {
    SCHEME_NAMES.get(index).map_or(null(), |name| name.as_ptr().cast())
}

/// Checks an address, or a bare scheme such as "mq", and tells what its scheme can do. It opens
/// nothing. Free the result with nw_capabilities_free.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_capabilities_of(
    address: *const c_char,
    out: Option<&mut MaybeUninit<*mut nw_capabilities>>,
) -> nw_status {
    guard(|| {
        let out = required(out, "out")?.write(null_mut());
        // SAFETY: the caller passes a string.
        let address = Address::parse(unsafe { utf8(address, "address") }?)?;
        let owned = Owned::from(address.scheme().capabilities());
        *out = Box::into_raw(Box::new(owned)).cast();
        Ok(())
    })
}

/// Frees what nw_capabilities_of gave, with its strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_capabilities_free(capabilities: *mut nw_capabilities) {
    if !capabilities.is_null() {
        // SAFETY: the caller gives up a pointer from `nw_capabilities_of`, which boxed an `Owned`.
        drop(unsafe { Box::from_raw(capabilities.cast::<Owned>()) });
    }
}

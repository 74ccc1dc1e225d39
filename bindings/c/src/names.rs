//! The list of live names on `shm://`.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;

use nearwire::{Kind, Status};

use crate::results::{return_handle, to_c};
use crate::status::{free, nw_status};

/// Stands for a count that cannot be read, because its process is another user's or in another
/// container.
pub const NW_UNKNOWN: u64 = u64::MAX;

/// What the owner of a name is.
#[repr(C)]
pub enum nw_name_kind {
    /// A receiver or a listener.
    NW_KIND_CHANNEL = 0,
    NW_KIND_SERVER = 1,
    NW_KIND_PUBLISHER = 2,
    NW_KIND_SUBSCRIBER = 3,
}

/// One owner of a name, or one participant of a topic. Each count may be NW_UNKNOWN. Later versions
/// may add fields at the end.
#[repr(C)]
pub struct nw_name {
    /// What follows "shm://".
    name: *const c_char,
    kind: nw_name_kind,
    /// Its process, or 0 if that is not known.
    pid: c_int,
    /// Tells it from every other, and from an earlier owner of the name.
    id: u64,
    /// Its senders, clients, subscribers or publishers.
    peers: u64,
    /// The messages that it has received or published.
    messages: u64,
    /// The messages that wait for it. For a publisher, those of the subscriber furthest behind.
    backlog: u64,
    /// The messages that it has missed. For a publisher, those of its present subscribers.
    drops: u64,
}

/// The names that were live at one moment.
pub struct nw_name_list(Vec<Entry>);

struct Entry {
    public: nw_name,
    /// Owns the text that `public.name` points to.
    _name: CString,
}

impl From<Status> for Entry {
    fn from(status: Status) -> Self {
        let name = to_c(status.name);
        let kind = match status.kind {
            Kind::Server => nw_name_kind::NW_KIND_SERVER,
            Kind::Publisher => nw_name_kind::NW_KIND_PUBLISHER,
            Kind::Subscriber => nw_name_kind::NW_KIND_SUBSCRIBER,
            _ => nw_name_kind::NW_KIND_CHANNEL,
        };
        let public = nw_name {
            name: name.as_ptr(),
            kind,
            pid: status.pid.unwrap_or(0) as c_int,
            id: status.id,
            peers: status.peers.unwrap_or(NW_UNKNOWN),
            messages: status.messages.unwrap_or(NW_UNKNOWN),
            backlog: status.backlog.unwrap_or(NW_UNKNOWN),
            drops: status.drops.unwrap_or(NW_UNKNOWN),
        };
        Self { public, _name: name }
    }
}

/// Lists the live names on shm://, sorted. Looking disturbs nobody, and works on stopped processes.
#[unsafe(no_mangle)]
extern "C" fn nw_names(out: Option<&mut MaybeUninit<Option<Box<nw_name_list>>>>) -> nw_status {
    return_handle(out, || {
        let entries = nearwire::names()?.into_iter().map(Entry::from);
        Ok(nw_name_list(entries.collect()))
    })
}

/// How many names a list has. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_name_list_size(list: Option<&nw_name_list>) -> usize {
    list.map_or(0, |list| list.0.len())
}

/// One name of a list, until the list is freed. Null past the end, and for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_name_list_get(list: Option<&nw_name_list>, index: usize) -> Option<&nw_name> {
    list?.0.get(index).map(|entry| &entry.public)
}

/// Frees a list and its names.
#[unsafe(no_mangle)]
extern "C" fn nw_name_list_free(list: Option<Box<nw_name_list>>) {
    free(list);
}

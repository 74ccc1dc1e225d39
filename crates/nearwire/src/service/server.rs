//! The serving side of request and reply.

use std::sync::Arc;

use super::request::Request;
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::handle::{Handle, waitable};
use crate::end::inspector::Inspector;
use crate::end::methods::receiving_methods;
use crate::error::Result;
use crate::message::limit::Limit;
use crate::message::stamp::Stamper;
use crate::transport::calls::Serving;
use crate::transport::open::{self, AnyServer};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::{Fetch, Pollable, Watched};

/// The owner of a name that [`Client`](crate::Client)s call. They are served in turn.
///
/// With `?shared`, any number of servers have one name, and each request goes to one that is free.
/// With the address of a broker or of NATS it is also one worker among any number, and connects again
/// by itself.
///
/// No client can hold a server up or make its calls fail: clients come, go, stop and die unnoticed.
///
/// ```
/// # let name = format!("shm://doc-server-{}", std::process::id());
/// let mut server = nearwire::Server::open(&name)?;
/// let serving = std::thread::spawn(move || {
///     let request = server.recv()?;
///     request.reply(&request.to_ascii_uppercase())
/// });
/// assert_eq!(&*nearwire::Client::open(&name)?.call(b"ping")?, b"PING");
/// serving.join().unwrap()?;
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
pub struct Server(pub(crate) Handle<Watched<Requests>>);

waitable!(Server, 0);
receiving_methods!(Server, 0, Request, "request");

/// The requests that come to a server.
pub(crate) struct Requests {
    transport: AnyServer,
    is_shared: bool,
    longest_reply: usize,
    stamper: Option<Arc<Stamper>>,
    inspector: Option<Inspector>,
}

impl Requests {
    /// The next request on any other transport, from a client that has no other schema.
    #[inline(never)]
    fn fetch_inspected(&mut self, deadline: &mut Deadline) -> Result<Request> {
        loop {
            let (mut message, responder) = self.transport.recv(deadline)?;
            let inspected = self.inspector.iter_mut().try_for_each(|by| by.inspect(&mut message));
            let request =
                Request::new(message, responder, self.longest_reply, self.stamper.clone());
            if inspected.is_ok() {
                return Ok(request);
            }
            // The stamp of an empty reply has this server's schema, on which the call then fails.
            let _ = request.reply(&[]);
        }
    }
}

impl Fetch for Requests {
    type Item = Request;

    #[inline(always)]
    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Request> {
        // This lets the `shm` receive be inlined.
        let AnyServer::Shm(server) = &mut self.transport else {
            return self.fetch_inspected(deadline);
        };
        let (message, responder) = server.recv(deadline)?;
        Ok(Request::new(message, responder, self.longest_reply, self.stamper.clone()))
    }

    /// Another server could have taken that request.
    fn may_fetch_unasked(&self) -> bool {
        !self.is_shared
    }
}

impl Pollable for Requests {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.transport.arm()
    }

    fn may_be_ready(&mut self) -> bool {
        self.transport.may_be_ready()
    }

    fn shares_cpu(&self) -> Option<bool> {
        self.transport.shares_cpu()
    }
}

impl Server {
    /// Becomes the owner of a name.
    pub fn open(address: impl AsRef<str>) -> Result<Self> {
        let address = Pattern::Service.parse(address.as_ref(), "open")?;
        let transport =
            open::server(&address).map_err(|error| error.at(&address.redacted, "open"))?;
        let limit = Limit::of(&address.options);
        let stamper = Stamper::new(&address, limit).map(Arc::new);
        let longest_reply = stamper.as_deref().map_or(limit, Stamper::limit).bytes;
        let inspector = Inspector::new(&address);
        let is_shared = address.options.shared;
        let requests = Requests { transport, is_shared, longest_reply, stamper, inspector };
        Ok(Self(Handle::new(Watched::new(requests), address)))
    }

    /// How many clients were connected during the last call. Through a broker or NATS it is 0.
    pub fn clients(&self) -> usize {
        self.0.inner.end.transport.clients()
    }

    /// Leaves, as dropping it does. It fails if a broker or NATS did not take an answer.
    pub fn close(mut self) -> Result<()> {
        self.close_in_place()
    }

    fn close_in_place(&mut self) -> Result<()> {
        self.0.close(|watched| {
            let closed = watched.end.transport.close();
            // Dropping a request that only a wait set has seen fails its call.
            watched.ahead = None;
            closed
        })
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self, call: &'static str, deadline: Deadline) -> Result<Request> {
        self.0.take(call, deadline)
    }
}

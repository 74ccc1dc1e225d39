//! The serving side of request and reply.

use super::request::Request;
use crate::address::Address;
use crate::address::pattern::Pattern;
use crate::end::handle::{Handle, waitable};
use crate::end::methods::receiving_methods;
use crate::error::Result;
use crate::transport::calls::Serving;
use crate::transport::open::{self, AnyServer};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::{Fetch, Pollable, Watched};

/// The owner of a name that [`Client`](crate::Client)s call. They are served in turn.
///
/// With the address of a broker or of NATS it is one worker among any number, and connects again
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
    longest_reply: usize,
}

impl Fetch for Requests {
    type Item = Request;

    #[inline(always)]
    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Request> {
        // The match lets the `shm` receive be inlined.
        let (message, responder) = match &mut self.transport {
            AnyServer::Shm(server) => server.recv(deadline),
            AnyServer::Other(server) => server.recv(deadline),
        }?;
        Ok(Request::new(message, responder, self.longest_reply))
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
        let requests = Requests { transport, longest_reply: address.options.max_message };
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

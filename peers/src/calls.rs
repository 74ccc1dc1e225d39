//! Request and reply, in Nearwire and in iceoryx2. The leader is the client.

use std::process::{Child, Command};

use anyhow::{Context, Result, bail};
use iceoryx2::active_request::ActiveRequest;
use iceoryx2::pending_response::PendingResponse;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::port::{client, server};
use iceoryx2::prelude::{PortFactory as _, *};
use iceoryx2::service::port_factory::request_response::PortFactory;
use nearwire::{Call, Client, Request, Server};
use nearwire_bench::{Job, Port};

use crate::iceoryx::node;
use crate::setting;

/// With `?idle=N`, that many more clients each make one call and then stay connected.
pub enum Service {
    Client { busy: Box<Client>, call: Option<Call>, _idle: Vec<Client> },
    Server(Box<Server>, Option<Request>),
}

fn name(leader: u32) -> String {
    format!("nearwire-peers/{leader}/calls")
}

impl Port for Service {
    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        crate::allow_all_descriptors()?;
        let child = follower.spawn()?;
        let open = || Client::open(format!("shm://{}", name(std::process::id())));
        let idle = (0..setting(job, "idle").unwrap_or(0)).map(|_| {
            let mut client = open()?;
            client.call(b"").map(|_| client)
        });
        let _idle = idle.collect::<Result<_, _>>()?;
        Ok((Self::Client { busy: open()?.into(), call: None, _idle }, child))
    }

    fn follow(job: &Job) -> Result<Self> {
        let mut server =
            Server::open(format!("shm://{}", name(std::os::unix::process::parent_id())))?;
        (0..setting(job, "idle").unwrap_or(0)).try_for_each(|_| server.recv()?.reply(b""))?;
        Ok(Self::Server(server.into(), None))
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        match self {
            Self::Client { busy, call, .. } => *call = Some(busy.start(message)?),
            Self::Server(_, request) => request.take().context("no request")?.reply(message)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        match self {
            Self::Client { busy, call, .. } => {
                into.copy_from_slice(&busy.wait(call.context("no call")?)?)
            }
            Self::Server(server, request) => into.copy_from_slice(request.insert(server.recv()?)),
        }
        Ok(())
    }
}

/// The settings that are tried. `pause` puts a spin hint between polls.
pub const SETTINGS: &[&str] =
    &["iceoryx2 calls?active=1", "iceoryx2 calls?active=1&pause", "iceoryx2 calls?active=2&pause"];

/// A type of fixed size, which is quicker there than a slice.
type Bytes = [u8; 64];

pub struct Iceoryx {
    side: Side,
    pauses: bool,
    _node: Node<ipc::Service>,
}

enum Side {
    Client(
        client::Client<ipc::Service, Bytes, (), Bytes, ()>,
        Option<PendingResponse<ipc::Service, Bytes, (), Bytes, ()>>,
    ),
    Server(
        server::Server<ipc::Service, Bytes, (), Bytes, ()>,
        Option<ActiveRequest<ipc::Service, Bytes, (), Bytes, ()>>,
    ),
}

impl Iceoryx {
    fn open(
        job: &Job,
        leader: u32,
        side: impl FnOnce(&PortFactory<ipc::Service, Bytes, (), Bytes, ()>) -> Result<Side>,
    ) -> Result<Self> {
        let node = node()?;
        let service = node
            .service_builder(&name(leader).as_str().try_into()?)
            .request_response::<Bytes, Bytes>()
            .max_clients(1)
            .max_servers(1)
            .max_active_requests_per_client(setting(job, "active").context("no active")?)
            .max_loaned_requests(1)
            .max_response_buffer_size(1)
            .max_borrowed_responses_per_pending_response(1)
            .enable_fire_and_forget_requests(true)
            .open_or_create()?;
        let side = side(&service)?;
        // What is sent before the server exists is dropped.
        while service.dynamic_config().number_of_servers() == 0 {
            std::thread::yield_now();
        }
        if let Side::Client(client, _) = &side {
            client.update_connections()?;
        }
        Ok(Self { side, pauses: job.subject.ends_with("&pause"), _node: node })
    }
}

impl Port for Iceoryx {
    fn lead(job: &Job, mut follower: Command) -> Result<(Self, Child)> {
        let child = follower.spawn()?;
        let port = Self::open(job, std::process::id(), |service| {
            Ok(Side::Client(service.client_builder().create()?, None))
        });
        Ok((port?, child))
    }

    fn follow(job: &Job) -> Result<Self> {
        Self::open(job, std::os::unix::process::parent_id(), |service| {
            Ok(Side::Server(
                service.server_builder().max_loaned_responses_per_request(1).create()?,
                None,
            ))
        })
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        match &mut self.side {
            Side::Client(client, pending) => {
                *pending = Some(client.send_copy(message.try_into()?)?)
            }
            Side::Server(_, request) => {
                request.take().context("no request")?.send_copy(message.try_into()?)?
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        loop {
            match &mut self.side {
                Side::Client(_, None) => bail!("no call"),
                Side::Client(_, pending @ Some(_)) => {
                    if let Some(reply) =
                        pending.as_ref().map(|pending| pending.receive()).transpose()?.flatten()
                    {
                        into.copy_from_slice(reply.payload());
                        drop(reply);
                        *pending = None;
                        return Ok(());
                    }
                }
                Side::Server(server, request) => {
                    if let Some(active) = server.receive()? {
                        into.copy_from_slice(request.insert(active).payload());
                        return Ok(());
                    }
                }
            }
            if self.pauses {
                std::hint::spin_loop();
            }
        }
    }
}

//! A request-response service. The leader is the client.

use anyhow::{Context, Result, bail};
use iceoryx2::active_request::ActiveRequest;
use iceoryx2::pending_response::PendingResponse;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::port::{client::Client, server::Server};
use iceoryx2::prelude::{Node, PortFactory, ipc};
use nearwire_bench::{Job, worker::connection::Connection};

use super::node;

/// A type of fixed size, which is quicker in iceoryx2 than a slice.
type Bytes = [u8; 64];
type Pending = PendingResponse<ipc::Service, Bytes, (), Bytes, ()>;
type Request = ActiveRequest<ipc::Service, Bytes, (), Bytes, ()>;

pub struct Service {
    side: Side,
    pauses: bool,
    _node: Node<ipc::Service>,
}

enum Side {
    Client(Client<ipc::Service, Bytes, (), Bytes, ()>, Option<Pending>),
    Server(Server<ipc::Service, Bytes, (), Bytes, ()>, Option<Request>),
}

impl Connection for Service {
    fn open(job: &Job, leads: bool) -> Result<Self> {
        let node = node::create()?;
        let service = node
            .service_builder(&"calls".try_into()?)
            .request_response::<Bytes, Bytes>()
            .max_clients(1)
            .max_servers(1)
            .max_active_requests_per_client(job.option("active").context("no active")?)
            .max_loaned_requests(1)
            .max_response_buffer_size(1)
            .max_borrowed_responses_per_pending_response(1)
            .enable_fire_and_forget_requests(true)
            .open_or_create()?;
        let side = if leads {
            let client = service.client_builder().create()?;
            // What is sent before the server exists is dropped.
            while service.dynamic_config().number_of_servers() == 0 {
                std::thread::yield_now();
            }
            client.update_connections()?;
            Side::Client(client, None)
        } else {
            let server = service.server_builder().max_loaned_responses_per_request(1).create()?;
            Side::Server(server, None)
        };
        Ok(Self { side, pauses: job.subject.ends_with("&pause"), _node: node })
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
                Side::Client(_, pending) => {
                    let Some(call) = pending else { bail!("no call") };
                    if let Some(reply) = call.receive()? {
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

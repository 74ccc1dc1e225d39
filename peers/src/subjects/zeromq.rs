//! ZeroMQ: a PAIR socket over `ipc://`, and a proxy between clients and workers over TCP.
//!
//! Both block and do not poll, because polling would starve ZeroMQ's I/O thread.

use anyhow::{Result, bail, ensure};
use nearwire_bench::experiments::broker::echo::{self, Broker};
use nearwire_bench::machine::limits::raise_descriptor_limit;
use nearwire_bench::results::job::{Job, Sample};
use nearwire_bench::worker::connection::Connection;
use nearwire_bench::worker::subprocess::{Subprocess, free_ports};

pub struct Pair(zmq::Socket);

impl Connection for Pair {
    fn open(_: &Job, leads: bool) -> Result<Self> {
        let socket = zmq::Context::new().socket(zmq::PAIR)?;
        socket.set_sndhwm(10_000)?;
        socket.set_rcvhwm(10_000)?;
        socket.set_sndbuf(4 << 20)?;
        let endpoint = format!("ipc://{}/zeromq", std::env::temp_dir().display());
        if leads {
            socket.bind(&endpoint)?;
            socket.set_linger(0)?;
        } else {
            socket.connect(&endpoint)?;
        }
        Ok(Self(socket))
    }

    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.0.send(message, 0)?)
    }

    #[inline(always)]
    fn recv(&mut self, into: &mut [u8]) -> Result<()> {
        recv(&self.0, into)
    }
}

#[inline(always)]
fn recv(socket: &zmq::Socket, into: &mut [u8]) -> Result<()> {
    ensure!(socket.recv_into(into, 0)? == into.len(), "a message has the wrong size");
    Ok(())
}

/// The endpoints of a proxy.
#[derive(Clone)]
struct Proxy {
    clients: String,
    workers: String,
}

/// Does a job of the experiment `broker`. The proxy is this program again, with the same job and
/// the two endpoints as its address.
pub fn measure_proxy(job: &Job) -> Result<Sample> {
    raise_descriptor_limit();
    if let Some((clients, workers)) = job.address.split_once(' ') {
        let context = zmq::Context::new();
        let (front, back) = (context.socket(zmq::ROUTER)?, context.socket(zmq::DEALER)?);
        // The round starts when the clients' port listens, so that one is bound last.
        back.bind(workers)?;
        front.bind(clients)?;
        zmq::proxy(&front, &back)?;
        bail!("the proxy has ended");
    }
    let ports: [u16; 2] = free_ports()?;
    let [clients, workers] = ports.map(|port| format!("tcp://127.0.0.1:{port}"));
    let proxy_job = Job { address: format!("{clients} {workers}"), ..job.clone() };
    let proxy = Subprocess::serve(&mut proxy_job.command()?, ports[0])?;
    echo::measure(job, &Proxy { clients, workers }, Some(proxy.id()))
}

fn connect(kind: zmq::SocketType, endpoint: &str) -> Result<zmq::Socket> {
    let socket = zmq::Context::new().socket(kind)?;
    socket.connect(endpoint)?;
    Ok(socket)
}

impl Broker for Proxy {
    fn client(&self, _: u64, size: usize) -> Result<impl FnMut(&[u8]) -> Result<bool>> {
        let (socket, mut reply) = (connect(zmq::REQ, &self.clients)?, vec![0; size]);
        Ok(move |request: &[u8]| {
            socket.send(request, 0)?;
            recv(&socket, &mut reply).map(|()| reply == request)
        })
    }

    fn worker(&self, size: usize) -> Result<impl FnMut() -> Result<()>> {
        let (socket, mut request) = (connect(zmq::REP, &self.workers)?, vec![0; size]);
        Ok(move || {
            recv(&socket, &mut request)?;
            Ok(socket.send(&request[..], 0)?)
        })
    }
}

//! The broker's thread, and its ways to peers.

mod hall;
mod listen;
mod memory;
mod socket;

use std::io;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Instant;

use nearwire::embed::Access;
use nearwire::{Address, Scheme};
use nearwire_net::{Door, Notice, Outbox, Stopper, Tls, context};
use nearwire_proactor::{Bytes, Options, Proactor};

use self::hall::{Entrance, Hall};
use crate::config::Config;
use crate::hub::{Greeting, Hub, Port, Protocol, write_frame};

/// What a peer is told when there is no descriptor for it.
const FULL_NATS: &[u8] = b"-ERR 'maximum connections exceeded'\r\n";
const FULL_FRAMES: &[u8] = b"\x1c\x01maximum connections exceeded";

pub enum Way {
    Socket(socket::Socket),
    Memory(Box<memory::Memory>),
}

impl Port for Way {
    fn outbox(&mut self) -> &mut Outbox {
        match self {
            Self::Socket(socket) => &mut socket.link.outbox,
            Self::Memory(memory) => &mut memory.outbox,
        }
    }

    fn backlog(&self) -> usize {
        match self {
            Self::Socket(socket) => socket.link.backlog(),
            Self::Memory(memory) => memory.backlog,
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Socket(socket) => socket.describe(),
            Self::Memory(_) => "a peer on shared memory".into(),
        }
    }

    fn frame(&mut self, tag: u8, payload: Bytes) {
        match self {
            Self::Socket(socket) => write_frame(&mut socket.link.outbox, tag, payload),
            Self::Memory(memory) => memory.push(tag, payload),
        }
    }

    fn discard(&mut self) {
        match self {
            Self::Socket(socket) => drop(socket.link.outbox.take()),
            Self::Memory(memory) => memory.discard(),
        }
    }
}

/// A running broker. Dropping it stops it without waiting for requests.
pub struct Broker {
    stopper: Stopper,
    thread: Option<JoinHandle<io::Result<()>>>,
    addresses: Vec<String>,
    backend: String,
}

impl Broker {
    /// Returns once it accepts connections. It raises the process's limit on descriptors as far as
    /// it may.
    pub fn start(mut config: Config) -> io::Result<Self> {
        if config.nats.is_none() && config.frames.is_empty() {
            (config.nats, config.frames) =
                (Some("127.0.0.1:4222".into()), vec!["tcp://127.0.0.1:4223".into()]);
            config.metrics.get_or_insert("127.0.0.1:8222".into());
        }
        nearwire_net::raise_descriptor_limit();
        let (entrances, addresses, greeting) = open(&config)?;
        let (stopper, (tell, told)) = (Stopper::default(), mpsc::channel());
        let its_stopper = stopper.clone();
        let serve = move || {
            let mut proactor =
                Proactor::with(&Options::default().backend(config.io).buffers(256, 64 << 10))?;
            let _ = tell.send(proactor.description());
            let (patience, notice) = (config.limits.stop_timeout, Some(Notice::default()));
            let hub = Hub::new(config.limits, config.credentials, greeting, notice, Instant::now());
            proactor.handle().add(Hall::new(hub, entrances, its_stopper, patience));
            proactor.run()
        };
        let thread = std::thread::Builder::new().name("broker".into()).spawn(serve);
        let thread = Some(thread.map_err(context("cannot start a thread"))?);
        let mut broker = Self { stopper, thread, addresses, backend: String::new() };
        broker.backend =
            told.recv().or_else(|_| broker.join().and(Err(io::ErrorKind::Other.into())))?;
        Ok(broker)
    }

    /// Where it listens, with the ports that the kernel chose for 0: for frames in their order,
    /// then `nats://`, then `http://`.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// The proactor's back end in words, with the reason if it is not io_uring.
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// Gives the means to have it drain and stop.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Waits until it has stopped.
    pub fn wait(mut self) -> io::Result<()> {
        self.join()
    }

    fn join(&mut self) -> io::Result<()> {
        let ended = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
        ended.unwrap_or(Err(io::Error::other("the broker's thread panicked")))
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        (0..2).for_each(|_| self.stopper.stop());
        let _ = self.join();
    }
}

fn open(config: &Config) -> io::Result<(Vec<Entrance>, Vec<String>, Greeting)> {
    let tls = config.certificate.clone().map(|only| Tls::new(Vec::new(), only, &[])).transpose()?;
    let id = std::iter::repeat_with(fastrand::uppercase).take(32).collect();
    let mut greeting = Greeting { id, address: ([0; 4], 0).into(), is_secure: tls.is_some() };
    let mut all: Vec<(Entrance, String)> = Vec::new();
    let mut tcp = |scheme, place: &str, protocol, tag| {
        let listener = listen::tcp(place)?;
        let (address, tls) =
            (listener.local_addr()?, tls.clone().filter(|_| protocol != Protocol::Probe));
        let refusal = match protocol {
            Protocol::Nats => FULL_NATS,
            Protocol::Frames if tls.is_none() => FULL_FRAMES,
            _ => b"",
        };
        if protocol == Protocol::Nats {
            greeting.address = address;
        }
        let name = format!("{scheme}://{address}{}", if tls.is_some() { "?tls" } else { "" });
        let door = Door::new(listener, tag as u64, refusal)?;
        io::Result::Ok((Entrance::Sockets { door, protocol, tls, file: None, access: None }, name))
    };
    for text in &config.frames {
        Config::check_frames(text)
            .map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))?;
        let address = Address::parse(text)?;
        all.push(match address.scheme() {
            Scheme::Tcp => tcp("tcp", address.name(), Protocol::Frames, all.len())?,
            Scheme::Unix => {
                let (listener, file) = listen::unix(&address)?;
                let (door, protocol) =
                    (Door::new(listener, all.len() as u64, FULL_FRAMES)?, Protocol::Frames);
                (
                    Entrance::Sockets {
                        door,
                        protocol,
                        tls: None,
                        file,
                        access: Access::of(&address),
                    },
                    format!("unix://{}", address.name()),
                )
            }
            _ => {
                let mut listener = Box::new(nearwire::listen(&address)?);
                let bell = memory::watch(listener.descriptor()?)?;
                (Entrance::Memory { listener, bell, op: None }, format!("shm://{}", address.name()))
            }
        });
    }
    for (scheme, place, protocol) in
        [("nats", &config.nats, Protocol::Nats), ("http", &config.metrics, Protocol::Probe)]
    {
        all.extend(
            place.as_ref().map(|place| tcp(scheme, place, protocol, all.len())).transpose()?,
        );
    }
    let (entrances, addresses) = all.into_iter().unzip();
    Ok((entrances, addresses, greeting))
}

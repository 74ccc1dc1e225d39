//! A static file server for HTTP/1.0, 1.1 and 2, with a thread for each core.
//!
//! ```
//! use std::io::{Read, Write};
//!
//! use nearwire_http::{Config, Listen, Server};
//!
//! let root = tempfile::tempdir()?;
//! std::fs::write(root.path().join("index.html"), "hello")?;
//! let mut config = Config::default();
//! config.listen = vec![Listen::new("127.0.0.1:0")];
//! config.hosts[0].root = root.path().into();
//! let server = Server::start(config)?;
//!
//! let mut client = std::net::TcpStream::connect(server.addresses()[0])?;
//! let mut reply = String::new();
//! client.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
//! client.read_to_string(&mut reply)?;
//! assert!(reply.starts_with("HTTP/1.1 200 OK") && reply.ends_with("hello"));
//! server.stopper().stop();
//! server.wait()?;
//! # Ok::<(), std::io::Error>(())
//! ```

// Imports point one way: `server` and `simulation`, `site`, `protocol`, `disk`, and the rest.
mod access_log;
mod config;
mod config_file;
mod disk;
mod protocol;
mod quota;
mod server;
mod simulation;
mod site;

pub use config::{AccessLog, Cache, Config, Headers, Host, Limits, Listen};
pub use nearwire_net::{PassedSockets, Stopper};
pub use nearwire_proactor::Backend;
pub use server::reload::Reloader;
pub use server::start::Server;
#[doc(hidden)]
pub use simulation::simulate;

//! Keeps other crates from implementing this module's traits, so that those can gain methods.

use crate::channel::connection::Listener;
use crate::channel::receiver::Receiver;
use crate::channel::sender::Sender;
use crate::service::client::Client;
use crate::service::server::Server;
use crate::topic::publisher::Publisher;
use crate::topic::subscriber::Subscriber;

/// One of the library's ends. No other crate can name this trait.
pub trait Sealed: Send + 'static {}

impl Sealed for Sender {}
impl Sealed for Receiver {}
impl Sealed for Listener {}
impl Sealed for Publisher {}
impl Sealed for Subscriber {}
impl Sealed for Client {}
impl Sealed for Server {}

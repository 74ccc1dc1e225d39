//! Messages that are serde values, in MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::receiver::Receiver;
use super::sender::Sender;
use crate::error::{Error, ErrorKind, Result};

/// Deeper values are refused, so that a peer cannot overflow the stack.
const DEEPEST: usize = 128;

impl Sender {
    /// Sends `value` as one message in MessagePack, with its fields named. Needs the `serde` feature.
    ///
    /// ```
    /// let (mut tx, mut rx) = nearwire::channel("shm")?;
    /// tx.send_value(&("resize", [640, 480]))?;
    /// assert_eq!(rx.recv_value::<(String, [u32; 2])>()?, ("resize".into(), [640, 480]));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn send_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let bytes = rmp_serde::to_vec_named(value).map_err(|error| {
            Error::new(ErrorKind::InvalidData, format!("cannot encode the value: {error}"))
                .at(&self.address().redacted, "send_value")
        })?;
        self.send(&bytes)
    }
}

impl Receiver {
    /// Waits for the next message, and decodes it. Needs the `serde` feature.
    ///
    /// On `file`, the job is done at the next receive, or when the receiver is dropped outside a
    /// panic. One that cannot be decoded stays, as after [`nack`](crate::Message::nack). For a
    /// handler that can return an error, use [`recv`](Self::recv) and
    /// [`Message::value`](crate::Message::value), and `nack` the message.
    pub fn recv_value<T: DeserializeOwned>(&mut self) -> Result<T> {
        let message = self.recv()?;
        let value = message.value();
        if !message.awaits_ack() {
            return value.map_err(|error| error.at(&self.address().redacted, "recv_value"));
        }
        if value.is_ok() {
            self.decoded_job = Some(message);
            return value;
        }
        let remedy = "it stays in the queue; give both ends the same type, or take it with recv";
        let kept = message.nack().and(value.map_err(|error| error.remedy(remedy)));
        kept.map_err(|error| error.at(&self.address().redacted, "recv_value"))
    }
}

impl crate::message::Message {
    /// Decodes what [`Sender::send_value`] sent. Needs the `serde` feature.
    pub fn value<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T> {
        let mut decoder = rmp_serde::Deserializer::from_read_ref(&**self);
        decoder.set_max_depth(DEEPEST);
        T::deserialize(&mut decoder).map_err(|error| {
            let cause = format!(
                "the message is not a {}: {}",
                std::any::type_name::<T>(),
                error.to_string().escape_debug()
            );
            Error::new(ErrorKind::InvalidData, cause).remedy("give both ends the same type")
        })
    }
}

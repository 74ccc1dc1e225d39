//! Topics: each publisher has a wheel to each subscriber, and one pool for them all.

mod fanout;
mod feed;
mod history;
mod keeper;
#[cfg(test)]
mod model;
pub(super) mod roster;
mod tap;
mod wheel;

use std::time::Duration;

pub use self::fanout::Fanout;
pub use self::keeper::Keeper;
pub use self::tap::Tap;

use self::roster::{Role, Roster, Terms};
use super::control::Control;
use super::name::Dial;
use super::{Door, Inbox};
use crate::sys::Tick;
use crate::{Address, Result};

/// A subscriber's inbox. The roster comes second, so that it is left last.
pub struct Subscription {
    pub inbox: Inbox<Tap>,
    _roster: Roster,
}

/// Joins a topic. Whatever is published after this returns reaches the inbox.
pub fn subscribe(address: &Address) -> Result<Subscription> {
    let (roster, options) = (Roster::of(address.name())?, &address.options);
    let claim = roster.join(Role::Subscriber(Terms::of(options)))?;
    let (mut door, mut knocked) = (Door::open(claim, false, options)?, false);
    for (name, role) in roster.members()? {
        let live = Roster::is_live(&name)? && role == Role::Publisher;
        let Some(key) = live.then(|| name.key()).flatten() else { continue };
        match name.connect()? {
            Dial::Connected(socket) => {
                let mut publisher = Control::new(socket);
                publisher.is_alive()?.then(|| door.expect(key, publisher)).transpose()?;
            }
            // Its queue is full of knocks already.
            Dial::Busy => {}
            Dial::Nobody => continue,
        }
        knocked = true;
    }
    let inbox = Inbox::with_door(door, options)?;
    // A publisher answers its door before the first message of each tick.
    let tick = Tick::now();
    while knocked && tick == Tick::now() {
        std::thread::sleep(Duration::from_micros(250));
    }
    Ok(Subscription { inbox, _roster: roster })
}

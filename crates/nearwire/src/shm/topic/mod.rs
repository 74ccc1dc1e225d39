//! Topics: each publisher has a wheel to each subscriber, and one pool for them all.

mod fanout;
mod feed;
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
    let door = Door::open(roster.join(Role::Subscriber(Terms::of(options)))?, false, options)?;
    let inbox = Inbox::with_door(door, options)?;
    let mut knocked = false;
    for (name, role) in roster.members()? {
        // A publisher whose queue is full has been knocked on already.
        if Roster::is_live(&name)? && role == Role::Publisher {
            knocked |= !matches!(name.connect()?, Dial::Nobody);
        }
    }
    // A publisher answers its door before the first message of each tick.
    let tick = Tick::now();
    while knocked && tick == Tick::now() {
        std::thread::sleep(Duration::from_micros(250));
    }
    Ok(Subscription { inbox, _roster: roster })
}

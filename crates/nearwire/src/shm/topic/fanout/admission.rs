//! How a publisher finds its subscribers, and connects to them.

use std::collections::hash_map::Entry;

use super::Fanout;
use crate::deadline::Deadline;
use crate::shm::control::Control;
use crate::shm::exhibit::Label;
use crate::shm::handshake;
use crate::shm::layout::{LINE, SENDER, shape};
use crate::shm::name::{Dial, Name};
use crate::shm::topic::feed::Feed;
use crate::shm::topic::roster::{Role, Roster, Terms};
use crate::shm::topic::wheel::slots_for;
use crate::sys::socket;
use crate::{Error, ErrorKind, Result};

impl Fanout {
    /// Gives a feed to each subscriber that has none.
    pub(super) fn answer_door(&mut self) -> Result<()> {
        if !self.knocked {
            return Ok(());
        }
        while socket::accept(&self.door)?.is_some() {}
        for (name, role) in self.roster.members()? {
            let fed = self.feeds.iter().any(|(_, feed)| feed.name.file() == name.file());
            match role {
                Role::Subscriber(terms) if !fed => self.feed(name, terms)?,
                Role::Subscriber(_) => {}
                Role::Publisher => drop(Roster::is_live(&name)),
            }
        }
        self.dialled.clear();
        self.knocked = false;
        Ok(())
    }

    fn feed(&mut self, name: Name, terms: Terms) -> Result<()> {
        let clogged = || {
            Error::new(ErrorKind::Exhausted, "a subscriber has too many publishers waiting for it")
                .remedy("let it receive, or raise ulimit -n and net.core.somaxconn")
        };
        let control = match self.dialled.entry(name.file().into()) {
            Entry::Occupied(dialled) => dialled.into_mut(),
            Entry::Vacant(vacant) => match name.connect()? {
                Dial::Connected(socket) => vacant.insert(Control::new(socket)),
                Dial::Busy if Roster::is_live(&name)? => return Err(clogged()),
                // One that does not listen yet will knock.
                Dial::Busy | Dial::Nobody => return Roster::is_live(&name).map(drop),
            },
        };
        if !control.is_alive()? {
            return Roster::is_live(&name).map(drop);
        }
        // A blocking subscriber gets the whole history, and any other as much as it would keep.
        let kept =
            if terms.block { self.history.len() } else { self.history.len().min(terms.depth) };
        let mut options = self.options;
        options.capacity = slots_for(terms.depth.max(kept)) * LINE;
        let label = Label {
            publisher: self.claim.name.key().unwrap_or(0),
            depth: terms.depth.max(kept) as u64,
            ..Label::of(shape::WHEEL, &name)
        };
        let key = self.feeds.vacant_key();
        let offered = handshake::offer(control, false, Some(label), &options, &mut Deadline::Now);
        let offered = offered.map_err(|error| if error.is_wait() { clogged() } else { error })?;
        let Some((offered, control)) = offered.zip(self.dialled.remove(name.file())) else {
            return Ok(());
        };
        let (link, _) = offered.with(control);
        link.control.watch(&self.poller, key).inspect_err(|_| link.close(SENDER))?;
        let feed = self.feeds.vacant_entry().insert(Feed::new(link, name, terms));
        self.history.last(kept).for_each(|item| feed.push(item, &mut self.pool));
        self.live.push(key);
        Ok(())
    }
}

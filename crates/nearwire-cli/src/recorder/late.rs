//! Counts what was published on a new topic before the recorder had joined it.
//!
//! The first message from a publisher says by its sequence how many came before. For a publisher
//! that sends no more, there is only its counter, and only while it lives.

use std::collections::HashSet;

use nearwire::Message;

/// A process, unless it is in another container or has died.
pub type Pid = Option<u32>;

/// After this many, a further publisher is taken to have come after the recorder.
const MOST_PUBLISHERS: usize = 1024;

/// A topic's publishers, around the time that it was joined.
pub struct Census {
    /// Those that were there when the topic was first seen.
    pub before: Vec<Pid>,
    /// Those that were there just after it was joined, with the messages that each had sent.
    pub after: Vec<(Pid, Option<u64>)>,
}

#[derive(Default)]
pub struct Late {
    pub census: Option<Census>,
    heard_ids: HashSet<u64>,
    heard_pids: Vec<Pid>,
    /// Saves the lookup while one publisher sends.
    last_id: u64,
}

impl Late {
    /// If this is the first message from its publisher: how many that had sent before the join.
    pub fn missed_before(&mut self, message: &Message) -> u64 {
        let Some(sender) = message.sender() else { return 0 };
        let is_first = std::mem::replace(&mut self.last_id, sender.id()) != sender.id()
            && self.heard_ids.len() < MOST_PUBLISHERS
            && self.heard_ids.insert(sender.id());
        if !is_first {
            return 0;
        }
        self.heard_pids.push(sender.pid());
        message.sequence().unwrap_or(0).saturating_sub(message.missed())
    }

    /// What each publisher had sent from which nothing has come, or `None` if that is not known.
    /// It gives them once, so call it when nothing more can come from them.
    pub fn take_unheard(&mut self) -> Vec<Option<u64>> {
        let Some(Census { mut before, after: mut all }) = self.census.take() else {
            return Vec::new();
        };
        for (pid, _) in &all {
            before.iter().position(|other| other == pid).map(|at| before.swap_remove(at));
        }
        all.extend(before.into_iter().map(|pid| (pid, None)));
        for &heard in &self.heard_pids {
            let same = all.iter().position(|&(pid, _)| pid == heard);
            let unnamed = || all.iter().position(|&(pid, _)| pid.is_none() || heard.is_none());
            same.or_else(unnamed).map(|at| all.swap_remove(at));
        }
        all.into_iter().map(|(_, sent)| sent).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_publishers_that_were_never_heard_are_counted_and_only_once() {
        let (heard, idle, gone) = (Some(1), Some(2), Some(3));
        let after = vec![(heard, Some(7)), (idle, Some(5))];
        let census = Some(Census { before: vec![heard, idle, gone], after });
        let mut late = Late { census, heard_pids: vec![heard], ..Late::default() };
        assert_eq!(late.take_unheard(), [None, Some(5)]);
        assert_eq!(late.take_unheard(), []);
    }
}

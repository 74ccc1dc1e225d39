//! A client's connections to the servers that share a name.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use nearwire_sys::edge_event::EdgeEvent;

use super::membership::{is_live, servers_of};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::queue::WITHDRAWN;
use crate::memory::layout::{AWAKE, RECEIVER, SENDER, packet};
use crate::memory::pool::{Pool, SegmentInfo};
use crate::transport::shm::channel::receiver::ShmReceiver;
use crate::transport::shm::connection::control::Packet;
use crate::transport::shm::connection::dial;
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::names::group::Group;
use crate::transport::shm::names::name::Name;
use crate::transport::shm::pool::lent_chunks::Releases;
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::transport::shm::service::answer_reader::AnswerReader;
use crate::wait::deadline::Deadline;

/// A server that has hung up is left alone for this much longer than a request waits for one.
/// Otherwise one that hangs up on every connection would keep that request waiting for ever.
const REDIAL_PAUSE: Duration = Duration::from_secs(1);

pub struct Server {
    /// What it writes into the requests that it claims.
    pub taker: u32,
    /// False once it has closed. It may still answer the requests that it has.
    pub is_serving: bool,
    pub answers: AnswerReader,
    pub releases: Releases,
    /// What its files are called.
    file: String,
    link: Link,
    /// The serials of the segments that it has been sent.
    segments: Vec<u32>,
}

impl Server {
    #[inline]
    fn is_asleep(&self) -> bool {
        self.is_serving && self.link.region.load(RECEIVER.flag, Relaxed) != AWAKE
    }

    /// Sends the changes to the pool's segments. False if its socket has no room for them all.
    fn send_segments(&mut self, segments: &[SegmentInfo], pool: &mut Pool) -> bool {
        let send = |kind, serial, fds: &[_]| {
            self.link.control.try_send(&Packet::numbered(kind, serial), fds).is_ok()
        };
        let is_live = |serial| segments.iter().any(|segment| segment.serial == serial);
        self.segments.retain(|&serial| is_live(serial) || !send(packet::DROP_SEGMENT, serial, &[]));
        let mut is_complete = self.segments.iter().all(|&serial| is_live(serial));
        for &SegmentInfo { id, serial, .. } in segments {
            if self.segments.contains(&serial) {
                continue;
            }
            let packet = Packet::numbered(packet::ADD_SEGMENT, serial);
            match pool.share_file(id).map(|file| self.link.control.try_send(&packet, &[file])) {
                Some(Ok(())) => self.segments.push(serial),
                _ => is_complete = false,
            }
        }
        is_complete
    }
}

pub struct Servers {
    pub all: Vec<Server>,
    pub group: Group,
    /// The servers that cannot serve this client, by their files, and why not.
    refused: Vec<(String, Error)>,
    /// Those that have hung up or died, and when.
    ended: Vec<(String, Instant)>,
    last_taker: u32,
    queue_file: OwnedFd,
    /// Wakes one server. Where the kernel cannot do that, every server is woken through its socket.
    event: Option<EdgeEvent>,
    /// The segments in which requests have lain, and whether every server has exactly those.
    segments: Vec<SegmentInfo>,
    has_sent_segments: bool,
}

impl Servers {
    pub fn new(name: &Name, queue_file: OwnedFd) -> Self {
        Self {
            all: Vec::new(),
            group: servers_of(name),
            refused: Vec::new(),
            ended: Vec::new(),
            last_taker: 0,
            queue_file,
            event: EdgeEvent::new().ok(),
            segments: Vec::new(),
            has_sent_segments: true,
        }
    }

    #[inline]
    pub fn is_any_serving(&self) -> bool {
        self.all.iter().any(|server| server.is_serving)
    }

    /// Connects to the servers that are new. It fails only if that leaves this client with none.
    pub fn discover(&mut self, address: &Address, fan_in: &mut ShmReceiver) -> Result<()> {
        let files = match self.group.files() {
            Err(_) if self.is_any_serving() => return Ok(()),
            files => files?,
        };
        self.refused.retain(|(file, _)| files.contains(file));
        let pause = address.options.connect_timeout.saturating_add(REDIAL_PAUSE);
        self.ended.retain(|(file, since)| files.contains(file) && since.elapsed() < pause);
        let mut failure = None;
        for file in files {
            let has_ended = self.ended.iter().any(|(ended, _)| *ended == file);
            if has_ended || self.all.iter().any(|server| server.file == file) {
                continue;
            }
            let member = self.group.member(&file);
            let error = match self.refused.iter().find(|(refused, _)| *refused == file) {
                Some(_) if self.is_any_serving() || !is_live(&member)? => continue,
                Some((_, error)) => error.clone(),
                None => match self.connect(&member, address, fan_in) {
                    Ok(()) => continue,
                    Err(error) if error.kind() == ErrorKind::Incompatible => {
                        self.refused.push((file, error.clone()));
                        error
                    }
                    Err(error) => error,
                },
            };
            failure = Some(error);
        }
        failure.filter(|_| !self.is_any_serving()).map_or(Ok(()), Err)
    }

    fn connect(
        &mut self,
        member: &Name,
        address: &Address,
        fan_in: &mut ShmReceiver,
    ) -> Result<()> {
        let Some(link) = dial::try_connect(address, member, true, &mut Deadline::Now)? else {
            return is_live(member).map(drop);
        };
        let (mut link, incoming) = link.split()?;
        let taker = self.next_taker();
        // The way back is watched first, since the server can claim as soon as it has the queue.
        let key = fan_in.add(incoming).inspect_err(|_| link.control.hang_up())?;
        let event = self.event.as_ref().map(AsFd::as_fd);
        let fds: Vec<_> = [self.queue_file.as_fd()].into_iter().chain(event).collect();
        let packet = Packet::numbered(packet::QUEUE, taker);
        // If the server has gone or refused this client, the way back says so.
        if let Err(error) = link.control.send(&packet, &fds, &mut Deadline::Now) {
            link.control.hang_up();
            fan_in.remove(key);
            return Err(error);
        }
        self.all.push(Server {
            taker,
            is_serving: true,
            answers: AnswerReader::new(key, &link),
            releases: Releases::new(link.region.clone()),
            file: member.base_name().into(),
            link,
            segments: Vec::new(),
        });
        self.has_sent_segments = false;
        Ok(())
    }

    /// Numbers are not reused soon, because a server that was hung up on may still claim.
    fn next_taker(&mut self) -> u32 {
        loop {
            self.last_taker = self.last_taker % (WITHDRAWN - 1) + 1;
            if self.all.iter().all(|server| server.taker != self.last_taker) {
                return self.last_taker;
            }
        }
    }

    /// Forgets a server whose way back has ended with `why`.
    pub fn remove(&mut self, index: usize, why: Error) {
        let server = self.all.remove(index);
        server.link.control.hang_up();
        match why.kind() {
            ErrorKind::Incompatible | ErrorKind::Corrupt => self.refused.push((server.file, why)),
            // A dead server's files go now, unless it is still on its way out.
            _ if !is_live(&self.group.member(&server.file)).unwrap_or(true) => {}
            _ => self.ended.push((server.file, Instant::now())),
        }
    }

    /// Tells the servers of the segments that were freed, and of one that a request is about to use.
    pub fn share_segments(&mut self, pool: &mut Pool, used: Option<SegmentInfo>) {
        while let Some((_, dropped)) = pool.next_dropped() {
            self.segments.retain(|segment| segment.serial != dropped);
            self.has_sent_segments = false;
        }
        if let Some(used) =
            used.filter(|used| self.segments.iter().all(|it| it.serial != used.serial))
        {
            self.segments.push(used);
            self.has_sent_segments = false;
        }
        if !self.has_sent_segments {
            let serving = self.all.iter_mut().filter(|server| server.is_serving);
            let sent = serving.map(|server| server.send_segments(&self.segments, pool));
            self.has_sent_segments = sent.fold(true, |all, this| all & this);
        }
    }

    /// Call after publishing a request. A server that falls asleep later sees the request first.
    #[inline]
    pub fn is_any_asleep(&self) -> bool {
        fence(SeqCst);
        self.all.iter().any(Server::is_asleep)
    }

    /// Whether a server may be polling the queue on another CPU. This also tells each server which CPU
    /// the client is on.
    #[inline]
    pub fn may_any_poll(&self) -> bool {
        let may_poll = |server: &Server| {
            !writer_shares_cpu(&server.link.region) && server.is_serving && !server.is_asleep()
        };
        self.all.iter().fold(false, |any, server| any | may_poll(server))
    }

    /// Wakes a server that is asleep.
    pub fn wake(&self) {
        if !self.event.as_ref().is_some_and(EdgeEvent::wake) {
            let asleep = self.all.iter().filter(|server| server.is_asleep());
            asleep.for_each(|server| _ = server.link.control.wake());
        }
    }

    pub fn close(&self) {
        self.all.iter().for_each(|server| server.link.close(SENDER));
    }
}

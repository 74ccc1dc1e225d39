//! Services with several servers on one name: `?shared`.
//!
//! Nobody hands requests out. Each client has one queue, which every server maps, and a server that
//! is free claims the oldest request in it. The claim also names that server, so a client knows
//! exactly which calls a dead one had. Answers come back as from a sole server.
//!
//! ```text
//! client          a client's calls, from the queue to their answers
//! ├─ requests     what became of each request, and the memory of the large ones
//! └─ servers      its connections, and waking a server
//! queue_reader    a server's side of one client's queue
//! membership      which servers share a name
//! queue           the slots that both sides use
//! ```

pub mod client;
pub mod membership;
mod queue;
pub mod queue_reader;
mod requests;
mod servers;

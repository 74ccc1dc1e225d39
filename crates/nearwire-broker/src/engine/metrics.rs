//! `/metrics` for Prometheus, and `/healthz`.

use std::fmt::Write;

use super::peer::{Transport, key};
use super::state::Engine;
use crate::job::PeerId;
use crate::reassembly::Step;
use crate::router::Queue;

const MAX_REQUEST: usize = 32 << 10;

impl<T: Transport> Engine<T> {
    pub(super) fn take_http(&mut self, id: PeerId, bytes: &[u8]) -> Step {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        let is_whole = match request.parse(bytes) {
            Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST => return Step::Partial,
            parsed => parsed.is_ok_and(|status| status.is_complete()),
        };
        let path = request.path.unwrap_or_default().split('?').next().unwrap_or_default();
        let (status, body) = match (request.method, path) {
            _ if !is_whole => ("400 Bad Request", "this is not HTTP/1\n".into()),
            (Some("GET" | "HEAD"), "/metrics") => ("200 OK", self.metrics()),
            (Some("GET" | "HEAD"), "/healthz" | "/health") if self.is_draining() => {
                ("503 Service Unavailable", "stopping\n".into())
            }
            (Some("GET" | "HEAD"), "/healthz" | "/health") => ("200 OK", "ok\n".into()),
            _ => ("404 Not Found", "GET /metrics or /healthz\n".into()),
        };
        let (len, body) = (body.len(), if request.method == Some("HEAD") { "" } else { &body });
        let kind = "text/plain; version=0.0.4; charset=utf-8";
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n{body}"
        );
        self.peers[key(id)].transport.outbox().share(response.into());
        self.close(id);
        Step::Stop
    }

    fn metrics(&self) -> String {
        let mut page = String::new();
        let mut put = |name: &str, help: &str, rows: &[(&str, u64)]| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(page, "# HELP nearwire_{name} {help}\n# TYPE nearwire_{name} {kind}");
            rows.iter()
                .for_each(|(labels, value)| _ = writeln!(page, "nearwire_{name}{labels} {value}"));
        };
        let (own, work) = (&self.counts, &self.router.counts);
        let [frames, nats, _] = self.peer_counts.map(|count| count as u64);
        put(
            "connections",
            "Open connections.",
            &[("{protocol=\"frames\"}", frames), ("{protocol=\"nats\"}", nats)],
        );
        let ends = [
            ("{outcome=\"reply\"}", work.replied),
            ("{outcome=\"error\"}", work.failed),
            ("{outcome=\"abandoned\"}", work.abandoned),
            ("{outcome=\"cancelled\"}", work.cancelled),
        ];
        put(
            "outcomes_total",
            "Requests that have ended. An abandoned one's client had gone.",
            &ends,
        );
        for (name, help, value) in [
            ("requests_total", "Requests accepted into a queue.", work.accepted),
            ("retries_total", "Requests taken from a worker that died or hung.", work.retried),
            ("published_total", "NATS messages received.", own.published),
            ("published_bytes_total", "Bytes of NATS messages received.", own.published_bytes),
            ("delivered_total", "NATS messages given to subscribers.", own.delivered),
            ("cut_off_total", "Connections closed for their backlog.", own.cut_off),
            ("refused_total", "Connections refused for their credentials or number.", own.refused),
            ("subscriptions", "NATS subscriptions.", self.subscriptions.len() as u64),
            (
                "held_bytes",
                "What counts towards limits.total.",
                (self.memory + self.router.bytes) as u64,
            ),
        ] {
            put(name, help, &[("", value)]);
        }
        let label = |name: &str| {
            format!("{{queue=\"{}\"}}", name.replace('\\', "\\\\").replace('"', "\\\""))
        };
        let mut queues: Vec<_> =
            self.router.queues.iter().map(|(name, queue)| (label(name), queue)).collect();
        queues.sort_by(|a, b| a.0.cmp(&b.0));
        type Figure = fn(&Queue) -> usize;
        let figures: [(_, _, Figure); 4] = [
            ("queue_requests", "Requests that wait for a worker.", Queue::waiting),
            ("queue_bytes", "Bytes of requests that wait for a worker.", |queue| queue.bytes),
            ("queue_workers", "Connected workers.", |queue| queue.workers),
            ("queue_clients", "Connected clients.", |queue| queue.clients),
        ];
        for (name, help, figure) in figures {
            let rows: Vec<_> =
                queues.iter().map(|(label, queue)| (&**label, figure(queue) as u64)).collect();
            put(name, help, &rows);
        }
        page
    }
}

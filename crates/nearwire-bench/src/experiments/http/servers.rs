//! Each server, with one thread, no log, and its best settings.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::job::Job;
use crate::worker::daemon::{self, Daemon, program};

/// Below this, nginx is faster with a read and one write than with sendfile.
const SENDFILE_FROM: usize = 16 << 10;

/// Serves `scratch/site`, and gives the port.
pub fn start(job: &Job, scratch: &Path, tls: bool) -> Result<(Daemon, u16)> {
    let is_free =
        |&port: &u16| nearwire_net::when_free(|| TcpListener::bind(("127.0.0.1", port))).is_ok();
    let usual = job.address.parse().ok().filter(is_free);
    let port = usual.map_or_else(|| daemon::free_ports().map(|[port]| port), Ok)?;
    if tls {
        let mut openssl = program("openssl")?;
        openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
        openssl.args("-subj /CN=localhost -keyout key.pem -out cert.pem".split(' '));
        let made = openssl.current_dir(scratch).output()?;
        ensure!(made.status.success(), "openssl: {}", String::from_utf8_lossy(&made.stderr));
    }
    let cached = !job.subject.contains("cache=off");
    let mut command = match job.subject.split('?').next() {
        Some("nginx") => nginx(job, scratch, port, tls, cached)?,
        Some("h2o") => h2o(scratch, port, tls)?,
        _ => {
            let io = if job.subject.contains("io=epoll") { "epoll" } else { "uring" };
            let mut ours = Command::new(std::env::current_exe()?);
            ours.args(["serve", "site", "--quiet", "--threads=1", "--io", io, "--listen"]);
            ours.arg(format!("127.0.0.1:{port}")).args((!cached).then_some("--no-cache"));
            ours.args(["--cert=cert.pem", "--key=key.pem"].into_iter().filter(|_| tls));
            ours
        }
    };
    command.current_dir(scratch);
    let mut server = Daemon::start(command, Some(job.cpus[1]))?;
    server.until_listening(port)?;
    Ok((server, port))
}

fn nginx(job: &Job, scratch: &Path, port: u16, tls: bool, cached: bool) -> Result<Command> {
    let connections = 2 * job.number("connections") + 64;
    let secure = match job.variant.as_str() {
        _ if !tls => ";",
        variant => &format!(
            "ssl {}; ssl_certificate cert.pem; ssl_certificate_key key.pem; ssl_protocols TLSv1.3;",
            if variant == "http2" { "http2" } else { "" }
        ),
    };
    let cache = if cached { "max=1000 inactive=60s" } else { "off" };
    let sendfile = if job.size < SENDFILE_FROM { "off" } else { "on" };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path temporary;")).concat();
    let settings = format!(
        "daemon off; master_process off; pid nginx.pid;
        events {{ worker_connections {connections}; multi_accept on; }}
        http {{
            access_log off; server_tokens off; keepalive_requests 1000000000; {temporary}
            sendfile {sendfile}; tcp_nopush on; output_buffers 1 256k; open_file_cache {cache};
            server {{ root site; listen 127.0.0.1:{port} backlog=4096 {secure} }}
        }}"
    );
    std::fs::write(scratch.join("nginx.conf"), settings)?;
    let mut nginx = program("nginx")?;
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(scratch);
    Ok(nginx)
}

fn h2o(scratch: &Path, port: u16, tls: bool) -> Result<Command> {
    let secure = ", ssl: {certificate-file: cert.pem, key-file: key.pem, neverbleed: OFF, ocsp-update-interval: 0}";
    let secure = if tls { secure } else { "" };
    let user = if rustix::process::geteuid().is_root() { "user: root" } else { "" };
    let settings = format!(
        "{user}
num-threads: 1
max-connections: 1000000
send-server-name: OFF
http1-request-timeout: 60
listen: {{host: 127.0.0.1, port: {port}{secure}}}
hosts: {{default: {{paths: {{/: {{file.dir: site}}}}}}}}
"
    );
    std::fs::write(scratch.join("h2o.conf"), settings)?;
    let mut h2o = program("h2o")?;
    h2o.args(["-c", "h2o.conf"]);
    Ok(h2o)
}

//! Each server, with one thread, no log, and its best settings.

use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::results::job::Job;
use crate::results::subject::family;
use crate::worker::subprocess::{Subprocess, free_ports, program, wait_until};

/// Below this, nginx is faster with a read and one write than with sendfile.
const SENDFILE_FROM: usize = 16 << 10;

/// Serves the directory `site`, and gives the port. That is the job's address, if it is free.
pub fn start(job: &Job, tls: bool) -> Result<(Subprocess, u16)> {
    // The last round's server may keep the port for a moment, while the kernel ends its io_uring.
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let [port] = match job.address.parse() {
        Ok(port) if wait_until(Duration::from_millis(500), || is_free(port)) => [port],
        _ => free_ports()?,
    };
    if tls {
        let mut openssl = program("openssl")?;
        openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
        openssl.args("-subj /CN=localhost -keyout key.pem -out cert.pem".split(' '));
        let made = openssl.output()?;
        ensure!(made.status.success(), "openssl: {}", String::from_utf8_lossy(&made.stderr));
    }
    let cached = !job.subject.contains("cache=off");
    let mut command = match family(&job.subject) {
        "nginx" => nginx(job, port, tls, cached)?,
        "h2o" => h2o(port, tls)?,
        _ => {
            let io = if job.subject.contains("io=epoll") { "epoll" } else { "uring" };
            let mut ours = Command::new(std::env::current_exe()?);
            ours.args(["serve", "site", "--quiet", "--threads=1", "--io", io, "--listen"]);
            ours.arg(format!("127.0.0.1:{port}")).args((!cached).then_some("--no-cache"));
            ours.args(["--cert=cert.pem", "--key=key.pem"].into_iter().filter(|_| tls));
            ours
        }
    };
    Ok((Subprocess::serve(&mut command, port)?, port))
}

fn nginx(job: &Job, port: u16, tls: bool, cached: bool) -> Result<Command> {
    let connections = 2 * job.number("connections") + 64;
    let http2 = if job.variant == "http2" { "http2" } else { "" };
    let keys = "ssl_certificate cert.pem; ssl_certificate_key key.pem; ssl_protocols TLSv1.3;";
    let secure = if tls { &format!("ssl {http2}; {keys}") } else { ";" };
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
    std::fs::write("nginx.conf", settings)?;
    let mut nginx = program("nginx")?;
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(std::env::current_dir()?);
    Ok(nginx)
}

fn h2o(port: u16, tls: bool) -> Result<Command> {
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
    std::fs::write("h2o.conf", settings)?;
    let mut h2o = program("h2o")?;
    h2o.args(["-c", "h2o.conf"]);
    Ok(h2o)
}

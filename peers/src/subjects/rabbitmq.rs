//! RabbitMQ in its fastest mode: nothing is stored or acknowledged, and a message is one frame.

use std::process::Command;

use amqprs::BasicProperties;
use amqprs::channel::{
    BasicConsumeArguments, BasicPublishArguments, Channel, ConsumerMessage, QueueDeclareArguments,
};
use amqprs::connection::{Connection, OpenConnectionArguments};
use anyhow::{Context, Result};
use nearwire_bench::experiments::broker::RABBITMQ_LONGEST;
use nearwire_bench::experiments::broker::echo::{self, Broker};
use nearwire_bench::machine::limits::raise_descriptor_limit;
use nearwire_bench::results::job::{Job, START_SERVER, Sample};
use nearwire_bench::worker::subprocess::{self, Subprocess, free_ports, program};
use tokio::runtime::{Builder, EnterGuard, Runtime};
use tokio::sync::mpsc::UnboundedReceiver;

/// Debian's command on the `PATH` is a wrapper that changes user, so this is run in its place.
const SERVER: &str = "/usr/lib/rabbitmq/bin/rabbitmq-server";

/// Why RabbitMQ cannot run here, if it cannot.
pub fn missing() -> Option<String> {
    match std::path::Path::new(SERVER).is_file() {
        true => subprocess::missing("epmd"),
        false => Some("rabbitmq-server is not installed".into()),
    }
}

/// Does a job of the experiment `broker`.
pub fn measure(job: &Job) -> Result<Sample> {
    raise_descriptor_limit();
    if job.variant == START_SERVER {
        return start_server();
    }
    let (port, pid) = job.address.split_once(' ').context("RabbitMQ has not been started")?;
    echo::measure(job, &RabbitMq { port: port.parse()? }, Some(pid.parse()?))
}

/// Leaves the server running. At the end of the run, `nearwire bench` kills this job's process group
/// and removes its temporary directory.
fn start_server() -> Result<Sample> {
    let home = std::env::temp_dir();
    let [port, epmd_port, cluster_port] = free_ports()?;
    let mut epmd = program("epmd")?;
    epmd.args(["-address", "127.0.0.1", "-port", &epmd_port.to_string()]);
    let epmd = Subprocess::serve(&mut epmd, epmd_port)?;
    let settings = format!(
        "listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n\
         frame_max = {}\ndisk_free_limit.absolute = 1MB\nlog.default.level = error\n",
        RABBITMQ_LONGEST + 4096
    );
    std::fs::write(home.join("rabbitmq.conf"), settings)?;
    let mut command = Command::new(SERVER);
    command.current_dir(&home).env("HOME", &home);
    command.env("RABBITMQ_CONFIG_FILE", home.join("rabbitmq.conf"));
    command.env("RABBITMQ_CONF_ENV_FILE", home.join("none"));
    command.env("RABBITMQ_ENABLED_PLUGINS_FILE", home.join("plugins"));
    command.env("RABBITMQ_MNESIA_BASE", home.join("data"));
    command.env("RABBITMQ_LOG_BASE", home.join("log"));
    command.env("RABBITMQ_NODENAME", "bench@localhost");
    command.env("RABBITMQ_DIST_PORT", cluster_port.to_string());
    command.env("ERL_EPMD_PORT", epmd_port.to_string()).env("ERL_EPMD_ADDRESS", "127.0.0.1");
    // With this the script becomes the server, instead of its parent, so the id is the server's.
    let server = Subprocess::serve(command.env("RUNNING_UNDER_SYSTEMD", "true"), port)?;
    std::mem::forget(epmd);
    Ok(server.leave_running(port))
}

#[derive(Clone)]
struct RabbitMq {
    port: u16,
}

/// The queue of this round's requests. The server outlives the round, so it must be a new one.
fn requests() -> String {
    format!("echo{}", std::process::id())
}

impl Broker for RabbitMq {
    fn client(&self, number: u64, _: usize) -> Result<impl FnMut(&[u8]) -> Result<bool>> {
        let (requests, replies) = (requests(), format!("{}-{number}", requests()));
        let mut client = Consumer::connect(self.port, &replies)?;
        Ok(move |request: &[u8]| {
            let properties = BasicProperties::default().with_reply_to(&replies).finish();
            client.publish(&requests, properties, request.into())?;
            Ok(client.next()?.content.as_deref() == Some(request))
        })
    }

    fn worker(&self, _: usize) -> Result<impl FnMut() -> Result<()>> {
        let mut worker = Consumer::connect(self.port, &requests())?;
        Ok(move || {
            let ConsumerMessage { basic_properties, content, .. } = worker.next()?;
            let queue = basic_properties.as_ref().and_then(BasicProperties::reply_to);
            let queue = queue.context("a request names no queue for its reply")?;
            worker.publish(queue, BasicProperties::default(), content.unwrap_or_default())
        })
    }
}

/// A connection that consumes one queue. Its runtime has no thread of its own, so that a message
/// never waits to be handed from one thread to another.
struct Consumer {
    deliveries: UnboundedReceiver<ConsumerMessage>,
    channel: Channel,
    _connection: Connection,
    /// The fields above start tasks as they are dropped, which they can do only inside a runtime.
    _inside: EnterGuard<'static>,
    runtime: &'static Runtime,
}

impl Consumer {
    fn connect(port: u16, queue: &str) -> Result<Self> {
        let runtime: &Runtime =
            Box::leak(Builder::new_current_thread().enable_all().build()?.into());
        let (deliveries, channel, _connection) = runtime.block_on(async {
            let login = OpenConnectionArguments::new("127.0.0.1", port, "guest", "guest");
            let connection = Connection::open(&login).await?;
            let channel = connection.open_channel(None).await?;
            channel.queue_declare(QueueDeclareArguments::transient_autodelete(queue)).await?;
            let consume = BasicConsumeArguments::new(queue, "echo").auto_ack(true).finish();
            let (_tag, deliveries) = channel.basic_consume_rx(consume).await?;
            anyhow::Ok((deliveries, channel, connection))
        })?;
        Ok(Self { deliveries, channel, _connection, _inside: runtime.enter(), runtime })
    }

    /// The message is written as soon as [`next`](Self::next) lets the runtime run.
    fn publish(&self, queue: &str, properties: BasicProperties, body: Vec<u8>) -> Result<()> {
        let route = BasicPublishArguments::new("", queue);
        Ok(self.runtime.block_on(self.channel.basic_publish(properties, body, route))?)
    }

    fn next(&mut self) -> Result<ConsumerMessage> {
        self.runtime.block_on(self.deliveries.recv()).context("RabbitMQ closed the connection")
    }
}

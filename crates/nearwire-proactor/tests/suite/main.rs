//! One suite, which runs on each back end, and again as an unprivileged user.

mod handlers;
mod lifetimes;
mod operations;

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nearwire_proactor::*;

const TIMEOUT: Duration = Duration::from_secs(60);

macro_rules! on_each_backend {
    ($($module:ident::$test:ident),* $(,)?) => {
        on_each_backend!(@ uring, Options::default().backend(Backend::Uring), $($module::$test)*);
        on_each_backend!(@ basic_uring, Options::default().backend(Backend::Uring).basic(true), $($module::$test)*);
        on_each_backend!(@ epoll, Options::default().backend(Backend::Epoll), $($module::$test)*);
    };
    (@ $name:ident, $options:expr, $($module:ident::$test:ident)*) => {
        mod $name {
            use super::*;
            $(#[test] fn $test() { $module::$test($options) })*
        }
    };
}

on_each_backend![
    operations::tcp_connects_accepts_and_carries_more_than_its_buffers,
    operations::a_failed_connect_says_why,
    operations::a_unix_socket_connects_by_its_path,
    operations::files_are_opened_read_written_and_closed,
    operations::what_cannot_start_fails_and_gives_its_buffer_back,
    operations::a_vectored_write_gives_back_exactly_the_rest,
    operations::a_pipe_is_polled_read_and_written,
    operations::a_file_is_sent_up_to_its_end,
    operations::timers_end_in_order_and_never_early,
    operations::the_first_of_several_is_taken_and_the_others_go_on,
    operations::a_write_to_a_peer_that_has_shut_down_waits_without_spinning,
    handlers::a_busy_stream_does_not_starve_another,
    handlers::each_handler_gets_its_own_tags,
    handlers::accepts_repeat_until_they_are_cancelled,
    handlers::receives_repeat_in_order_even_while_every_buffer_is_held,
    handlers::a_close_behind_the_last_bytes_is_not_missed,
    handlers::another_thread_wakes_a_handler_and_a_task,
    handlers::tiny_queues_carry_hundreds_of_operations,
    handlers::a_retired_handler_lets_go_of_its_descriptors,
    lifetimes::a_cancelled_read_gives_its_buffer_back_and_takes_nothing,
    lifetimes::cancelling_at_random_loses_no_byte,
    lifetimes::a_dropped_future_keeps_its_buffer_until_the_kernel_is_done,
    lifetimes::dropping_things_at_random_leaks_nothing,
    lifetimes::a_handle_that_outlives_its_proactor_is_cancelled,
    lifetimes::a_descriptor_number_can_be_used_again,
    lifetimes::a_panic_in_a_task_unwinds_cleanly,
    lifetimes::a_caught_panic_loses_no_other_completion,
];

#[test]
fn the_suite_passes_for_an_unprivileged_user() {
    let mut suite = Command::new("/proc/self/exe");
    suite.args(["uring::", "epoll::"]).current_dir("/").env("TMPDIR", "/tmp");
    if rustix::process::geteuid().is_root() {
        suite.uid(65_534).gid(65_534);
    }
    let output = suite.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.matches("... ok").count() > 60, "{printed}");
}

#[test]
fn settings_out_of_range_are_refused() {
    let plain = Options::default;
    for options in [plain().entries(0), plain().buffers(0, 1), plain().spin(Duration::MAX)] {
        assert_eq!(Proactor::with(&options).err().unwrap().kind(), io::ErrorKind::InvalidInput);
    }
}

fn run<T>(options: &Options, test: impl AsyncFnOnce(&Handle) -> T) -> T {
    let mut proactor = Proactor::with(options).unwrap();
    let io = proactor.handle();
    proactor.block_on(io.timeout(TIMEOUT, test(&io))).unwrap().expect("it hung")
}

#[track_caller]
fn turn_until(proactor: &mut Proactor, mut reached: impl FnMut() -> bool) {
    let start = Instant::now();
    while !reached() {
        assert!(start.elapsed() < TIMEOUT, "it hung");
        proactor.turn(Some(Duration::from_millis(10))).unwrap();
    }
}

fn turn_without_waiting(proactor: &mut Proactor) {
    proactor.turn(Some(Duration::ZERO)).unwrap();
}

/// A socket for the proactor, and its blocking peer.
fn unix_pair() -> (Fd, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_read_timeout(Some(TIMEOUT)).unwrap();
    (Fd::new(ours).unwrap(), theirs)
}

fn tcp_pair() -> (Fd, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    theirs.set_read_timeout(Some(TIMEOUT)).unwrap();
    theirs.set_nodelay(true).unwrap();
    (Fd::new(listener.accept().unwrap().0).unwrap(), theirs)
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// A handler that keeps its completions for the test, which submits through its `Io`.
#[derive(Clone, Default)]
struct Recorder(Rc<RefCell<Record>>);

#[derive(Default)]
struct Record {
    io: Option<Io>,
    done: Vec<(u64, Done)>,
    unflushed: usize,
}

impl Handler for Recorder {
    fn start(&mut self, io: &Io) {
        self.0.borrow_mut().io = Some(io.clone());
    }

    fn complete(&mut self, _: &Io, tag: u64, done: Done) {
        let mut record = self.0.borrow_mut();
        record.done.push((tag, done));
        record.unflushed += 1;
    }

    fn flush(&mut self, _: &Io) {
        self.0.borrow_mut().unflushed = 0;
    }
}

impl Recorder {
    fn on(proactor: &mut Proactor) -> (Self, Io) {
        let recorder = Self::default();
        proactor.handle().add(recorder.clone());
        turn_without_waiting(proactor);
        let io = recorder.0.borrow_mut().io.take().unwrap();
        (recorder, io)
    }

    #[track_caller]
    fn next(&self, proactor: &mut Proactor) -> (u64, Done) {
        turn_until(proactor, || !self.0.borrow().done.is_empty());
        assert_eq!(self.0.borrow().unflushed, 0);
        self.0.borrow_mut().done.remove(0)
    }
}

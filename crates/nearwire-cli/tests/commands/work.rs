//! `nearwire work`, and `ls` on its queue.

use std::collections::HashSet;
use std::path::PathBuf;

use nearwire::{Receiver, Sender};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use serde_json::{Value, json};

use super::*;

const QUEUE: &str = "file://jobs";

impl Machine {
    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn lines(&self, name: &str) -> Vec<String> {
        let text = std::fs::read_to_string(self.file(name)).unwrap_or_default();
        text.lines().map(Into::into).collect()
    }

    fn queue(&self, name: &str) -> String {
        format!("file://{}", self.file(name).display())
    }

    fn with_jobs(jobs: &[impl AsRef<[u8]>]) -> Self {
        let machine = Self::new();
        Sender::open(machine.queue("jobs")).unwrap().send_batch(jobs).unwrap();
        machine
    }

    /// Takes all that a queue holds.
    fn left_in(&self, name: &str) -> Vec<String> {
        let mut rx = Receiver::open(self.queue(name)).unwrap();
        let next = || rx.try_recv().unwrap().map(|job| String::from_utf8_lossy(&job).into());
        std::iter::from_fn(next).collect()
    }

    /// The script finds its job in `$job`.
    fn work(&self, flags: &str, script: &str) -> Child {
        let script = format!("job=$(cat); {script}");
        let words = ["work", QUEUE].into_iter().chain(flags.split_whitespace());
        self.start(&words.chain(["--", "sh", "-c", &script]).collect::<Vec<_>>())
    }

    fn drain(&self, flags: &str, script: &str) -> Output {
        self.work(&format!("--until-empty {flags}"), script).wait_with_output().unwrap()
    }
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

#[test]
fn each_job_is_the_whole_input_of_one_command_and_no_shell_sees_it() {
    let jobs = [b"$(touch wrong); ".to_vec(), Vec::new(), rig::noise(3 << 20)];
    let machine = Machine::with_jobs(&jobs);
    let words = ["work", QUEUE, "--until-empty", "--", "cat"];
    assert!(printed(machine.run(&words, b"")) == jobs.concat());
    assert_eq!(printed(machine.run(&words, b"")), b"");
    assert_eq!(std::fs::read_dir(machine.0.path()).unwrap().count(), 1);
}

#[test]
fn a_job_that_fails_is_tried_again_blocks_nothing_and_is_put_aside() {
    let machine = Machine::with_jobs(&["bad", "flaky", "killed", "good"]);
    let script = "echo $job >> ran; case $job in
        bad) exit 7;; killed) kill -9 $$;; flaky) [ -e again ] || { touch again; exit 1; };; esac";
    let output = machine.drain("", script);
    assert_fails(&output, 0, "(exit status: 7) in attempt 3 of 3, and went to file://jobs.failed");
    let count = |job| machine.lines("ran").iter().filter(|ran| *ran == job).count();
    assert_eq!(["bad", "flaky", "killed", "good"].map(count), [3, 2, 3, 1]);
    let mut failed = machine.left_in("jobs.failed");
    failed.sort();
    assert_eq!((failed, machine.left_in("jobs")), (vec!["bad".into(), "killed".into()], vec![]));
}

#[test]
fn a_job_that_runs_out_of_time_has_failed_even_if_it_then_exits_with_0() {
    let machine = Machine::with_jobs(&["slow"]);
    let flags = "--timeout 200ms --attempts 1 --failed file://slow";
    assert_fails(&machine.drain(flags, "trap 'exit 0' TERM; sleep 600 & wait"), 0, "out of time");
    assert_eq!(machine.left_in("slow"), ["slow"]);
}

#[test]
fn a_job_that_cannot_be_put_aside_stays_and_the_others_are_done() {
    let machine = Machine::with_jobs(&["too long", "ok"]);
    let flags = "--attempts 1 --failed file://small?max_message=4";
    assert_fails(&machine.drain(flags, "[ \"$job\" = ok ]"), 1, "still in the queue");
    assert_eq!(machine.left_in("jobs"), ["too long"]);
}

#[test]
fn mistakes_are_refused_and_cost_no_job() {
    let machine = Machine::with_jobs(&["one", "two"]);
    let work = |words: &[&str]| machine.run(&[&["work"], words].concat(), b"");
    assert_fails(&work(&[QUEUE, "--jobs", "2", "--", "/no/such/program"]), 1, "cannot start");
    assert_fails(&work(&[QUEUE, "--failed", "file://./jobs", "--", "false"]), 2, "itself");
    assert_fails(&work(&[QUEUE, "--attempts", "0", "--", "true"]), 2, "--attempts");
    assert_fails(&work(&["shm://jobs", "--", "true"]), 2, "file://");
    assert_fails(&work(&[QUEUE]), 2, "COMMAND");
    assert_eq!(machine.left_in("jobs"), ["one", "two"]);
}

#[test]
fn sigterm_lets_the_running_jobs_finish_and_starts_no_other() {
    let machine = Machine::with_jobs(&["1", "2", "3"]);
    let script = "echo $job >> began; until [ -e go ]; do sleep 0.01; done; echo $job >> done";
    let mut work = Daemon(machine.work("--jobs 2", script));
    until("two jobs at once", || (machine.lines("began").len() == 2).then_some(()));
    signal(&work.0, Signal::TERM);
    let mut said = String::new();
    BufReader::new(work.0.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
    assert!(said.contains("finishing"), "{said}");
    std::fs::write(machine.file("go"), "").unwrap();
    assert!(work.0.wait().unwrap().success());
    assert_eq!((machine.lines("done").len(), machine.left_in("jobs")), (2, vec!["3".into()]));
}

#[test]
fn a_kill_or_a_second_signal_leaves_no_process_and_keeps_the_job() {
    for repeated in [Signal::KILL, Signal::TERM] {
        let machine = Machine::with_jobs(&["endless"]);
        let mut work = Daemon(machine.work("", "sleep 600 & echo $$ $! >> pids; wait"));
        let pids = until("the job", || machine.lines("pids").pop());
        let open =
            |pid: &str| pidfd_open(Pid::from_raw(pid.parse().ok()?)?, PidfdFlags::empty()).ok();
        let pidfds: Vec<_> = pids.split(' ').map(|pid| open(pid).unwrap()).collect();
        until("its end", || {
            signal(&work.0, repeated);
            work.0.try_wait().unwrap()
        });
        for pidfd in pidfds {
            let mut fds = [rustix::event::PollFd::new(&pidfd, rustix::event::PollFlags::IN)];
            assert_eq!(rustix::event::poll(&mut fds, TIMEOUT.try_into().ok().as_ref()), Ok(1));
        }
        assert_eq!(machine.left_in("jobs"), ["endless"]);
    }
}

#[test]
fn kills_at_random_moments_lose_no_job() {
    let jobs: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    let (machine, mut random) = (Machine::with_jobs(&jobs), fastrand::Rng::with_seed(18));
    // Jobs that end in 7 always fail.
    let script = "case $job in *7) exit 1;; esac; echo $job >> done";
    for _ in 0..15 {
        let _work = Daemon(machine.work("--jobs 3 --attempts 2", script));
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..60_000)));
    }
    assert!(machine.drain("--jobs 3 --attempts 2", script).status.success());
    let (bad, good) = jobs.into_iter().partition::<HashSet<_>, _>(|job| job.ends_with('7'));
    assert_eq!(HashSet::from_iter(machine.lines("done")), good);
    assert_eq!(HashSet::from_iter(machine.left_in("jobs.failed")), bad);
}

#[test]
fn ls_counts_a_queues_unfinished_jobs_and_takes_none() {
    let machine = Machine::new();
    let ls = |address| machine.run(&["ls", address, "--json"], b"");
    assert_fails(&ls(QUEUE), 1, "no such queue");
    assert!(!machine.file("jobs").exists());
    let mut tx = Sender::open(machine.queue("jobs?capacity=256KiB")).unwrap();
    let mut rx = Receiver::open(machine.queue("jobs")).unwrap();
    // The jobs that stay lie across the end of the ring, with a gap among them.
    tx.send(&[0; 200_000]).unwrap();
    drop(rx.recv().unwrap());
    tx.send_batch(&[&[1; 7][..], &[2; 7], &[3; 100_007], &[4; 7]]).unwrap();
    let held = rx.recv().unwrap();
    drop(rx.recv().unwrap());

    let shown: Value = serde_json::from_slice(&printed(ls(QUEUE))).unwrap();
    let room = (256 << 10) - 100_064;
    let expected = json!([{
        "address": QUEUE, "messages": 3, "bytes": 100_021, "room": room, "capacity": 256 << 10,
    }]);
    assert_eq!(shown, expected);
    let table = String::from_utf8(printed(machine.run(&["ls", QUEUE], b""))).unwrap();
    let words: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(words, [QUEUE, "3", "100,021", "162,080", "262,144"]);
    assert_eq!((held.deliveries(), rx.recv().unwrap().deliveries()), (1, 1));

    std::fs::write(machine.file("text"), "no queue").unwrap();
    assert_fails(&ls("file://text"), 1, "not a Nearwire queue");
    assert_fails(&ls("file://."), 1, "not a Nearwire queue");
    assert_fails(&ls("shm://name"), 1, "file://");
}

#[test]
fn a_process_group_that_the_command_has_made_ends_with_it() {
    let machine = Machine::with_jobs(&["job"]);
    // It would keep the output open.
    let script =
        "timeout 600 sh -c 'touch begun; sleep 600' & until [ -e begun ]; do sleep 0.01; done";
    let start = std::time::Instant::now();
    printed(machine.drain("", script));
    assert!(start.elapsed().as_secs() < 300);
}

#[test]
fn many_jobs_run_at_once_under_a_low_limit_of_descriptors() {
    let scratch = rig::Scratch::new();
    scratch.run(
        "seq 30 | nearwire send file://jobs; ulimit -Sn 64; mkdir begun
        timeout 60 nearwire work file://jobs --jobs 30 --until-empty -- \
            sh -c 'touch begun/$(cat); until [ $(ls begun | wc -l) = 30 ]; do sleep 0.1; done'",
    );
}

#[test]
fn a_failed_job_reaches_a_receiver_that_has_taken_the_place_of_another() {
    let scratch = rig::Scratch::new();
    let taken = scratch.run(
        "export NEARWIRE_DIR=$PWD; nearwire send file://jobs one two
        (nearwire recv shm://bad --count 1; touch gone; nearwire recv shm://bad --count 1 --timeout 60s) &
        nearwire work file://jobs --attempts 1 --until-empty --failed 'shm://bad?connect_timeout=60s' -- \
            sh -c '[ $(cat) = one ] || until [ -e gone ]; do sleep 0.01; done; false'
        wait $!",
    );
    assert_eq!(taken, "one\ntwo\n");
}

//! `bench`: what it measures, and how it copes. No test here depends on how fast anything is.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::*;

pub fn bench(machine: &Machine, words: &str) -> Output {
    machine.run(&["bench"].into_iter().chain(words.split_whitespace()).collect::<Vec<_>>(), b"")
}

/// What was printed, which must fit the terminal.
#[track_caller]
pub fn text(output: Output) -> String {
    let text = String::from_utf8(printed(output)).unwrap();
    assert_eq!(text.lines().find(|line| line.chars().count() > 100), None);
    text
}

/// The same words, however they were wrapped and aligned.
pub fn flat(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn saved(machine: &Machine) -> Value {
    serde_json::from_slice(&std::fs::read(machine.0.path().join("out/run.json")).unwrap()).unwrap()
}

fn series(run: &Value) -> impl Iterator<Item = &Value> {
    run["groups"].as_array().unwrap().iter().flat_map(|group| group["series"].as_array().unwrap())
}

/// The files in the directory that is also its temporary one.
fn files(machine: &Machine) -> Vec<String> {
    machine
        .0
        .path()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

/// The processes that were started on this machine, with their command lines.
fn processes(machine: &Machine) -> Vec<(String, String)> {
    let own = |entry: std::fs::DirEntry| {
        // Servers run in directories below the machine's own.
        let directory = std::fs::read_link(entry.path().join("cwd")).ok()?;
        let here = directory.starts_with(machine.0.path().canonicalize().unwrap());
        let words = std::fs::read_to_string(entry.path().join("cmdline")).ok().filter(|_| here)?;
        Some((entry.file_name().into_string().ok()?, words))
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(own).collect()
}

/// Runs `bench` with a shell script in the place of `nearwire-peers`.
fn bench_with_script(machine: &Machine, script: &str, words: &str) -> Output {
    // If this process wrote the file, another test's child could inherit the descriptor, and while
    // that is open the file cannot be run.
    let mut tee = machine.command("tee").arg("peers").spawn().unwrap();
    tee.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    tee.wait_with_output().unwrap();
    let peers = machine.0.path().join("peers");
    std::fs::set_permissions(&peers, PermissionsExt::from_mode(0o700)).unwrap();
    let mut command = machine.command(PROGRAM);
    command.arg("bench").args(words.split(' ')).env("NEARWIRE_PEERS", &peers).output().unwrap()
}

/// Checks that every subject has `count` rounds, each with the figures of its experiment.
fn assert_measured(run: &Value, count: usize) {
    for series in series(run) {
        let rounds = series["rounds"].as_array().unwrap();
        assert!(rounds.len() == count || series["skipped"].is_string(), "{series}");
        for round in rounds {
            let figure = |name: &str| {
                round[name].as_f64().unwrap_or_else(|| panic!("no {name} in {series}"))
            };
            assert!(figure("ns") > 0.0 && figure("cpu_ns") > 0.0, "{series}");
            assert!(figure("messages") >= 1.0, "{series}");
            if ["http", "broker"].iter().all(|name| series["job"]["experiment"] != *name) {
                let counters = ["switches", "minor_faults", "major_faults"];
                assert!(counters.iter().all(|name| figure(name) >= 0.0));
            }
            assert!(round["p50_ns"].as_f64() <= round["max_ns"].as_f64());
        }
    }
}

#[test]
fn every_experiment_runs_on_every_scheme_that_can_and_names_those_that_cannot() {
    let machine = Machine::new();
    let small = "--sizes 64 --counts 200 --slots 1,4 --rates 10000 --subscribers 3 --connections 2 --rounds 2 --duration 1ms";
    let table = text(bench(&machine, &format!("all {small} --details --out out")));
    let run = saved(&machine);
    let mut subjects: Vec<_> =
        nearwire::Scheme::ALL.iter().map(|scheme| scheme.capabilities().name).collect();
    subjects.extend(["shm?memory=posix", "shm?memory=anon"]);
    for (experiment, variant, unable) in [
        ("pingpong", "", &[][..]),
        ("stream", "", &[]),
        ("stream", "bursts", &[]),
        ("stream", "cold bursts", &[]),
        ("bulk", "programs", &["pipe", "shm?memory=anon"]),
        ("bulk", "threads", &[]),
        ("paced", "", &[]),
        ("fanout", "", &["udp"]),
        ("busy", "one CPU", &[]),
    ] {
        for &subject in &subjects {
            let subject = if (experiment, subject) == ("fanout", "file") {
                "file?capacity=1MiB"
            } else {
                subject
            };
            let is_it = |series: &&Value| {
                ["experiment", "variant", "subject"].map(|key| &series["job"][key])
                    == [experiment, variant, subject]
            };
            let noted =
                flat(&table).contains(&format!("{experiment}: {subject} is left out, because"));
            let measured = series(&run).any(|series| is_it(&series));
            assert!(
                if unable.contains(&subject) { noted && !measured } else { measured },
                "{experiment} {variant} {subject}"
            );
        }
    }
    assert_measured(&run, 2);
    for words in [
        "rabbitmq is left out, because its client is in nearwire-peers",
        "zeromq is left out, because its client is in nearwire-peers",
        "loaned shm?memory=anon sleep",
        "bare file spin",
        "bare futex sleep",
        "with random gaps",
        "process ring",
        "Time that thread mutex saves",
        "topic?memory=posix",
        "migrations",
        "governor",
        "Advice",
    ] {
        let possible =
            words != "bare file spin" || run["machine"]["cpus"][0] != run["machine"]["cpus"][1];
        assert_eq!(flat(&table).contains(words), possible, "{words}");
    }
    let rounds: usize = series(&run).map(|series| series["rounds"].as_array().unwrap().len()).sum();
    assert_eq!(
        std::fs::read_to_string(machine.0.path().join("out/rounds.csv")).unwrap().lines().count(),
        rounds + 1
    );
    assert_eq!(text(bench(&machine, "report out --details")), table);
    assert_eq!((files(&machine), processes(&machine)), (vec!["out".into()], vec![]));
}

#[test]
fn the_default_run_has_a_steady_rate_and_a_busy_cpu_beside_a_pipe() {
    let machine = Machine::new();
    let table = flat(&text(bench(&machine, "--sizes 64 --rounds 1 --duration 5ms --out out")));
    let run = saved(&machine);
    assert_measured(&run, 1);
    let row = |experiment: &str, variant: &str, subject: &str| {
        let is_it = |series: &&Value| {
            ["experiment", "variant", "subject"].map(|key| &series["job"][key])
                == [experiment, variant, subject]
        };
        series(&run).find(is_it).unwrap_or_else(|| panic!("no {experiment} {subject} in {table}"))
    };
    for subject in ["shm", "pipe"] {
        let steady = row("steady", "", subject);
        assert_eq!(steady["job"]["numbers"]["rate"], 1000);
        // Those of the warm-up are not among them.
        let times = steady["latency"].as_object().unwrap().values();
        assert_eq!(times.map(|count| count.as_u64().unwrap()).sum::<u64>(), 5);
        assert!(steady["rounds"][0]["receiver_cpu_share"].as_f64() > Some(0.0));
        let cpus = &row("busy", "one CPU", subject)["job"]["cpus"];
        assert_eq!(cpus[0], cpus[1]);
    }
    for words in [
        "a second, with even gaps (1 round) wait p50 p99 p99.9 max receiver's CPU",
        "Round trip on one busy CPU, 64 B (1 round) wait mean p50 p99",
        "For 1,000 messages of 64 B a second, with even gaps,",
        "For round trips of 64 B on one busy CPU,",
    ] {
        assert!(table.contains(words), "{words} in {table}");
    }
    assert_eq!((files(&machine), processes(&machine)), (vec!["out".into()], vec![]));
}

#[test]
fn steady_names_what_it_leaves_out() {
    for (words, reason) in [
        ("--rates 1", "64 B at 1 a second is left out, because each round would warm up"),
        ("--sizes 1GiB", "1 GiB at 100 a second is left out, because it is over 250 MB"),
        ("--only udp", "udp is left out, because it may lose messages"),
    ] {
        assert_fails(&bench(&Machine::new(), &format!("steady {words}")), 2, reason);
    }
}

#[test]
fn busy_loops_share_the_cpus_of_the_two_sides_and_die_with_a_killed_benchmark() {
    let machine = Machine::new();
    let mut bench = Daemon(machine.start(&["bench", "busy", "--only=pipe", "--duration=1000s"]));
    let [first, second] = nearwire_bench::machine::cpus::choose_two().unwrap();
    // Each of the CPUs has a loop, besides the two sides.
    let mut expected = vec![first, second];
    expected.dedup();
    expected.extend([first, second]);
    expected.sort();
    let pinned_to = |(pid, words): (String, String)| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let cpus = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
        cpus.trim().parse::<usize>().ok().filter(|_| words.contains("bench-worker"))
    };
    until("the round to start", || {
        let mut cpus: Vec<_> = processes(&machine).into_iter().filter_map(pinned_to).collect();
        cpus.sort();
        (cpus == expected).then_some(())
    });
    bench.0.kill().unwrap();
    until("every process to end", || processes(&machine).is_empty().then_some(()));
}

#[test]
fn a_size_past_a_schemes_limit_is_labelled_or_left_out_by_name() {
    let table = flat(&text(bench(&Machine::new(), "--only mq,udp,file --sizes 16MiB --rounds 1")));
    for words in [
        "Round trip, 16 MiB",
        "mq?chunk sleep",
        "file?capacity=32MiB auto",
        "pingpong: udp over 65,507 B is left out",
    ] {
        assert!(table.contains(words), "{words} in {table}");
    }
}

#[test]
fn subjects_that_fail_or_hang_are_reported_and_the_others_go_on() {
    let machine = Machine::new();
    let offer = ["hangs", "crashes", "fine"]
        .map(|name| format!(r#"["stream",{{"name":"{name}","wait":"sleep"}}]"#))
        .join(",");
    let script = format!(
        r#"#!/bin/sh
        case "$*" in
            bench-subjects) echo '[{offer}]';;
            *hangs*) echo "/dev/shm/${{TMPDIR##*/}}-x" > memory; touch "$(cat memory)"; mkdir -p "$(cat memory)-folder/inner"; sleep 1000 & sleep 1000;;
            *crashes*) kill -9 $$;;
            *) echo '{{"Done":{{"figures":{{"ns":5}},"latency":{{}}}}}}';;
        esac"#
    );
    let words =
        "--only hangs,crashes,unix?max_message=10,pipe,fine --sizes 1kib --rounds 2 --timeout 5s";
    let output = bench_with_script(&machine, &script, words);
    for reason in [
        "hangs failed: it did not finish within 5s",
        "crashes failed: its worker ended with signal: 9",
        "unix?max_message=10 failed: unix?max_message=10: send: a 1,024-byte",
    ] {
        assert_fails(&output, 1, reason);
    }
    let table = flat(&String::from_utf8(output.stdout).unwrap());
    assert!(
        table.contains("fine sleep 200 M")
            && table.contains("Stream, 1 KiB (2 rounds)")
            && table.contains("pipe sleep"),
        "{table}"
    );
    let memory = std::fs::read_to_string(machine.0.path().join("memory")).unwrap();
    for path in [memory.trim().into(), format!("{}-folder", memory.trim())] {
        assert!(!std::path::Path::new(&path).exists(), "{path}");
    }
    assert_eq!((files(&machine).len(), processes(&machine)), (2, vec![]));
}

#[test]
fn a_shared_server_starts_once_and_ends_with_the_run() {
    let machine = Machine::new();
    let script = r#"#!/bin/sh
        sample() { echo '{"Done":{"figures":{'$1'},"latency":{}}}'; }
        case "$*" in
            bench-subjects) echo '[["broker",{"name":"rabbitmq"}],["broker",{"name":"zeromq","unavailable":"of a test"}]]';;
            *"start server"*) sleep 1000 >/dev/null & echo $! >> servers; sample '"port":1234,"pid":'$!;;
            *'"address":"1234 '$(cat servers)'"'*) kill -0 $(cat servers) && sample '"ns":5';;
        esac"#;
    let words = "broker --only rabbitmq,zeromq --parts echo --sizes 4,8 --rounds 2 --out out";
    let table = flat(&text(bench_with_script(&machine, script, words)));
    assert_eq!(table.matches("rabbitmq 5.00 ns").count(), 2, "{table}");
    assert!(table.contains("zeromq is left out, because of a test"), "{table}");
    let servers = std::fs::read_to_string(machine.0.path().join("servers")).unwrap();
    assert_eq!(servers.lines().count(), 1);
    assert!(series(&saved(&machine)).all(|series| series["job"]["address"].is_null()));
    assert_eq!((files(&machine).len(), processes(&machine)), (3, vec![]));
}

#[test]
fn ctrl_c_keeps_what_was_finished_and_leaves_no_process_or_queue() {
    for (words, long) in [
        ("bulk --counts 100,400000000", "400000000"),
        ("paced --rates 1,1000000 --sizes 64 --duration 1000s", "paced"),
    ] {
        let machine = Machine::new();
        let words = format!("bench {words} --only sysv --rounds 2 --out out");
        let child = machine.start(&words.split(' ').collect::<Vec<_>>());
        let queues = |pids: &[String]| {
            let all = std::fs::read_to_string("/proc/sysvipc/msg").unwrap();
            all.lines()
                .filter(|line| pids.iter().any(|pid| line.split_whitespace().nth(5) == Some(pid)))
                .count()
        };
        let start = Instant::now();
        let workers = loop {
            let all = processes(&machine)
                .into_iter()
                .filter(|(_, words)| words.contains("bench-worker") && words.contains(long));
            let workers: Vec<_> = all.map(|(pid, _)| pid).collect();
            if queues(&workers) == if long == "paced" { 2 } else { 1 } {
                break workers;
            }
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(5));
        };
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -INT {}", child.id())])
                .status()
                .unwrap()
                .success()
        );
        let output = child.wait_with_output().unwrap();
        assert_fails(&output, 1, "interrupted");
        assert_eq!(
            (queues(&workers), files(&machine), processes(&machine)),
            (0, vec!["out".into()], vec![])
        );
        let run = saved(&machine);
        let finished = if long == "paced" { 0 } else { 2 };
        assert_eq!((series(&run).count(), &run["interrupted"]), (finished, &Value::Bool(true)));
        assert_eq!(
            String::from_utf8(output.stdout).unwrap().matches("100 messages of").count() >= 2,
            finished > 0
        );
    }
}

#[test]
fn a_round_that_ctrl_c_cuts_short_adds_to_no_subjects_percentiles() {
    let machine = Machine::new();
    // The fourth job is the second half of the second round.
    let script = r#"#!/bin/sh
        case "$*" in
            bench-subjects) echo '[["pingpong",{"name":"a"}],["pingpong",{"name":"b"}]]';;
            *) echo >> jobs; [ $(wc -l < jobs) = 4 ] && kill -INT $PPID && sleep 1000
               echo '{"Done":{"figures":{"ns":5},"latency":{"5":1}}}';;
        esac"#;
    let output = bench_with_script(&machine, script, "pingpong --only a,b --sizes 4 --out out");
    assert_fails(&output, 1, "interrupted");
    let run = saved(&machine);
    let counts = |it: &Value| (it["rounds"].as_array().unwrap().len(), it["latency"]["5"].as_u64());
    assert_eq!(series(&run).map(counts).collect::<Vec<_>>(), [(1, Some(1)); 2]);
}

#[test]
fn experiments_that_cannot_send_loans_leave_them_out() {
    for experiment in ["bulk", "paced", "fanout", "steady"] {
        let output = Machine::new().run(&["bench", experiment, "--only=loaned shm"], b"");
        assert_fails(&output, 2, "loaned shm is left out, because this experiment copies");
    }
}

#[test]
fn precision_is_reached_or_said_not_to_be() {
    let (machine, twins) = (Machine::new(), "--only pipe,pipe --sizes 32 --duration 1ms");
    let table = flat(&text(bench(&machine, &format!("{twins} --precision 100000%"))));
    assert!(
        table.contains("(10 rounds; reached ±100000%)") && table.contains("pipe (2)"),
        "{table}"
    );
    let table = flat(&text(bench(&machine, &format!("{twins} --precision 0% --patience 300ms"))));
    assert!(table.contains("could not reach ±0% within 300ms"), "{table}");
}

#[test]
fn system_calls_are_counted_for_each_message() {
    let machine = Machine::new();
    let words =
        "bulk buffer --counts 10000 --slots 1 --sizes 64 --rounds 1 --syscalls --out out --only";
    let output = machine.run(
        &format!("bench {words}").split(' ').chain(["dgram,thread semaphores"]).collect::<Vec<_>>(),
        b"",
    );
    assert!(text(output).contains("futex time"));
    for series in series(&saved(&machine)) {
        let calls = |name: &str| series["syscalls"][name][0].as_f64().unwrap_or(0.0);
        match series["job"]["subject"] == "dgram" {
            true => assert!(
                [calls("sendto"), calls("recvmsg")].iter().all(|calls| (calls - 1.0).abs() < 0.05),
                "{series}"
            ),
            false => assert!(
                calls("futex") > 0.0 && series["syscalls"]["futex"][1].as_f64() > Some(0.0),
                "{series}"
            ),
        }
    }
}

#[test]
fn it_works_inside_a_set_of_one_cpu() {
    let machine = Machine::new();
    let cpu = nearwire_bench::machine::cpus::choose_two().unwrap()[1].to_string();
    let run = |words: &str| {
        machine
            .command("taskset")
            .args(["-c", &cpu, PROGRAM, "bench"])
            .args(words.split(';'))
            .output()
            .unwrap()
    };
    let small =
        "--sizes=64;--counts=100;--slots=2;--rates=10000;--subscribers=2;--rounds=1;--duration=1ms";
    let table = flat(&text(run(&format!(
        "all;{small};--only=shm;--only=bare memory;--only=topic;--only=process ring"
    ))));
    for words in [
        &format!("CPUs {cpu} and {cpu}"),
        "Both sides are on one CPU",
        "bare memory is left out",
        "shm spin",
        "topic auto",
    ] {
        assert!(table.contains(words), "{words} in {table}");
    }
    assert_fails(&run("--cpus=1023"), 2, "CPU 1023 is not among");
}

#[test]
fn list_shows_what_there_is_and_mistakes_exit_with_2() {
    let machine = Machine::new();
    let list = text(bench(&machine, "--list"));
    assert!(
        ["pingpong", "stream", "bulk", "buffer", "paced", "fanout", "steady", "busy"]
            .iter()
            .all(|name| list.lines().any(|line| line == *name))
    );
    assert!(flat(&list).contains("thread mutex") && flat(&list).contains("loaned shm"));
    for (words, reason) in [
        ("--only smh", "did you mean \"shm\""),
        ("--only shm://named", "without a name"),
        ("buffer --only unix", "not a subject"),
        ("--only udp --sizes 1MiB", "nothing to measure"),
        ("--precision 5", "0.5%"),
        ("--sizes 3", "4 B to 1 GiB"),
        ("--rounds 0", "--rounds"),
    ] {
        assert_fails(&bench(&machine, words), 2, reason);
    }
}

/// As in a container, where the session's leader has no number.
#[test]
fn it_works_in_a_pid_namespace() {
    let words = "pingpong --only=shm,pipe --sizes=64 --rounds=1 --duration=1ms";
    let machine = Machine::new();
    let mut unshare = machine.command("unshare");
    unshare.args(["--map-root-user", "--pid", "--fork", "--mount-proc", PROGRAM, "bench"]);
    let table = flat(&text(unshare.args(words.split(' ')).output().unwrap()));
    assert!(table.contains("(1 round)") && !table.contains("failed"), "{table}");
}

#[test]
fn http_drives_every_server_with_every_client() {
    let machine = Machine::new();
    let words = "http --sizes 20KiB --connections 9 --rounds 1 --duration 1ms --out out";
    let table = flat(&text(bench(&machine, words)));
    assert!(
        !table.contains("Left out") && table.contains("as fast nearwire is as nginx"),
        "{table}"
    );
    let run = saved(&machine);
    assert_eq!(series(&run).count(), 6 * 6);
    assert!(series(&run).all(|series| series["rounds"][0]["failed"] == 0.0), "{table}");
    assert_eq!((files(&machine), processes(&machine)), (vec!["out".into()], vec![]));
    assert_fails(&bench(&machine, "http --parts gopher"), 2, "\"gopher\" is not a part");
}

/// It needs `nearwire-peers` beside `nearwire`. `scripts/test` builds it there, without iceoryx2.
#[test]
fn broker_runs_every_peer() {
    let machine = Machine::new();
    let words = "bench broker --sizes 70000 --connections 3 --subscribers 2 --rounds 1 --duration 1ms --out out";
    let mut command = machine.command(PROGRAM);
    command.args(words.split(' ')).env_remove("NEARWIRE_PEERS");
    let table = flat(&text(command.output().unwrap()));
    assert!(!table.contains("Left out") && table.contains("rabbitmq sleep"), "{table}");
    let run = saved(&machine);
    assert_eq!(series(&run).count(), 9 + 9 + 2 + 4);
    assert_measured(&run, 1);
    assert_eq!(files(&machine), ["out"]);
    // Erlang's helpers leave the server's process group, and end when they see its pipes close.
    until("the helpers to end", || processes(&machine).is_empty().then_some(()));
}

#[test]
fn broker_calls_one_that_the_user_started_and_hides_its_secret() {
    let machine = Machine::new();
    let address = format!("unix://{}/socket?auth=secret", machine.0.path().display());
    let words = [&["broker", "--frames", "unix://socket"][..], &["reply", &address, "--echo"]];
    let own = words.map(|words| machine.start(words));
    let output = bench(
        &machine,
        &format!("broker --broker {address} --sizes 4 --rounds 1 --parts echo --out out"),
    );
    for mut child in own {
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    assert!(text(output).contains("auth=***") && !saved(&machine).to_string().contains("secret"));
}

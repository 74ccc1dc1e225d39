//! Saved runs: `bench report`, `bench compare`, and the page in a real browser.

use serde_json::{Value, json};

use super::bench::{bench, flat, text};
use super::*;

/// One run in each format that a release has written. Never change them.
const VERSION_1: &str = include_str!("../fixtures/version-1.json");
const VERSION_2: &str = include_str!("../fixtures/version-2.json");

fn write(machine: &Machine, name: &str, text: impl ToString) {
    std::fs::write(machine.0.path().join(name), text.to_string()).unwrap();
}

fn read(machine: &Machine, name: &str) -> String {
    std::fs::read_to_string(machine.0.path().join(name)).unwrap()
}

/// The saved run with `change` made to each of its series.
fn changed(mut change: impl FnMut(&mut Value)) -> Value {
    let mut run: Value = serde_json::from_str(VERSION_2).unwrap();
    let groups = run["groups"].as_array_mut().unwrap();
    groups
        .iter_mut()
        .flat_map(|group| group["series"].as_array_mut().unwrap())
        .for_each(&mut change);
    run
}

#[test]
fn a_run_of_every_format_version_opens_whole() {
    let machine = Machine::new();
    for (saved, rounds) in [(VERSION_1, "mean_ns"), (VERSION_2, "ns")] {
        write(&machine, "run.json", format!("\u{feff}{}\r\n", saved.replace('\n', "\r\n")));
        let table = text(bench(&machine, "report run.json --out out"));
        assert!(table.contains("Round trip, 32 B") && table.contains("Advice"), "{table}");
        assert_eq!(
            read(&machine, "out/rounds.csv").lines().count() - 1,
            saved.matches(&format!("\"{rounds}\":")).count()
        );
    }
    write(&machine, "run.json", json!({ "version": 3 }));
    assert_fails(&bench(&machine, "report run.json"), 1, "format version 3");
    write(&machine, "run.json", &VERSION_2[..5000]);
    assert_fails(&bench(&machine, "report run.json"), 1, "EOF");
    assert_fails(&bench(&machine, "report missing"), 1, "No such file");
}

#[test]
fn known_figures_give_the_right_verdicts_and_advice() {
    let machine = Machine::new();
    // The machine is four times slower in every other round, for all alike.
    let row = |name: &str, times: [f64; 6]| {
        let job = json!({ "experiment": "pingpong", "subject": name, "size": 32, "cpus": [0, 1], "duration": { "secs": 0, "nanos": 1 } });
        let rounds: Vec<_> = times
            .iter()
            .zip([1.0, 4.0].iter().cycle())
            .map(|(ns, slow)| json!({ "ns": ns * slow }))
            .collect();
        json!({ "job": job, "subject": { "name": name, "wait": "sleep" }, "rounds": rounds, "latency": {} })
    };
    let mut run = changed(|_| ());
    let series = [
        row("udp", [50.0; 6]),
        row("pipe", [100.0; 6]),
        row("mq", [99.0, 103.0, 102.0, 101.0, 104.0, 102.0]),
        row("tcp", [190.0, 200.0, 200.0, 200.0, 200.0, 230.0]),
    ];
    run["groups"] = json!([{ "title": "Known", "series": series }]);
    write(&machine, "run.json", run);
    let table = flat(&text(bench(&machine, "report run.json")));
    for words in [
        "- best pipe",
        "- 2.00 (2.00-2.00) mq",
        "pipe is fastest at a mean of 250 ns, in a tie with mq; tcp is next at a mean of 500 ns.",
        "To reach another machine, use tcp",
    ] {
        assert!(table.replace("2.000", "2.00").contains(words), "{words} in {table}");
    }
}

#[test]
fn advice_quotes_the_table_and_weighs_tails_and_cpu_time() {
    let machine = Machine::new();
    // A round's own median is not that of all messages together, which is what the table shows.
    let row = |name: &str, median: u32, tail: u32, share: f64| {
        let job = json!({ "experiment": "steady", "subject": name, "size": 64, "numbers": { "rate": 1000 }, "cpus": [0, 1], "duration": { "secs": 0, "nanos": 1 } });
        let rounds = vec![json!({ "ns": median + 7, "receiver_cpu_share": share }); 6];
        let latency = json!({ median.to_string(): 900, tail.to_string(): 100 });
        json!({ "job": job, "subject": { "name": name }, "rounds": rounds, "latency": latency })
    };
    let report = |shm: Value| {
        let mut run = changed(|_| ());
        let series = [shm, row("pipe", 400, 500, 0.02), row("unix", 450, 600, 0.01)];
        run["groups"] = json!([{ "title": "Known", "series": series }]);
        write(&machine, "run.json", run);
        flat(&text(bench(&machine, "report run.json")))
    };
    let costly = report(row("shm", 100, 900, 0.04));
    for words in [
        "shm 100 ns 900 ns 900 ns 900 ns 4.0% best",
        "shm is fastest at a median of 100 ns (p99 900 ns, receiver's CPU 4.0%); pipe is next at a median of 400 ns.",
        "For a shorter tail, use pipe, at a median of 400 ns (p99 500 ns).",
        "For less CPU time, use unix, at a median of 450 ns (receiver's CPU 1.0%).",
    ] {
        assert!(costly.contains(words), "{words} in {costly}");
    }
    let close = report(row("shm", 100, 550, 0.012));
    assert!(close.contains("shm is fastest") && !close.contains(", use pipe"), "{close}");
    assert!(!close.contains(", use unix"), "{close}");
}

#[test]
fn compare_fails_only_on_a_sure_regression_past_the_tolerance() {
    let machine = Machine::new();
    let timed = |factor: f64, rounds: u32| {
        changed(|series| {
            let factor = if series["job"]["subject"] == "pipe" { factor } else { 1.0 };
            series["rounds"] = (0..rounds)
                .map(|round| json!({ "ns": factor * f64::from(1000 + round) }))
                .collect();
        })
    };
    write(&machine, "a", timed(1.0, 8));
    let compare = |after: Value, flags: &str| {
        write(&machine, "b", after);
        bench(&machine, &format!("compare a b {flags}"))
    };
    assert!(
        flat(&text(compare(timed(0.5, 8), "--fail-over 0%"))).contains("-50% -50% to -50% faster")
    );
    assert!(flat(&text(compare(timed(1.05, 8), "--fail-over 10%"))).contains("+5.0%"));
    assert!(text(compare(timed(1.2, 8), "")).contains("SLOWER"));
    assert_fails(&compare(timed(1.2, 8), "--fail-over 10%"), 1, "regressed");
    assert_fails(&compare(timed(9.0, 1), "--fail-over 10%"), 1, "enough rounds");
    let failing =
        changed(|series| (series["failure"], series["rounds"]) = (json!("it broke"), json!([])));
    assert_fails(&compare(failing, "--fail-over 10%"), 1, "regressed");
    assert_fails(
        &compare(changed(|series| series["job"]["size"] = json!(5)), ""),
        1,
        "no row in common",
    );
}

#[test]
fn absurd_figures_in_a_saved_run_crash_nothing() {
    let machine = Machine::new();
    for (figure, number) in [(0.0, 0), (-1.0, 1), (1e308, u64::MAX), (1e-300, 1 << 40)] {
        let run = changed(|series| {
            series["job"]["size"] = json!(number);
            series["latency"] = json!({ "0": number, number.to_string(): number });
            series["subject"]["twin"] = json!(number);
            series["job"]["numbers"]
                .as_object_mut()
                .unwrap()
                .values_mut()
                .for_each(|value| *value = json!(number));
            let rounds = series["rounds"].as_array_mut().unwrap().iter_mut().step_by(2);
            rounds
                .flat_map(|round| round.as_object_mut().unwrap().values_mut())
                .for_each(|value| *value = json!(figure));
        });
        write(&machine, "run.json", run);
        printed(bench(&machine, "report run.json --details --out out"));
        printed(bench(&machine, "compare run.json run.json"));
    }
}

/// Opens a page in headless Chromium, and gives what `script` makes of it, as `page`.
fn browse(machine: &Machine, path: &str, width: u32, script: &str) -> Value {
    let frame = format!(
        "<iframe src='{path}' style='width:{width}px;height:900px'></iframe><script>onload = () => {{
            const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
            document.body.textContent = 'RESULT' + encodeURIComponent(JSON.stringify((() => {{ {script} }})())).replaceAll('%', '\\\\u00') + 'RESULT';
        }}</script>"
    );
    write(machine, "frame.html", frame);
    let mut browser = machine.command(&std::env::var("CHROMIUM").unwrap_or("chromium".into()));
    let flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-dev-shm-usage --allow-file-access-from-files --user-data-dir=profile --dump-dom";
    browser.args(flags.split(' ')).env("HOME", machine.0.path());
    if std::os::unix::fs::MetadataExt::uid(&machine.0.path().metadata().unwrap()) == 0 {
        browser.arg("--no-sandbox");
    }
    let output = browser
        .arg(format!("file://{}/frame.html", machine.0.path().display()))
        .output()
        .expect("chromium is installed");
    let page = String::from_utf8_lossy(&output.stdout);
    let escaped = page.split("RESULT").nth(1).unwrap_or_else(|| panic!("{output:?}"));
    serde_json::from_str(&serde_json::from_str::<String>(&format!("\"{escaped}\"")).unwrap())
        .unwrap()
}

#[test]
fn the_page_shows_its_plots_and_tables_in_a_browser_and_loads_nothing() {
    let machine = Machine::new();
    write(&machine, "run.json", VERSION_2);
    text(bench(&machine, "report run.json --out out"));
    let plots = machine
        .0
        .path()
        .join("out")
        .read_dir()
        .unwrap()
        .filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "svg")
        .count();
    let script = "
        all('details').forEach(details => details.open = true);
        const box = element => element.getBoundingClientRect();
        const inside = (inner, outer) => inner.left >= outer.left - 1 && inner.right <= outer.right + 1 && inner.top >= outer.top - 1 && inner.bottom <= outer.bottom + 1;
        return {
            plots: all('figure svg').filter(svg => box(svg).height > 100).length,
            cut: all('svg text').filter(text => !inside(box(text), box(text.ownerSVGElement))).map(text => text.textContent),
            bands: all('svg polygon').length > 0 && all('svg polyline').length > 0,
            titles: all('figure').map(figure => figure.ariaLabel).join(),
            tables: all('table').filter(table => box(table).height > 20).length > 20,
            links: all('nav a').map(link => page.getElementById(link.hash.slice(1)).textContent),
            outside: all('script, link, [src], [href]:not([href^=\"#\"])').length + frames[0].performance.getEntriesByType('resource').length,
            overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
        };";
    for width in [1200, 400] {
        let mut found = browse(&machine, "out/report.html", width, script);
        let titles = found["titles"].take();
        assert!(
            ["by size", "distribution", "saves against"]
                .iter()
                .all(|kind| titles.as_str().unwrap().contains(kind)),
            "{titles}"
        );
        let links = ["pingpong", "stream", "bulk", "buffer", "paced", "fanout", "machine"];
        assert_eq!(
            found,
            json!({ "plots": plots, "cut": [], "bands": true, "titles": null, "tables": true, "links": links, "outside": 0, "overflows": false })
        );
    }
}

#[test]
fn a_saved_runs_text_stays_text_everywhere() {
    let (machine, nasty) =
        (Machine::new(), "=1+1,\"</text></svg><img src=x><b id=bold>\u{1b}[2J\n");
    let mut run = changed(|series| series["subject"]["name"] = json!(nasty));
    (run["machine"]["summary"], run["notes"], run["groups"][0]["title"]) =
        (json!(nasty), json!([nasty]), json!(format!("../{nasty}")));
    write(&machine, "run.json", run);
    assert!(!text(bench(&machine, "report run.json --out out")).contains('\u{1b}'));
    assert!(!text(bench(&machine, "compare run.json run.json")).contains('\u{1b}'));
    assert!(read(&machine, "out/rounds.csv").contains(",\"'=1+1,\"\"</text>"));
    let script = "return [all('img, #bold').length, all('svg text').some(text => text.textContent.includes('<b id=bold>'))];";
    assert_eq!(browse(&machine, "out/report.html", 1200, script), json!([0, true]));
    let script = "return [all('parsererror').length, all('polyline').length > 0];";
    assert_eq!(
        browse(&machine, "out/round-trip-by-size-sleeping.svg", 1200, script),
        json!([0, true])
    );
}

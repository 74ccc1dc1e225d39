//! `bench`.

use super::*;

#[test]
fn bench_measures_each_scheme_and_reports_the_one_that_fails() {
    let machine = Machine::new();
    let only = "shm,pipe,unix?max_message=10";
    let output = machine.run(&["bench", "--only", only, "--sizes", "1kib", "--out", "out"], b"");
    assert_fails(&output, 1, "unix?max_message=10 at 1 KiB failed");
    let table = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<_> = table.lines().filter(|line| line.starts_with("1 KiB")).collect();
    assert_eq!(
        rows.iter().map(|row| row.contains("failed")).collect::<Vec<_>>(),
        [false, false, true]
    );

    let saved = std::fs::read(machine.0.path().join("out/run.json")).unwrap();
    let saved: serde_json::Value = serde_json::from_slice(&saved).unwrap();
    let round = &saved["series"][0]["outcomes"][0];
    let figure = |name: &str| round[name].as_f64().unwrap();
    assert!(
        figure("cpu_ns") > 0.0 && figure("p50_ns") > 0.0 && figure("p99_ns") >= figure("p50_ns")
    );
}

//! A bounded buffer between a producer and a consumer, by slots and by items.

mod explain;
mod monitor;
mod round;

use itertools::{Itertools, chain, iproduct};
use nearwire_wire::units::{counted, format_count, format_size};

pub use self::round::measure;
use self::round::{PROCESS_RING, PROCESS_SEMAPHORES, THREAD_MUTEX, THREAD_RING, THREAD_SEMAPHORES};
use super::experiment::Experiment;
use crate::results::subject::Subject;
use crate::runner::{plan::Plan, rounds::Limits};

pub const BUFFER: Experiment = Experiment {
    name: "buffer",
    summary: "A bounded buffer of 1 to 1,000 slots (--slots) that carries 10 to 1,000,000 items (--counts) of 256 B (--sizes): processes against threads, and both against Nearwire's ring.",
    limits: Limits { group: 2, round: 300 },
    plan,
    explain: explain::explain,
};

fn plan(plan: &mut Plan<'_>) {
    let baselines = [PROCESS_SEMAPHORES, THREAD_MUTEX, THREAD_SEMAPHORES].map(Subject::named);
    let rings = [THREAD_RING, PROCESS_RING, "process ring?memory=posix"].map(Subject::named);
    let subjects = plan.choose(chain(baselines, rings.map(|ring| ring.waiting("auto"))).collect());
    let why = "only a topic has an exact number of slots, and a topic needs a name";
    plan.leave_out("a ring in anonymous memory", why);
    let counts = plan.numbers("counts", &[10, 100, 1000, 10_000, 100_000, 1_000_000]);
    let slots = plan.numbers("slots", &chain(1..=20, [50, 100, 200, 500, 1000]).collect_vec());
    for (size, count, slots) in iproduct!(plan.sizes(&[256]), counts, slots) {
        if slots * size as u64 > 1 << 30 {
            let what = format!("{} in {slots} slots", format_size(size));
            plan.leave_out(&what, "that is over 1 GiB");
            continue;
        }
        let items = format!("{} items of {}", format_count(count), format_size(size));
        let title = format!("{items} through {}", counted(slots, "slot"));
        plan.add(title, plan.job("", size, 0).with("count", count).with("slots", slots), &subjects);
    }
}

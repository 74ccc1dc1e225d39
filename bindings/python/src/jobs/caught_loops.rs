//! Keeps the last job of a loop of receives whose own function may have caught its failure.
//!
//! ```python
//! try:
//!     while True:
//!         job = rx.recv()
//!         work(job)
//! except KeyboardInterrupt:
//!     pass
//! ```
//!
//! No iterator and no traceback shows this exception, and `job` is later freed like any variable.
//! So a job from such a loop is in doubt until the loop is back at its receive.
//! `nearwire._control_flow` recognises the loops from their bytecode.
//!
//! No lock here is held across a call into Python. Dropping a Python object can be such a call.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error;
use crate::interpreter::{frames, modules, threads};

/// How many wrapper functions may lie between a receive and its loop.
const MAX_WRAPPERS: usize = 8;
/// How many call sites are cached.
const MAX_SITES: usize = 1024;

/// What the code around a call that receives does with the job.
#[derive(Clone)]
enum CallSite {
    /// It is in no loop whose exceptions its function catches.
    Plain,
    /// Its function returns the job, so the call site in that function's caller decides.
    Wrapper,
    InCaughtLoop(Arc<CaughtLoop>),
}

/// A `nearwire._control_flow.CaughtLoop`, where the fields are described.
#[derive(FromPyObject)]
struct CaughtLoop {
    store: i64,
    offsets: HashSet<i64>,
    catches_only_our_errors: bool,
}

/// Such a loop as it runs in one frame.
struct RunningLoop {
    /// The frame's address. A reference would keep its variables alive after it has returned.
    frame: usize,
    /// The address of the frame's code object.
    code: usize,
    shape: Arc<CaughtLoop>,
    /// The number of the iteration that is under way.
    iteration: AtomicU64,
}

/// The iteration of a loop that works on one job.
pub struct Iteration {
    running: Arc<RunningLoop>,
    number: u64,
    thread: u64,
    errors_before: u64,
}

/// The key is a code object's address and an offset. The value keeps that code object alive, so
/// that no other gets its address.
type CallSites = BTreeMap<(usize, i64), (Py<PyAny>, CallSite)>;

static CALL_SITES: Mutex<CallSites> = Mutex::new(BTreeMap::new());
/// Loops that no job refers to any more are removed whenever one is added.
static RUNNING_LOOPS: Mutex<Vec<Arc<RunningLoop>>> = Mutex::new(Vec::new());

/// Ends the iteration of the loop that is calling a receive, and begins its next. `None` if the
/// caller is in no such loop.
pub fn next_iteration(py: Python<'_>) -> PyResult<Option<Iteration>> {
    let mut caller = frames::current(py);
    for _ in 0..MAX_WRAPPERS {
        let Some(frame) = caller else { break };
        let code = frames::code(&frame)?;
        match call_site(&frame, &code)? {
            CallSite::Plain => break,
            CallSite::Wrapper => caller = frames::caller(&frame)?,
            CallSite::InCaughtLoop(shape) => {
                let running = running_loop(address(&frame), address(&code), shape);
                let number = running.iteration.fetch_add(1, Relaxed) + 1;
                let thread = threads::current();
                let errors_before = error::count();
                return Ok(Some(Iteration { running, number, thread, errors_before }));
            }
        }
    }
    Ok(None)
}

/// Ends the iteration of a loop that the program's own `sys.exit(0)` is leaving.
pub fn end_iteration_by_exit(exit: &Bound<'_, PyAny>) -> PyResult<()> {
    let traceback = exit.getattr("__traceback__")?;
    if traceback.is_none() {
        return Ok(());
    }
    let frame = address(&traceback.getattr("tb_frame")?);
    let offset = traceback.getattr("tb_lasti")?.extract()?;
    for running in RUNNING_LOOPS.lock().iter().filter(|running| running.contains(frame, offset)) {
        running.iteration.fetch_add(1, Relaxed);
    }
    Ok(())
}

impl RunningLoop {
    fn contains(&self, frame: usize, offset: i64) -> bool {
        self.frame == frame && self.shape.offsets.contains(&offset)
    }

    /// Whether this thread is still in the loop.
    fn is_under_way(&self, py: Python<'_>) -> PyResult<bool> {
        let mut caller = frames::current(py);
        while let Some(frame) = caller {
            let is_same_code = address(&frames::code(&frame)?) == self.code;
            if is_same_code && self.contains(address(&frame), frames::offset(&frame)?) {
                return Ok(true);
            }
            caller = frames::caller(&frame)?;
        }
        Ok(false)
    }
}

impl Iteration {
    /// Whether an exception may have cut this iteration short.
    pub fn is_unfinished(&self) -> bool {
        let had_nothing_to_catch =
            self.running.shape.catches_only_our_errors && error::count() == self.errors_before;
        self.running.iteration.load(Relaxed) == self.number && !had_nothing_to_catch
    }

    /// Notes that the loop has come round again, though not yet to its receive.
    pub fn finish(&self) {
        let next = self.number + 1;
        let _ = self.running.iteration.compare_exchange(self.number, next, Relaxed, Relaxed);
    }

    /// Whether the job may have failed, given that this thread is dropping it. It has not if the
    /// loop itself drops it, or another thread that it was handed to.
    pub fn is_in_doubt(&self, py: Python<'_>) -> bool {
        self.is_unfinished()
            && self.thread == threads::current()
            && !self.running.is_under_way(py).unwrap_or(false)
    }
}

fn call_site(frame: &Bound<'_, PyAny>, code: &Bound<'_, PyAny>) -> PyResult<CallSite> {
    let key = (address(code), frames::offset(frame)?);
    if let Some((_, site)) = CALL_SITES.lock().get(&key) {
        return Ok(site.clone());
    }
    let control_flow = modules::control_flow(frame.py())?;
    let site = if control_flow.call_method1("is_wrapper", (frame,))?.is_truthy()? {
        CallSite::Wrapper
    } else {
        let found = control_flow.call_method1("caught_loop_around", (frame,))?;
        let found: Option<CaughtLoop> = found.extract()?;
        found.map_or(CallSite::Plain, |shape| CallSite::InCaughtLoop(Arc::new(shape)))
    };
    let mut sites = CALL_SITES.lock();
    let evicted = (sites.len() >= MAX_SITES).then(|| std::mem::take(&mut *sites));
    let replaced = sites.insert(key, (code.clone().unbind(), site.clone()));
    // The old entries hold Python objects, so the lock is released before they are dropped.
    drop(sites);
    drop((evicted, replaced));
    Ok(site)
}

fn running_loop(frame: usize, code: usize, shape: Arc<CaughtLoop>) -> Arc<RunningLoop> {
    let mut loops = RUNNING_LOOPS.lock();
    let key = (frame, code, shape.store);
    if let Some(known) = loops.iter().find(|it| (it.frame, it.code, it.shape.store) == key) {
        return known.clone();
    }
    loops.retain(|running| Arc::strong_count(running) > 1);
    let running = Arc::new(RunningLoop { frame, code, shape, iteration: AtomicU64::new(0) });
    loops.push(running.clone());
    running
}

fn address(object: &Bound<'_, PyAny>) -> usize {
    object.as_ptr().addr()
}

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
//! So a job from such a loop is in doubt until the loop is back at its receive. `nearwire._flow`
//! recognises the loops. No lock here is held across a call into Python, which a drop can be.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;

use crate::outcome::current_frame;
use crate::{helpers, threads};

/// How many functions may pass a job on, between its receive and its loop.
const MOST_CALLERS: usize = 8;
/// How many sites are remembered.
const MOST_SITES: usize = 1024;

/// What an instruction that receives does with the job.
#[derive(Clone)]
enum Site {
    Plain,
    /// It returns the job, so its caller's instruction counts.
    PassingOn,
    Caught(Arc<Catch>),
}

/// A `nearwire._flow.Catch`.
#[derive(FromPyObject)]
struct Catch {
    store: i64,
    #[pyo3(attribute("loop"))]
    offsets: std::collections::HashSet<i64>,
    is_only_ours: bool,
}

/// One call's run through such a loop.
struct Run {
    /// The frame's address. A reference would keep its variables after it has returned.
    frame: usize,
    code: usize,
    catch: Arc<Catch>,
    /// The number of the present turn.
    turn: AtomicU64,
}

/// The turn of a loop that works on one job.
pub struct Turn {
    run: Arc<Run>,
    number: u64,
    thread: u64,
    errors_before: u64,
}

/// By the code's address and the offset. Each keeps its code, so that the address is not reused.
type Sites = BTreeMap<(usize, i64), (Py<PyAny>, Site)>;

static SITES: Mutex<Sites> = Mutex::new(BTreeMap::new());
/// Those that no job refers to are removed whenever one is added.
static RUNS: Mutex<Vec<Arc<Run>>> = Mutex::new(Vec::new());
/// How many errors this package has raised.
static ERRORS: AtomicU64 = AtomicU64::new(0);

/// Notes that this package raises an error.
#[pyfunction]
pub fn _count_error() {
    ERRORS.fetch_add(1, Relaxed);
}

/// Ends the turn of the loop that is receiving, and begins its next. None if it catches nothing.
pub fn next_turn(py: Python<'_>) -> PyResult<Option<Turn>> {
    let mut caller = current_frame(py);
    for _ in 0..MOST_CALLERS {
        let Some(frame) = caller else { break };
        let code = frame.getattr(intern!(py, "f_code"))?;
        match site(&frame, &code)? {
            Site::Plain => break,
            Site::PassingOn => caller = caller_of(&frame)?,
            Site::Caught(catch) => {
                let run = run(address(&frame), address(&code), catch);
                let number = run.turn.fetch_add(1, Relaxed) + 1;
                let errors_before = ERRORS.load(Relaxed);
                return Ok(Some(Turn { run, number, thread: threads::current(), errors_before }));
            }
        }
    }
    Ok(None)
}

/// Ends the turn of a loop that the program's own `sys.exit(0)` is leaving.
pub fn end_turn_by(exit: &Bound<'_, PyAny>) -> PyResult<()> {
    let entry = exit.getattr("__traceback__")?;
    if entry.is_none() {
        return Ok(());
    }
    let frame = address(&entry.getattr("tb_frame")?);
    let offset = entry.getattr("tb_lasti")?.extract()?;
    for run in RUNS.lock().iter().filter(|run| run.includes(frame, offset)) {
        run.turn.fetch_add(1, Relaxed);
    }
    Ok(())
}

impl Run {
    fn includes(&self, frame: usize, offset: i64) -> bool {
        self.frame == frame && self.catch.offsets.contains(&offset)
    }

    /// Whether this thread is still in the loop.
    fn is_under_way(&self, py: Python<'_>) -> PyResult<bool> {
        let mut caller = current_frame(py);
        while let Some(frame) = caller {
            let is_same_code = address(&frame.getattr(intern!(py, "f_code"))?) == self.code;
            if is_same_code && self.includes(address(&frame), offset(&frame)?) {
                return Ok(true);
            }
            caller = caller_of(&frame)?;
        }
        Ok(false)
    }
}

impl Turn {
    /// Whether an exception may have cut this turn short.
    pub fn is_open(&self) -> bool {
        let has_nothing_to_catch =
            self.run.catch.is_only_ours && ERRORS.load(Relaxed) == self.errors_before;
        self.run.turn.load(Relaxed) == self.number && !has_nothing_to_catch
    }

    /// Whether a job that this thread lets go of may have failed. It has not if the loop itself
    /// lets go of it, or another thread that it was handed to.
    pub fn is_in_doubt(&self, py: Python<'_>) -> bool {
        self.is_open()
            && self.thread == threads::current()
            && !self.run.is_under_way(py).unwrap_or(false)
    }
}

fn site(frame: &Bound<'_, PyAny>, code: &Bound<'_, PyAny>) -> PyResult<Site> {
    let key = (address(code), offset(frame)?);
    if let Some((_, site)) = SITES.lock().get(&key) {
        return Ok(site.clone());
    }
    let flow = helpers::flow(frame.py())?;
    let site = if flow.call_method1("is_passing_on", (frame,))?.is_truthy()? {
        Site::PassingOn
    } else {
        let catch: Option<Catch> = flow.call_method1("catch_around", (frame,))?.extract()?;
        catch.map_or(Site::Plain, |catch| Site::Caught(Arc::new(catch)))
    };
    let mut sites = SITES.lock();
    let forgotten = (sites.len() >= MOST_SITES).then(|| std::mem::take(&mut *sites));
    let earlier = sites.insert(key, (code.clone().unbind(), site.clone()));
    drop(sites);
    drop((forgotten, earlier));
    Ok(site)
}

fn run(frame: usize, code: usize, catch: Arc<Catch>) -> Arc<Run> {
    let mut runs = RUNS.lock();
    let is_same = |run: &&Arc<Run>| (run.frame, run.code) == (frame, code);
    if let Some(run) = runs.iter().filter(is_same).find(|run| run.catch.store == catch.store) {
        return run.clone();
    }
    runs.retain(|run| Arc::strong_count(run) > 1);
    let run = Arc::new(Run { frame, code, catch, turn: AtomicU64::new(0) });
    runs.push(run.clone());
    run
}

fn address(object: &Bound<'_, PyAny>) -> usize {
    object.as_ptr().addr()
}

fn offset(frame: &Bound<'_, PyAny>) -> PyResult<i64> {
    frame.getattr(intern!(frame.py(), "f_lasti"))?.extract()
}

fn caller_of<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(Some(frame.getattr(intern!(frame.py(), "f_back"))?).filter(|caller| !caller.is_none()))
}

//! Lets the caller of a blocking call end it early.
//!
//! The caller runs the call in a *scope*, with a function that says whether to stop. Every wait asks
//! its deadline how long is left, and the deadline first asks [`has_stopped`]. No sleep inside a
//! scope lasts longer than [`SLICE`], so that question comes up at least that often. A call in
//! nested scopes stops when any of them says so.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use crate::error::Result;

const SLICE: Duration = Duration::from_millis(100);

struct Scope<'a> {
    should_stop: &'a mut dyn FnMut() -> bool,
    /// When to call `should_stop` next. It is `None` until the call first has to wait, so that a call
    /// that never waits does not read the clock.
    due: Option<Instant>,
    /// Whether reaching a [`pause`] stops the call.
    stops_at_pause: bool,
    has_stopped: bool,
    /// The scope that this one lies in.
    outer: Option<NonNull<Scope<'static>>>,
}

impl<'a> Scope<'a> {
    #[inline]
    fn new(should_stop: &'a mut dyn FnMut() -> bool) -> Self {
        let outer = SCOPE.get();
        Self { should_stop, due: None, stops_at_pause: false, has_stopped: false, outer }
    }
}

thread_local! {
    /// The innermost scope of this thread. It lives on the stack of [`enter`].
    static SCOPE: Cell<Option<NonNull<Scope<'static>>>> = const { Cell::new(None) };
}

/// Puts a scope back when dropped, also by a panic.
struct Restore(Option<NonNull<Scope<'static>>>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        SCOPE.set(self.0);
    }
}

#[inline]
fn enter<T>(mut scope: Scope<'_>, call: impl FnOnce() -> T) -> T {
    let _outer = Restore(SCOPE.replace(Some(NonNull::from(&mut scope).cast())));
    call()
}

/// Runs `run` on this thread's scopes, from the innermost on, until it gives true. Meanwhile the
/// thread has none, so any Nearwire call that `should_stop` makes is outside them.
#[inline]
fn any_scope(mut run: impl FnMut(&mut Scope<'_>) -> bool) -> bool {
    let innermost = Restore(SCOPE.take());
    let mut next = innermost.0;
    while let Some(mut scope) = next {
        // SAFETY: `enter` keeps a scope alive for as long as `SCOPE` or an inner scope points to it.
        // `SCOPE` is empty while `run` runs, so no second reference can be made.
        let scope = unsafe { scope.as_mut() };
        if run(scope) {
            return true;
        }
        next = scope.outer;
    }
    false
}

/// Runs `call` so that `should_stop` can end its waits.
///
/// While a Nearwire call inside waits, it asks `should_stop` every 100 ms, and sooner after a
/// signal. After a yes, every wait in `call` ends as if its time were up. What has come by then is
/// still given. `should_stop` may use any end but those that `call` uses.
///
/// ```
/// let (_tx, mut rx) = nearwire::channel("shm")?;
/// let stopped = nearwire::embed::interruptible(|| true, || rx.recv());
/// assert_eq!(stopped.unwrap_err().kind(), nearwire::ErrorKind::TimedOut);
/// # Ok::<(), nearwire::Error>(())
/// ```
#[inline]
pub fn interruptible<T>(mut should_stop: impl FnMut() -> bool, call: impl FnOnce() -> T) -> T {
    enter(Scope::new(&mut should_stop), call)
}

/// Runs `call` so that the scopes around it cannot stop it.
pub fn uninterrupted<T>(call: impl FnOnce() -> T) -> T {
    enter(Scope { outer: None, ..Scope::new(&mut || false) }, call)
}

/// Runs `call` up to its first [`pause`], where it is stopped. It also says whether that happened.
pub fn until_pause<T>(call: impl FnOnce() -> T) -> (T, bool) {
    enter(Scope { stops_at_pause: true, ..Scope::new(&mut || false) }, || (call(), has_stopped()))
}

/// Runs `call` as if it had been [stopped](interruptible) already, so that it waits for nothing.
pub fn without_waiting<T>(call: impl FnOnce() -> T) -> T {
    enter(Scope { has_stopped: true, ..Scope::new(&mut || true) }, call)
}

/// Whether this thread is in a scope.
#[inline]
pub fn is_possible() -> bool {
    SCOPE.get().is_some()
}

/// Whether the current call was stopped. This may run `should_stop`, which may use other ends, so the
/// caller must hold no lock that another end needs.
#[inline]
pub fn has_stopped() -> bool {
    is_possible() && ask()
}

#[inline(never)]
fn ask() -> bool {
    any_scope(|scope| {
        let now = Instant::now();
        let due = *scope.due.get_or_insert(now + SLICE);
        if !scope.has_stopped && now >= due {
            scope.has_stopped = (scope.should_stop)();
            scope.due = Some(Instant::now() + SLICE);
        }
        scope.has_stopped
    })
}

/// Notes that a signal has ended a sleep. Its handler may want the call to stop, so the next
/// [`has_stopped`] asks at once.
pub fn signalled() {
    any_scope(|scope| {
        scope.due = Some(Instant::now());
        false
    });
}

/// Inside a scope, shortens a sleep to one slice. The caller must check its deadline afterwards.
#[inline]
pub fn cap(timeout: Option<Duration>) -> Option<Duration> {
    if is_possible() { Some(timeout.map_or(SLICE, |timeout| timeout.min(SLICE))) } else { timeout }
}

/// Sleeps for `timeout`, or until `sleep` says that it was woken, or the call is stopped. Inside a
/// scope it calls `sleep` once for each slice, and hides that from the caller, which would otherwise
/// take each slice for a wake-up and spin again.
#[inline]
pub fn sliced(
    timeout: Option<Duration>,
    mut sleep: impl FnMut(Option<Duration>) -> Result<bool>,
) -> Result<()> {
    if cap(timeout) == timeout {
        return sleep(timeout).map(drop);
    }
    let start = Instant::now();
    let left = || timeout.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
    loop {
        let slice = if has_stopped() { Duration::ZERO } else { left().min(SLICE) };
        let was_woken = sleep(Some(slice))?;
        if was_woken || has_stopped() || left().is_zero() {
            return Ok(());
        }
    }
}

/// Sleeps between two attempts to reach a peer that is not there.
pub fn pause(length: Duration) {
    let stops = any_scope(|scope| {
        scope.has_stopped |= scope.stops_at_pause;
        scope.has_stopped
    });
    if !stops {
        let _ = sliced(Some(length), |slice| {
            std::thread::sleep(slice.unwrap_or_default());
            Ok(false)
        });
    }
}

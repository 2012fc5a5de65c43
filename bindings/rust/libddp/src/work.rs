//! Operations that run in the background.

use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::boundary::contain;
use crate::error::check;
use crate::{Error, ErrorKind, Result, sys};

/// A running operation. It owns its buffers `B`, and gives them back when it has completed.
///
/// ```
/// # let world = libddp::Communicator::new()?;
/// let work = world.start_allreduce(vec![1, 2, 3], libddp::Op::Max);
/// // Compute something else here.
/// assert_eq!(work.wait()?, [1, 2, 3]);
/// # Ok::<(), libddp::Error>(())
/// ```
///
/// It is also a [`Future`], for any executor. A call that was refused gives its error there too.
///
/// Dropping it neither blocks nor cancels: the operation goes on, and then its buffers are dropped.
/// [`mem::forget`] leaks them. So nothing can reach a buffer while the library uses it:
///
/// ```compile_fail,E0382
/// # let world = libddp::Communicator::new().unwrap();
/// let mut values = vec![1, 2, 3];
/// std::mem::forget(world.start_allreduce(values, libddp::Op::Sum));
/// values[0] = 0;
/// ```
///
/// A borrow would end with `forget`, so it is no buffer:
///
/// ```compile_fail,E0277
/// # let world = libddp::Communicator::new().unwrap();
/// let mut values = vec![1, 2, 3];
/// std::mem::forget(world.start_allreduce(&mut values[..], libddp::Op::Sum));
/// ```
#[must_use = "the result and any error come from waiting or awaiting"]
pub struct Work<B: Send + 'static> {
    /// Null once `outcome` is known.
    pub(crate) raw: *mut sys::ddp_work,
    outcome: Result<()>,
    /// `None` once they are given back.
    buffers: Option<B>,
    /// Made only when it is awaited or dropped early, so that a plain wait allocates nothing.
    watch: Option<Arc<Watch>>,
}

// SAFETY: any thread may use and release the handle.
unsafe impl<B: Send> Send for Work<B> {}
impl<B: Send> Unpin for Work<B> {}

impl<B: Send> Work<B> {
    /// `submit` starts an operation that uses only what `buffers` owns, and sets its handle.
    #[inline]
    pub(crate) fn start(
        mut buffers: B,
        submit: impl FnOnce(&mut B, *mut *mut sys::ddp_work) -> Result<()>,
    ) -> Self {
        let mut raw = ptr::null_mut();
        let outcome = submit(&mut buffers, &mut raw);
        Self { raw, outcome, buffers: Some(buffers), watch: None }
    }

    /// Whether it has completed, or how it has failed. Does not wait.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        // SAFETY: the handle is alive.
        self.ask(|raw| unsafe { sys::ddp_work_test(raw) })
    }

    /// As [`test`](Self::test), after helping it along for at most this long.
    pub fn wait_for(&mut self, limit: Duration) -> Result<bool> {
        let seconds = if limit == Duration::MAX { -1.0 } else { limit.as_secs_f64() };
        // SAFETY: the handle is alive.
        self.ask(|raw| unsafe { sys::ddp_work_wait(raw, seconds) })
    }

    /// Blocks until it has completed, and gives the buffers back. After an error they are dropped;
    /// to keep them, use [`wait_for`](Self::wait_for) and [`into_buffers`](Self::into_buffers).
    #[inline]
    pub fn wait(mut self) -> Result<B> {
        // SAFETY: the handle is alive.
        if self.ask(|raw| unsafe { sys::ddp_work_wait(raw, -1.0) })? {
            self.take_buffers()
        } else {
            Err(interrupted())
        }
    }

    /// The buffers, if it has completed or failed; after a failure its output is unspecified.
    /// Otherwise the work itself.
    pub fn into_buffers(mut self) -> std::result::Result<B, Self> {
        if self.test() == Ok(false) {
            return Err(self);
        }
        self.buffers.take().ok_or(self)
    }

    #[inline]
    fn ask(&mut self, status: impl FnOnce(*mut sys::ddp_work) -> sys::ddp_status) -> Result<bool> {
        if !self.raw.is_null() {
            let status = status(self.raw);
            if status == sys::DDP_PENDING {
                return Ok(false);
            }
            let outcome = check(status);
            // SAFETY: the handle is alive, and is not used again.
            unsafe { sys::ddp_work_release(mem::replace(&mut self.raw, ptr::null_mut())) };
            if outcome.is_ok() {
                return Ok(true);
            }
            self.outcome = outcome;
        }
        self.outcome.clone().map(|()| true)
    }

    #[inline]
    fn take_buffers(&mut self) -> Result<B> {
        let message = "This work has already given its result. Await it only once.";
        self.buffers.take().ok_or_else(|| Error::new(ErrorKind::State, message))
    }

    /// For pending work.
    fn watch(&mut self) -> Result<Arc<Watch>> {
        if let Some(watch) = &self.watch {
            return Ok(watch.clone());
        }
        let watch = Arc::new(Watch::default());
        let user = Arc::into_raw(watch.clone()).cast_mut().cast();
        // SAFETY: the handle is alive. The callback runs once, and takes over that reference.
        check(unsafe { sys::ddp_work_on_complete(self.raw, Some(on_complete), user) })?;
        Ok(self.watch.insert(watch).clone())
    }

    /// Leaves the buffers to the callback, or leaks them if there can be none.
    #[cold]
    fn abandon(&mut self) {
        if self.test() != Ok(false) {
            return;
        }
        let buffers = ManuallyDrop::new(self.buffers.take());
        if let Ok(watch) = self.watch() {
            let buffers = Box::new(ManuallyDrop::into_inner(buffers));
            // The callback's reference keeps them until it has run.
            watch.lock().abandoned = Some(buffers);
        }
        // SAFETY: the handle is alive, and is not used again.
        unsafe { sys::ddp_work_release(self.raw) };
    }
}

impl<B: Send> Future for Work<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        if !self.test()? {
            let waker = context.waker().clone();
            let _previous = self.watch()?.lock().waker.replace(waker);
            // The callback may have run before the waker was there.
            if !self.test()? {
                return Poll::Pending;
            }
        }
        Poll::Ready(self.take_buffers())
    }
}

impl<B: Send> Drop for Work<B> {
    #[inline]
    fn drop(&mut self) {
        if !self.raw.is_null() {
            self.abandon();
        }
    }
}

impl<B: Send> std::fmt::Debug for Work<B> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Work").finish_non_exhaustive()
    }
}

pub fn interrupted() -> Error {
    Error::new(ErrorKind::Interrupted, "The interrupt flag ended a wait. The operation goes on.")
}

/// What work shares with its callback.
#[derive(Default)]
struct Watch(Mutex<Watched>);

#[derive(Default)]
struct Watched {
    waker: Option<Waker>,
    abandoned: Option<Box<dyn Send>>,
}

impl Watch {
    fn lock(&self) -> MutexGuard<'_, Watched> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

unsafe extern "C" fn on_complete(user: *mut c_void, _: sys::ddp_status) {
    // SAFETY: the reference that `Work::watch` made for this call.
    let watch = unsafe { Arc::from_raw(user.cast_const().cast::<Watch>()) };
    let waker = watch.lock().waker.take();
    // Both may run the user's code.
    contain(|| waker.map(Waker::wake));
    contain(|| drop(watch));
}

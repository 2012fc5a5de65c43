//! The life of a communicator. Its collectives are in `collectives.rs`.

use std::ffi::CString;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, ptr};

use crate::boundary::{c_index, c_remark, index, seconds};
use crate::error::check;
use crate::{CommunicatorBuilder, Element, Error, Result, sys};

/// A set of ranks that communicate. Threads may share it, but must agree on the order of its
/// collectives. Dropping it fails this rank's pending work.
pub struct Communicator {
    pub(crate) raw: *mut sys::ddp_comm,
    /// Null, except within a `Configured`, which owns them.
    pub(crate) options: *const sys::ddp_call_options,
    rank: usize,
    size: usize,
}

// SAFETY: the library's functions may be called from any thread, and the options never change.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

/// What [`Communicator::recv_any`] received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Message {
    pub rank: usize,
    pub tag: i32,
    pub count: usize,
}

impl Communicator {
    /// Collective. Joins the job that the launcher describes; with no launcher it has one rank.
    pub fn new() -> Result<Self> {
        Self::builder().join()
    }

    /// For joining in another way, or with a timeout.
    pub fn builder<'a>() -> CommunicatorBuilder<'a> {
        CommunicatorBuilder::default()
    }

    /// Takes over a communicator from C.
    ///
    /// # Safety
    /// It is alive, and nothing else will destroy it.
    pub unsafe fn from_raw(raw: *mut sys::ddp_comm) -> Self {
        // SAFETY: the caller's promise.
        let (rank, size) = unsafe { (sys::ddp_comm_rank(raw), sys::ddp_comm_size(raw)) };
        Self { raw, options: ptr::null(), rank: rank as usize, size: size as usize }
    }

    /// The handle for [`sys`], which stays this value's.
    pub fn as_raw(&self) -> *mut sys::ddp_comm {
        self.raw
    }

    /// This process's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The host of a rank, counted from 0, or `None` if there is no such rank.
    pub fn host(&self, rank: usize) -> Option<usize> {
        // SAFETY: the handle is alive.
        index(unsafe { sys::ddp_comm_host(self.raw, c_index(rank)) })
    }

    /// What a rank was numbered when it joined the job.
    pub fn job_rank(&self, rank: usize) -> Option<usize> {
        // SAFETY: the handle is alive.
        index(unsafe { sys::ddp_comm_job_rank(self.raw, c_index(rank)) })
    }

    /// This communicator, with a label that the ranks compare and errors show. It applies to
    /// collectives, sends and receives.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let world = libddp::Communicator::new()?;
    /// world.with_label("data loaded").with_timeout(Duration::MAX).barrier()?;
    /// # Ok::<(), libddp::Error>(())
    /// ```
    pub fn with_label(&self, label: &str) -> Configured<'_> {
        let label = c_remark(label);
        let options = sys::ddp_call_options { label: label.as_ptr(), ..self.call_options() };
        self.configure(options, Some(label))
    }

    /// This communicator, with another timeout for collectives, sends and receives.
    /// `Duration::MAX` waits as long as all ranks live.
    pub fn with_timeout(&self, timeout: Duration) -> Configured<'_> {
        let timeout_seconds = seconds(timeout);
        self.configure(sys::ddp_call_options { timeout_seconds, ..self.call_options() }, None)
    }

    pub(crate) fn call_options(&self) -> sys::ddp_call_options {
        // SAFETY: null, or kept by the `Configured` that lends out `self`.
        unsafe { self.options.as_ref() }.copied().unwrap_or_default()
    }

    fn configure(&self, options: sys::ddp_call_options, label: Option<CString>) -> Configured<'_> {
        let kept = Rc::new((options, label));
        let view = ManuallyDrop::new(Self { options: &kept.0, ..*self });
        Configured { view, _kept: kept, _origin: self }
    }

    /// Receives into the start of `output`, from any rank or with any tag where that is `None`.
    pub fn recv_any<T: Element>(
        &self,
        output: &mut [T],
        from: Option<usize>,
        tag: Option<i32>,
    ) -> Result<Message> {
        let mut message = sys::ddp_message::default();
        // SAFETY: the call blocks, so the borrows last long enough.
        check(unsafe {
            sys::ddp_recv(
                self.raw,
                output.as_mut_ptr().cast(),
                output.len(),
                T::DTYPE.0,
                from.map_or(sys::DDP_ANY_RANK, c_index),
                tag.unwrap_or(sys::DDP_ANY_TAG),
                &mut message,
                self.options,
                ptr::null_mut(),
            )
        })?;
        Ok(Message { rank: message.rank as usize, tag: message.tag, count: message.count })
    }

    /// Collective. Ranks of one colour get a new communicator, ordered by key. `None` gets none.
    pub fn split(&self, colour: Option<usize>, key: i32) -> Result<Option<Self>> {
        let Ok(colour) = colour.map_or(Ok(sys::DDP_NO_COLOUR), i32::try_from) else {
            return Err(self.refuse(Error::argument("split: the colour must be below 2^31.")));
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the handle is alive, and the new one is ours.
        unsafe {
            check(sys::ddp_comm_split(self.raw, colour, key, &mut raw))?;
            Ok((!raw.is_null()).then(|| Self::from_raw(raw)))
        }
    }

    /// A new communicator of these ranks. Only they call this, each with the same list.
    pub fn subset(&self, ranks: &[usize]) -> Result<Self> {
        let ranks: Vec<_> = ranks.iter().copied().map(c_index).collect();
        let mut raw = ptr::null_mut();
        // SAFETY: the handle is alive, and the new one is ours.
        unsafe {
            check(sys::ddp_comm_subset(self.raw, ranks.as_ptr(), c_index(ranks.len()), &mut raw))?;
            Ok(Self::from_raw(raw))
        }
    }

    /// After a failure: a new communicator of the ranks that call this, and the first of them with
    /// the most `progress`, from which to broadcast the training state. Poisons this one.
    pub fn shrink(&self, progress: i64, timeout: Option<Duration>) -> Result<(Self, usize)> {
        let (mut raw, mut furthest) = (ptr::null_mut(), 0);
        let timeout = timeout.map_or(0.0, seconds);
        // SAFETY: the handle is alive, and the new one is ours.
        unsafe {
            check(sys::ddp_comm_shrink(self.raw, progress, timeout, &mut raw, &mut furthest))?;
            Ok((Self::from_raw(raw), furthest as usize))
        }
    }

    /// Fails pending and later work on every rank, with this reason.
    pub fn abort(&self, reason: &str) -> Result<()> {
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_comm_abort(self.raw, c_remark(reason).as_ptr()) })
    }

    /// Asks all ranks to stop; they learn of it together. A signal handler may call this.
    pub fn request_stop(&self) {
        // SAFETY: the handle is alive.
        unsafe { sys::ddp_comm_request_stop(self.raw) }
    }

    /// Collective. The first rank that has asked to stop, if any.
    pub fn should_stop(&self) -> Result<Option<usize>> {
        let mut requester = -1;
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_comm_should_stop(self.raw, &mut requester) })?;
        Ok(index(requester))
    }

    /// As dropping it, but reports an error. A closed communicator cannot be used:
    ///
    /// ```compile_fail,E0382
    /// let world = libddp::Communicator::new().unwrap();
    /// world.close().unwrap();
    /// world.barrier().unwrap();
    /// ```
    pub fn close(self) -> Result<()> {
        // SAFETY: nothing borrows it, and `drop` does not run.
        check(unsafe { sys::ddp_comm_destroy(ManuallyDrop::new(self).raw) })
    }

    /// Keeps the place of a collective that never reached the library, and tells the others why.
    #[cold]
    pub(crate) fn refuse(&self, error: Error) -> Error {
        // SAFETY: the handle is alive.
        unsafe { sys::ddp_comm_refuse(self.raw, c_remark(error.message()).as_ptr()) };
        error
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it, and the library lets other handles outlive it.
        unsafe { sys::ddp_comm_destroy(self.raw) };
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Communicator(rank {} of {})", self.rank, self.size)
    }
}

/// A borrowed [`Communicator`] whose calls have a label or a timeout.
#[must_use]
pub struct Configured<'a> {
    /// Only ever lent out shared, so it cannot be closed or swapped.
    view: ManuallyDrop<Communicator>,
    /// Unlike a `Box`, an `Rc` may move while raw pointers into it are in use.
    _kept: Rc<(sys::ddp_call_options, Option<CString>)>,
    _origin: &'a Communicator,
}

// SAFETY: the `Rc` is never cloned, and what it holds never changes.
unsafe impl Send for Configured<'_> {}
// SAFETY: as above.
unsafe impl Sync for Configured<'_> {}

impl Deref for Configured<'_> {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.view
    }
}

//! Statuses as errors.

use std::fmt;

use crate::boundary::text;
use crate::sys;

/// A value, or why there is none.
pub type Result<T> = std::result::Result<T, Error>;

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $status:ident,)*) => {
        /// The library's statuses.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind,)*
            /// A status of a newer library.
            Other,
        }

        impl ErrorKind {
            pub(crate) fn of(status: sys::ddp_status) -> Self {
                match status {
                    $(sys::$status => Self::$kind,)*
                    _ => Self::Other,
                }
            }

            fn status(self) -> sys::ddp_status {
                match self {
                    $(Self::$kind => sys::$status,)*
                    Self::Other => sys::DDP_ERROR_SYSTEM,
                }
            }
        }
    };
}

kinds! {
    /// A rank cancelled the step; the next one may begin.
    Cancelled = DDP_CANCELLED,
    /// An argument is out of range, or the lengths of buffers do not fit.
    Argument = DDP_ERROR_ARGUMENT,
    /// The call is out of order.
    State = DDP_ERROR_STATE,
    /// A `LIBDDP_*` or launcher variable is malformed or missing.
    Setting = DDP_ERROR_SETTING,
    /// A valid request that this library cannot serve.
    Unsupported = DDP_ERROR_UNSUPPORTED,
    /// Memory, descriptors or another limit ran out.
    Resource = DDP_ERROR_RESOURCE,
    /// The operating system failed, or a callback failed or panicked.
    System = DDP_ERROR_SYSTEM,
    /// A rank did not arrive in time.
    Timeout = DDP_ERROR_TIMEOUT,
    /// A rank that the operation needs has exited or left.
    PeerLost = DDP_ERROR_PEER_LOST,
    /// The ranks disagree.
    Mismatch = DDP_ERROR_MISMATCH,
    /// A rank's interrupt flag ended a wait.
    Interrupted = DDP_ERROR_INTERRUPTED,
    /// A rank aborted, or dropped a handle with work pending.
    Aborted = DDP_ERROR_ABORTED,
    /// The handle belongs to the parent of this process.
    Forked = DDP_ERROR_FORKED,
    /// A shrink went on without this rank, or found no majority.
    Excluded = DDP_ERROR_EXCLUDED,
    /// Gradients overflow although the loss scale is at its floor.
    NotFinite = DDP_ERROR_NOT_FINITE,
    /// The CUDA driver or NCCL failed.
    Device = DDP_ERROR_DEVICE,
}

/// A status with the library's message, which names the cause and the remedy.
// One pointer, so that a `Result<()>` is returned in a register.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<(sys::ddp_status, String)>);

impl Error {
    /// An error of your own, as for [`BucketsBuilder::reduce`](crate::BucketsBuilder::reduce).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new((kind.status(), message.into())))
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Argument, message)
    }

    /// Of the call that this thread has just made.
    #[cold]
    pub(crate) fn last(status: sys::ddp_status) -> Self {
        // SAFETY: the message lives until this thread's next call.
        Self(Box::new((status, unsafe { text(sys::ddp_last_error()) })))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::of(self.status())
    }

    /// The status as C has it.
    pub fn status(&self) -> sys::ddp_status {
        self.0.0
    }

    /// The cause and the remedy, as `Display` shows them.
    pub fn message(&self) -> &str {
        &self.0.1
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.message())
    }
}

// This is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: any status has a name, which lives for ever.
        let name = unsafe { text(sys::ddp_status_name(self.status())) };
        write!(formatter, "{name}: {self}")
    }
}

impl std::error::Error for Error {}

#[inline]
pub(crate) fn check(status: sys::ddp_status) -> Result<()> {
    if status == sys::DDP_OK { Ok(()) } else { Err(Error::last(status)) }
}

//! The loaded library: its version, its settings and its log.

use std::ffi::{c_char, c_void};
use std::sync::{Mutex, PoisonError};
use std::{fmt, ptr};

use crate::boundary::{contain, text};
use crate::error::check;
use crate::{Error, ErrorKind, Result, sys};

/// A release of libddp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Version {
    pub major: i32,
    pub minor: i32,
    pub patch: i32,
}

impl Version {
    /// What this crate was written for. Any patch of it will do, and any later minor release.
    pub const NEEDED: Self =
        Self { major: sys::DDP_VERSION_MAJOR, minor: sys::DDP_VERSION_MINOR, patch: 0 };
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// The loaded library's version.
pub fn version() -> Version {
    // SAFETY: has no arguments.
    let number = unsafe { sys::ddp_version() };
    Version { major: number / 1_000_000, minor: number / 1000 % 1000, patch: number % 1000 }
}

pub(crate) fn check_version() -> Result<()> {
    let (found, needed) = (version(), Version::NEEDED);
    if found.major == needed.major && found >= needed {
        return Ok(());
    }
    let message = format!(
        "The loaded libddp is {found}, but this program needs {needed} or a later release of that \
         major version. Install one, or build with the feature \"bundled\"."
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// What the library can do on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// Whether UCX is installed, which InfiniBand and RoCE need.
    pub has_ucx: bool,
    /// Whether the library was built with its CUDA kernels.
    pub has_cuda_kernels: bool,
    /// The CPU kernels that a new communicator would use.
    pub kernels: String,
    /// All that this CPU can run.
    pub available_kernels: Vec<String>,
    /// The ways in which ranks can reach each other.
    pub transports: Vec<String>,
}

/// Describes the library. Fails if a `LIBDDP_*` variable is malformed.
pub fn info() -> Result<Info> {
    check_version()?;
    let mut raw = sys::ddp_info::default();
    // SAFETY: the struct has its size, and gets strings that live for ever.
    unsafe {
        check(sys::ddp_get_info(&mut raw))?;
        let list = |words| text(words).split_whitespace().map(String::from).collect();
        Ok(Info {
            has_ucx: raw.capabilities & sys::DDP_CAPABILITY_UCX != 0,
            has_cuda_kernels: raw.capabilities & sys::DDP_CAPABILITY_CUDA_KERNELS != 0,
            kernels: text(raw.kernels),
            available_kernels: list(raw.available_kernels),
            transports: list(raw.transports),
        })
    }
}

/// A `LIBDDP_*` variable.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Setting {
    pub name: String,
    /// `None` if the variable is not set.
    pub value: Option<String>,
    pub default: String,
    pub meaning: String,
}

/// Every setting that the library reads.
pub fn settings() -> Result<Vec<Setting>> {
    check_version()?;
    let read = |index| {
        let mut raw = sys::ddp_setting::default();
        // SAFETY: the strings live until the environment changes, and changing it is unsafe.
        unsafe {
            check(sys::ddp_get_setting(index, &mut raw))?;
            Ok(Setting {
                name: text(raw.name),
                value: (!raw.value.is_null()).then(|| text(raw.value)),
                default: text(raw.default_value),
                meaning: text(raw.meaning),
            })
        }
    };
    // SAFETY: has no arguments.
    (0..unsafe { sys::ddp_setting_count() }).map(read).collect()
}

/// How much a line of the log matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LogLevel {
    Warning,
    Debug,
}

type Log = Box<dyn Fn(LogLevel, &str) + Send + Sync>;

/// Sends the process's log to `log`, in place of standard error. It runs on any thread, and must
/// not call this crate, which may deadlock. If it panics, that line is lost.
pub fn set_log(log: impl Fn(LogLevel, &str) + Send + Sync + 'static) {
    replace_log(Some(Box::new(log)));
}

/// Sends the log to standard error again.
pub fn reset_log() {
    replace_log(None);
}

fn replace_log(log: Option<Log>) {
    static CURRENT: Mutex<Option<Log>> = Mutex::new(None);

    unsafe extern "C" fn write(user: *mut c_void, level: i32, message: *const c_char) {
        // SAFETY: `user` points into CURRENT, which stays as it is while this is installed.
        let (log, message) = unsafe { (&*user.cast::<Log>(), text(message)) };
        let level = if level == sys::DDP_LOG_WARNING { LogLevel::Warning } else { LogLevel::Debug };
        contain(|| log(level, &message));
    }

    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: on return the old callback has ended for good.
    unsafe { sys::ddp_set_log_callback(None, ptr::null_mut()) };
    let previous = std::mem::replace(&mut *current, log);
    if let Some(log) = current.as_ref() {
        // SAFETY: it lies in a static, and is removed above before it changes.
        unsafe { sys::ddp_set_log_callback(Some(write), ptr::from_ref(log).cast_mut().cast()) };
    }
    drop(current);
    drop(previous);
}

//! How the ranks meet.

use std::ffi::{CString, c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, ptr, slice};

use crate::boundary::{c_index, c_name, contain, seconds, text};
use crate::error::check;
use crate::library::check_version;
use crate::{Communicator, Error, Result, sys};

/// A key-value store that all ranks can reach, used only while they join.
pub trait Store {
    /// Stores or overwrites a value.
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()>;
    /// Gives `None` at once if the key is absent.
    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>>;
}

/// Options for joining a job. What is not given comes from the launcher and from `LIBDDP_*`.
#[derive(Default)]
#[must_use]
pub struct CommunicatorBuilder<'a> {
    place: Option<(usize, usize)>,
    address: Option<&'a str>,
    token: Option<&'a str>,
    store: Option<&'a mut dyn Store>,
    timeout: Option<Duration>,
    interrupt: Option<&'static AtomicBool>,
}

impl<'a> CommunicatorBuilder<'a> {
    /// This process's rank, and the number of ranks.
    pub fn rank(self, rank: usize, size: usize) -> Self {
        Self { place: Some((rank, size)), ..self }
    }

    /// `host:port`, at which rank 0 listens while the ranks join.
    pub fn address(self, address: &'a str) -> Self {
        Self { address: Some(address), ..self }
    }

    /// A store through which the ranks find each other, in place of an address.
    pub fn store(self, store: &'a mut dyn Store) -> Self {
        Self { store: Some(store), ..self }
    }

    /// A secret that all ranks must have.
    pub fn token(self, token: &'a str) -> Self {
        Self { token: Some(token), ..self }
    }

    /// How long a wait may see no progress.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// While this flag is set, as by a signal handler, waits end with
    /// [`Interrupted`](crate::ErrorKind::Interrupted). In a blocking call that poisons the
    /// communicator.
    pub fn interrupt_flag(self, flag: &'static AtomicBool) -> Self {
        Self { interrupt: Some(flag), ..self }
    }

    /// Collective. Waits for all ranks.
    pub fn join(self) -> Result<Communicator> {
        check_version()?;
        let address = self.address.map(|address| c_name(address, "The address")).transpose()?;
        let token = self.token.map(|token| c_name(token, "The token")).transpose()?;
        let or_null = |name: &Option<CString>| name.as_ref().map_or(ptr::null(), |x| x.as_ptr());
        let mut options = sys::ddp_comm_options {
            address: or_null(&address),
            token: or_null(&token),
            timeout_seconds: self.timeout.map_or(0.0, seconds),
            ..Default::default()
        };
        if let Some((rank, size)) = self.place {
            options.set = sys::DDP_COMM_SET_RANK;
            (options.rank, options.size) = (c_index(rank), c_index(size));
        }
        if let Some(flag) = self.interrupt {
            options.interrupted = Some(is_interrupted);
            options.interrupted_user = ptr::from_ref(flag).cast_mut().cast();
        }
        let mut user = self.store.map(|store| StoreUser { store, problem: None });
        let mut store =
            sys::ddp_store { set: Some(store_set), get: Some(store_get), ..Default::default() };
        if let Some(user) = &mut user {
            store.user = ptr::from_mut(user).cast();
            options.store = &store;
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the flag lives for ever, and all else is used only here, on this thread.
        match check(unsafe { sys::ddp_comm_create(&options, &mut raw) }) {
            // SAFETY: just created.
            Ok(()) => Ok(unsafe { Communicator::from_raw(raw) }),
            Err(error) => Err(match user.and_then(|user| user.problem) {
                Some(problem) => Error::new(error.kind(), format!("{error} The store: {problem}")),
                None => error,
            }),
        }
    }
}

unsafe extern "C" fn is_interrupted(flag: *mut c_void) -> i32 {
    // SAFETY: a `&'static AtomicBool`.
    unsafe { &*flag.cast::<AtomicBool>() }.load(Ordering::Relaxed).into()
}

struct StoreUser<'a> {
    store: &'a mut dyn Store,
    problem: Option<io::Error>,
}

impl StoreUser<'_> {
    fn ask<T>(&mut self, question: impl FnOnce(&mut dyn Store) -> io::Result<T>) -> Option<T> {
        contain(|| question(self.store))
            .unwrap_or_else(|| Err(io::Error::other("panicked")))
            .map_err(|problem| _ = self.problem.get_or_insert(problem))
            .ok()
    }
}

unsafe extern "C" fn store_set(
    user: *mut c_void,
    key: *const c_char,
    value: *const c_void,
    bytes: usize,
) -> sys::ddp_status {
    // SAFETY: `user` is that of `join`, and the library passes what `ddp_store` describes.
    let (user, key, value) = unsafe {
        let value = if bytes == 0 { &[] } else { slice::from_raw_parts(value.cast(), bytes) };
        (&mut *user.cast::<StoreUser>(), text(key), value)
    };
    user.ask(|store| store.set(&key, value)).map_or(sys::DDP_ERROR_SYSTEM, |()| sys::DDP_OK)
}

unsafe extern "C" fn store_get(
    user: *mut c_void,
    key: *const c_char,
    value: *mut c_void,
    capacity: usize,
    bytes: *mut usize,
) -> sys::ddp_status {
    // SAFETY: as in `store_set`.
    let (user, key) = unsafe { (&mut *user.cast::<StoreUser>(), text(key)) };
    let Some(answer) = user.ask(|store| store.get(&key)) else { return sys::DDP_ERROR_SYSTEM };
    let Some(found) = answer else { return sys::DDP_PENDING };
    // SAFETY: `value` has room for `capacity` bytes.
    unsafe {
        ptr::copy_nonoverlapping(found.as_ptr(), value.cast(), found.len().min(capacity));
        *bytes = found.len();
    }
    sys::DDP_OK
}

//! What crosses between Rust and C: text, numbers, and never a panic.

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::{Error, Result};

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

pub fn array_text(array: &[c_char]) -> String {
    let bytes = array.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

/// For text that names something, which must arrive unchanged.
pub fn c_name(name: impl Into<Vec<u8>>, what: &str) -> Result<CString> {
    CString::new(name).map_err(|_| Error::argument(format!("{what} has a NUL byte. Remove it.")))
}

/// For text that is only shown or compared.
pub fn c_remark(remark: &str) -> CString {
    CString::new(remark.replace('\0', "\\0")).unwrap_or_default()
}

/// A rank or an index. One that is too large stays so, and the library refuses it.
#[inline]
pub fn c_index(index: usize) -> i32 {
    index.try_into().unwrap_or(i32::MAX)
}

pub fn index(or_negative: i32) -> Option<usize> {
    or_negative.try_into().ok()
}

/// The library would take 0 for its default.
pub fn seconds(timeout: Duration) -> f64 {
    if timeout == Duration::MAX { f64::INFINITY } else { timeout.as_secs_f64().max(1e-9) }
}

/// Runs the user's code within a callback. Gives `None` after a panic, which Rust has reported.
pub fn contain<T>(run: impl FnOnce() -> T) -> Option<T> {
    // Dropping the payload could panic again.
    catch_unwind(AssertUnwindSafe(run)).map_err(std::mem::forget).ok()
}

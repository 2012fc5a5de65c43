// The sanitizers' defaults for every test program.

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

// LeakSanitizer guesses the size of a loaded library's thread-local storage, and crashes when the
// guess is wrong. It finds that storage without this too.
const char *__asan_default_options() { return "intercept_tls_get_addr=0"; }

// Or each rank that exits with its threads running would first sleep for a second.
const char *__tsan_default_options() { return "atexit_sleep_ms=0"; }
}
// NOLINTEND(bugprone-reserved-identifier)

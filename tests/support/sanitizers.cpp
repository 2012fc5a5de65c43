// The sanitizers' defaults for every test program.

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

// LeakSanitizer guesses the size of a loaded library's thread-local storage, and crashes when the
// guess is wrong. It finds that storage without this too.
const char *__asan_default_options() { return "intercept_tls_get_addr=0"; }

// Or each rank that exits with its threads running would first sleep for a second.
const char *__tsan_default_options() { return "atexit_sleep_ms=0"; }

// At an exit without destroy, UCX's destructor drops its table of handlers, and destroys that
// table's lock under its own thread. libddp destroys no lock of that kind.
const char *__lsan_default_suppressions() { return "leak:^ucs_calloc$"; }
const char *__lsan_default_options() { return "print_suppressions=0"; }
const char *__tsan_default_suppressions() { return "race_top:pthread_rwlock_destroy"; }
}
// NOLINTEND(bugprone-reserved-identifier)

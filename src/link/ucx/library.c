#include "link/ucx/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"
#include "link/ucx/find.h"
#include "link/ucx/ucx_log.h"

#define HOW_TO_INSTALL                                                                             \
    "A job on several hosts needs UCX 1.13 or later: install libucx0 (Debian, Ubuntu), ucx "       \
    "(Fedora, conda-forge) or, for TCP only, `pip install libucx-cu12`. LIBDDP_UCX_LIBRARY names " \
    "a " UCX_LIBRARY_NAME " that lies elsewhere."

ucx_functions ucx;
unsigned ucx_version;

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;

#define SYMBOL(name) {#name, offsetof(ucx_functions, name)}
static const struct {
    const char *name;
    size_t offset;
} symbols[] = {
    SYMBOL(ucp_get_version),
    SYMBOL(ucp_config_read),
    SYMBOL(ucp_config_modify),
    SYMBOL(ucp_config_release),
    SYMBOL(ucp_init_version),
    SYMBOL(ucp_context_query),
    SYMBOL(ucp_context_print_info),
    SYMBOL(ucp_cleanup),
    SYMBOL(ucp_worker_create),
    SYMBOL(ucp_worker_query),
    SYMBOL(ucp_worker_release_address),
    SYMBOL(ucp_worker_set_am_recv_handler),
    SYMBOL(ucp_worker_get_efd),
    SYMBOL(ucp_worker_progress),
    SYMBOL(ucp_worker_arm),
    SYMBOL(ucp_worker_destroy),
    SYMBOL(ucp_ep_create),
    SYMBOL(ucp_ep_flush_nbx),
    SYMBOL(ucp_ep_close_nbx),
    SYMBOL(ucp_am_send_nbx),
    SYMBOL(ucp_tag_send_nbx),
    SYMBOL(ucp_tag_probe_nb),
    SYMBOL(ucp_tag_msg_recv_nbx),
    SYMBOL(ucp_get_nbx),
    SYMBOL(ucp_request_free),
    SYMBOL(ucp_mem_map),
    SYMBOL(ucp_mem_unmap),
    SYMBOL(ucp_rkey_pack),
    SYMBOL(ucp_rkey_buffer_release),
    SYMBOL(ucp_ep_rkey_unpack),
    SYMBOL(ucp_rkey_destroy),
    SYMBOL(ucs_status_string),
    SYMBOL(ucs_log_push_handler),
    SYMBOL(ucs_async_remove_handler),
    SYMBOL(ucs_debug_disable_signal),
};
enum { SYMBOL_COUNT = sizeof symbols / sizeof *symbols };
_Static_assert(SYMBOL_COUNT * sizeof(void *) == sizeof(ucx_functions), "a symbol is not listed");

typedef struct {
    struct sigaction actions[NSIG];
    stack_t stack;
} signal_state;

static void save_signals(signal_state *saved) {
    for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &saved->actions[number]);
    sigaltstack(NULL, &saved->stack);
}

static bool is_in_libucs(void *code) {
    Dl_info place;
    return dladdr(code, &place) && strstr(place.dli_fname, "libucs");
}

/* Leaves what the user asked of UCX, and what other threads have installed meanwhile. */
static void restore_signals(const signal_state *saved, const ucx_functions *found) {
    bool keeps_faults = getenv("UCX_HANDLE_ERRORS") != NULL;
    bool keeps_debug = getenv("UCX_DEBUG_SIGNO") != NULL;
    for (int number = 1; number < NSIG; number++) {
        struct sigaction now;
        if (sigaction(number, NULL, &now) != 0) continue;
        if (now.sa_handler == saved->actions[number].sa_handler) continue;
        bool is_fault = now.sa_flags & SA_SIGINFO;
        if ((is_fault ? keeps_faults : keeps_debug) || !is_in_libucs((void *)now.sa_handler))
            continue;
        /* Or UCX would reset the handler at exit, whatever the host has installed by then. */
        if (found->ucs_debug_disable_signal) found->ucs_debug_disable_signal(number);
        sigaction(number, &saved->actions[number], NULL);
    }
    if (!keeps_faults) sigaltstack(&saved->stack, NULL);
}

/* A path without a folder leaves the search to the loader. */
static void name_sibling(const char *path, const char *name, char sibling[PATH_MAX]) {
    const char *slash = strrchr(path, '/');
    sibling[0] = '\0';
    text_append(sibling, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, name);
}

static void *open_sibling(const char *path, const char *name) {
    char sibling[PATH_MAX];
    name_sibling(path, name, sibling);
    return dlopen(sibling, RTLD_LAZY | RTLD_LOCAL);
}

/* libucm patches libc's mmap family when it is first given options, which libucs does as it loads.
 * So it gets ours first, and again once libucs has overwritten them. A libucm that binds all its
 * symbols at once cannot be opened alone. Its hooks then stay: under our options they would crash.
 */
static void open_libucs_without_hooks(const char *path) {
    static const ucx_hook_options off = {.log_level = UCX_LOG_ERROR};
    bool is_users_choice = getenv("UCX_MEM_EVENTS") || getenv("UCX_MEM_MMAP_HOOK_MODE");
    void *ucm = is_users_choice ? NULL : open_sibling(path, "libucm.so.0");
    ucx_set_hooks_fn set = ucm ? (ucx_set_hooks_fn)dlsym(ucm, "ucm_set_global_opts") : NULL;
    if (set) set(&off);
    open_sibling(path, "libucs.so.0");
    if (set) set(&off);
}

static ddp_status bind_functions(const char *path, ucx_functions *found, unsigned *version) {
    void *handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (!handle) {
        return status_fail(DDP_ERROR_UNSUPPORTED, "Cannot load UCX: %s. " HOW_TO_INSTALL,
                           dlerror());
    }
    const char *missing = NULL;
    for (int i = SYMBOL_COUNT - 1; i >= 0; i--) {
        void *symbol = dlsym(handle, symbols[i].name);
        memcpy((char *)found + symbols[i].offset, (const void *)&symbol, sizeof symbol);
        if (!symbol) missing = symbols[i].name;
    }
    if (found->ucp_get_version) {
        unsigned major = 0, minor = 0, release = 0;
        found->ucp_get_version(&major, &minor, &release);
        *version = major * 100 + minor;
        if (*version < UCX_OLDEST_VERSION) {
            return status_fail(DDP_ERROR_UNSUPPORTED,
                               "%s is UCX %u.%u, which is too old. " HOW_TO_INSTALL, path, major,
                               minor);
        }
    }
    if (!missing) return DDP_OK;
    return status_fail(DDP_ERROR_UNSUPPORTED, "%s has no function %s. " HOW_TO_INSTALL, path,
                       missing);
}

/* A copy that the host loaded stays as the host set it up. */
static ddp_status join_held_copy(const char *path, void *held, ucx_functions *found,
                                 unsigned *version) {
    char sibling[PATH_MAX];
    name_sibling(path, "libucs.so.0", sibling);
    if (ucx_find_held(path) || ucx_find_held(sibling) == held) {
        return bind_functions(path, found, version);
    }
    return status_fail(DDP_ERROR_SETTING,
                       "Cannot load %s: this process already holds another copy of UCX, and the "
                       "two would mix. Unset LIBDDP_UCX_LIBRARY, or name that copy.",
                       path);
}

static ddp_status load_own_copy(const char *path, ucx_functions *found, unsigned *version) {
    static signal_state saved; /* too large for a small stack */
    save_signals(&saved);
    /* By path, since not every build finds its own parts. */
    open_libucs_without_hooks(path);
    open_sibling(path, "libuct.so.0");
    ddp_status status = bind_functions(path, found, version);
    restore_signals(&saved, found);
    if (status == DDP_OK) ucx_log_take_over(found);
    return status;
}

static ddp_status load(const char *setting) {
    char path[PATH_MAX];
    if (!ucx_find(setting, UCX_LIBRARY_NAME, path)) {
        if (!*setting) return status_fail(DDP_ERROR_UNSUPPORTED, "Found no UCX. " HOW_TO_INSTALL);
        return status_fail(DDP_ERROR_SETTING,
                           "LIBDDP_UCX_LIBRARY is \"%s\", which cannot be read. " HOW_TO_INSTALL,
                           setting);
    }
    ucx_functions found = {0};
    unsigned version = 0;
    void *held = ucx_find_held("libucs.so.0");
    ddp_status status =
        held ? join_held_copy(path, held, &found, &version) : load_own_copy(path, &found, &version);
    if (status == DDP_ERROR_UNSUPPORTED && *setting) {
        return status_fail(DDP_ERROR_SETTING, "LIBDDP_UCX_LIBRARY is wrong. %s", status_message());
    }
    if (status != DDP_OK) return status;
    ucx = found;
    ucx_version = version;
    return DDP_OK;
}

ddp_status ucx_load(const char *setting) {
    pthread_mutex_lock(&load_lock);
    ddp_status status = ucx_version ? DDP_OK : load(setting);
    pthread_mutex_unlock(&load_lock);
    return status;
}

/* Another thread of the parent may have been loading. */
static void reset_in_child(void) { pthread_mutex_init(&load_lock, NULL); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}

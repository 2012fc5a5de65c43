#include "kernels/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/settings.h"
#include "base/status.h"
#include "base/text.h"

#define LIBRARY_NAME "libcuda.so.1"
#define HOW_TO_INSTALL                                                                             \
    "Install NVIDIA's driver for CUDA 12.0 or later, or use host memory. A container needs to be " \
    "given the GPUs. LIBDDP_CUDA_LIBRARY names a " LIBRARY_NAME " that lies elsewhere."

cuda_functions driver;

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool was_tried, is_inherited;
static ddp_status outcome;
static char outcome_text[MESSAGE_CAPACITY];
static driver_facts facts = {.text = outcome_text};

#define SYMBOL(name, version, parameters) {#name, version, offsetof(cuda_functions, name)},
static const struct {
    const char *name;
    int version;
    size_t offset;
} symbols[] = {CUDA_FUNCTIONS(SYMBOL)};

const char *driver_explain(cuda_result result) {
    static _Thread_local char text[256];
    const char *name = NULL;
    const char *meaning = NULL;
    driver.cuGetErrorName(result, &name);
    driver.cuGetErrorString(result, &meaning);
    if (name && meaning) {
        snprintf(text, sizeof text, "%s (%s)", name, meaning);
    } else {
        snprintf(text, sizeof text, "CUDA error %d", result);
    }
    return text;
}

static ddp_status report_missing(const char *path, const char *name) {
    return status_fail(DDP_ERROR_UNSUPPORTED, "%s has no function %s. " HOW_TO_INSTALL, path, name);
}

/* Looked up directly, since a driver that is too old lacks the function that finds the others. */
static ddp_status check_version(void *handle, const char **path) {
    cuda_result (*get_version)(int *) = dlsym(handle, "cuDriverGetVersion");
    if (!get_version) return report_missing(*path, "cuDriverGetVersion");
    Dl_info place;
    if (dladdr((void *)get_version, &place)) *path = place.dli_fname;
    int version = 0;
    get_version(&version);
    facts.version = version;
    if (version >= DRIVER_OLDEST_VERSION) return DDP_OK;
    return status_fail(DDP_ERROR_UNSUPPORTED,
                       "%s is a driver for CUDA %d.%d, which is too old. " HOW_TO_INSTALL, *path,
                       version / 1000, version % 1000 / 10);
}

static ddp_status bind_functions(void *handle, const char *path) {
    cuda_find_fn find = (cuda_find_fn)dlsym(handle, "cuGetProcAddress_v2");
    if (!find) return report_missing(path, "cuGetProcAddress_v2");
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        void *found = NULL;
        int detail = 0;
        /* It can succeed and still find nothing. */
        find(symbols[i].name, &found, symbols[i].version, DRIVER_PROC_LEGACY_STREAM, &detail);
        if (!found) return report_missing(path, symbols[i].name);
        memcpy((char *)&driver + symbols[i].offset, (const void *)&found, sizeof found);
    }
    const char *const *own_kernels = (const char *const *)dlsym(handle, "ddp_stand_in_kernels");
    if (own_kernels) facts.own_kernels = *own_kernels;
    return DDP_OK;
}

static ddp_status initialise(const char *path) {
    int count = 0;
    cuda_result result = driver.cuInit(0);
    if (result == DRIVER_OK) result = driver.cuDeviceGetCount(&count);
    if (result == DRIVER_NO_DEVICE || (result == DRIVER_OK && count == 0)) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "The CUDA driver %s sees no device. Check CUDA_VISIBLE_DEVICES and "
                           "nvidia-smi, or use host memory.",
                           path);
    }
    if (result != DRIVER_OK) {
        return status_fail(DDP_ERROR_UNSUPPORTED, "The CUDA driver %s does not start: %s. %s", path,
                           driver_explain(result),
                           result == DRIVER_NOT_INITIALIZED
                               ? "If this process was forked from one that used CUDA, spawn it."
                               : "Check that nvidia-smi works.");
    }
    facts.device_count = count;
    text_append(outcome_text, sizeof outcome_text, "%s, for CUDA %d.%d, with %d device%s", path,
                facts.version / 1000, facts.version % 1000 / 10, count, count == 1 ? "" : "s");
    return DDP_OK;
}

static ddp_status load(void) {
    settings chosen;
    ddp_status status = settings_read(&chosen);
    if (status != DDP_OK) return status;
    bool is_chosen = *chosen.cuda_library;
    const char *path = is_chosen ? chosen.cuda_library : LIBRARY_NAME;
    /* By its soname, the loader gives the process's copy before it searches the system. */
    void *handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (!handle) {
        status = status_fail(DDP_ERROR_UNSUPPORTED,
                             "Cannot load the CUDA driver: %s. " HOW_TO_INSTALL, dlerror());
    }
    if (status == DDP_OK) status = check_version(handle, &path);
    if (status == DDP_OK) status = bind_functions(handle, path);
    if (status == DDP_OK) return initialise(path);
    if (!is_chosen) return status;
    return status_fail(DDP_ERROR_SETTING, "LIBDDP_CUDA_LIBRARY is wrong. %s", status_message());
}

const driver_facts *driver_describe(void) {
    if (atomic_load_explicit(&was_tried, memory_order_acquire)) return &facts;
    pthread_mutex_lock(&load_lock);
    if (!was_tried) {
        outcome = load();
        if (outcome != DDP_OK) text_copy(outcome_text, sizeof outcome_text, status_message());
        was_tried = true;
    }
    pthread_mutex_unlock(&load_lock);
    return &facts;
}

ddp_status driver_load(const char *function) {
    driver_describe();
    if (outcome != DDP_OK) return status_fail(outcome, "%s: %s", function, outcome_text);
    if (!driver_is_inherited()) return DDP_OK;
    return status_fail(DDP_ERROR_FORKED,
                       "%s: this process was forked from one that used CUDA, and cannot use it. "
                       "Spawn the process, or fork before the first use.",
                       function);
}

bool driver_is_inherited(void) { return atomic_load_explicit(&is_inherited, memory_order_relaxed); }

static void reset_in_child(void) {
    pthread_mutex_init(&load_lock, NULL);
    is_inherited = facts.device_count > 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}

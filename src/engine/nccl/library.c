#include "engine/nccl/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "base/settings.h"
#include "base/status.h"
#include "base/text.h"
#include "base/wheel.h"

static const char soname[] = "libnccl.so.2";

nccl_functions nccl;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static ddp_status outcome;
static int loaded_version;
static char description[MESSAGE_CAPACITY];

version_text nccl_version_text(int32_t version) {
    version_text out = {""};
    int major = version < 10000 ? 1000 : 10000; /* before 2.9 the minor had one digit */
    text_append(out.text, sizeof out.text, "%d.%d.%d", version / major, version % major / 100,
                version % 100);
    return out;
}

static void *open_library(const char *setting) {
    const int mode = RTLD_NOW | RTLD_LOCAL;
    if (*setting) return dlopen(setting, mode);
    char path[PATH_MAX];
    void *library = dlopen(soname, mode | RTLD_NOLOAD);
    if (!library && wheel_find("nvidia/nccl/lib", soname, path)) library = dlopen(path, mode);
    return library ? library : dlopen(soname, mode);
}

static bool find_function(void *library, const char *name, void *field) {
    void *address = dlsym(library, name);
    memcpy(field, (const void *)&address, sizeof address);
    return address != NULL;
}

/* The first that is required and missing, or NULL. */
static const char *find_functions(void *library, nccl_functions *found) {
    const char *missing = NULL;
#define FIND(result, name, parameters)                                                             \
    if (!find_function(library, "nccl" #name, (void *)&found->name) && !missing)                   \
        missing = "nccl" #name;
    NCCL_MEMORY_FUNCTIONS(FIND)
    if (missing) *found = (nccl_functions){0};
    missing = NULL;
    NCCL_REQUIRED_FUNCTIONS(FIND)
#undef FIND
    return missing;
}

static ddp_status load(const char *setting) {
    static const char remedy[] = "Install nvidia-nccl-cu12 or nvidia-nccl-cu13 with pip, or set "
                                 "LIBDDP_NCCL_LIBRARY to a libnccl.so.2.";
    ddp_status refusal = *setting ? DDP_ERROR_SETTING : DDP_ERROR_UNSUPPORTED;
    void *library = open_library(setting);
    if (!library) return status_fail(refusal, "NCCL was not found: %s. %s", dlerror(), remedy);

    nccl_functions found;
    const char *missing = find_functions(library, &found);
    Dl_info file = {.dli_fname = *setting ? setting : soname};
    int version = 0;
    if (found.GetVersion) {
        dladdr(dlsym(library, "ncclGetVersion"), &file);
        found.GetVersion(&version);
    }
    if (version > 0 && version < NCCL_OLDEST_VERSION) {
        return status_fail(refusal, "%s is NCCL %s, but %s or later is needed. %s", file.dli_fname,
                           nccl_version_text(version).text,
                           nccl_version_text(NCCL_OLDEST_VERSION).text, remedy);
    }
    if (missing) return status_fail(refusal, "%s lacks %s. %s", file.dli_fname, missing, remedy);
    nccl = found;
    loaded_version = version;
    status_set_message("NCCL %s (%s)", nccl_version_text(version).text, file.dli_fname);
    return DDP_OK;
}

static void load_once(void) {
    settings chosen;
    outcome = settings_read(&chosen);
    if (outcome == DDP_OK) outcome = load(chosen.nccl_library);
    text_copy_printable(description, sizeof description, status_message());
}

ddp_status nccl_load(int32_t *version) {
    pthread_once(&once, load_once);
    *version = loaded_version;
    return outcome == DDP_OK ? DDP_OK : status_fail(outcome, "%s", description);
}

void nccl_describe(ddp_device_info *info) {
    nccl_load(&info->transport_version);
    info->transport = description;
}

ddp_status nccl_check(nccl_result result, const char *doing) {
    if (result == NCCL_OK) return DDP_OK;
    if (result == NCCL_IN_PROGRESS) return DDP_PENDING;
    char detail[512];
    text_copy_printable(detail, sizeof detail, nccl.GetLastError(NULL));
    const char *remedy = strstr(detail, "/dev/shm") ? "Enlarge /dev/shm, or set NCCL_SHM_DISABLE=1."
                                                    : "NCCL_DEBUG=INFO shows more.";
    return status_fail(DDP_ERROR_DEVICE, "NCCL could not %s: %s. %s%s%s", doing,
                       nccl.GetErrorString(result), detail, *detail ? ". " : "", remedy);
}

#include "cuda.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

static struct {
    int (*error_name)(int error, const char **name);
    int (*current_device)(int *device);
    int (*copy)(void *to, const void *from, size_t bytes, void *stream);
    int (*await_stream)(void *stream);
} driver;

typedef int (*find_fn)(const char *name, void **found, int version, uint64_t flags, int *detail);

/* By the version of CUDA that gave each its present parameters. */
static void *find(find_fn in_driver, const char *name, int version) {
    enum { LEGACY_STREAM = 1 };
    void *found = NULL;
    int detail = 0;
    return in_driver(name, &found, version, LEGACY_STREAM, &detail) == 0 ? found : NULL;
}

static void load(void) {
    const char *chosen = getenv("LIBDDP_CUDA_LIBRARY");
    /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the library loads it too */
    void *library = dlopen(chosen && *chosen ? chosen : "libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    find_fn in_driver = library ? (find_fn)dlsym(library, "cuGetProcAddress_v2") : NULL;
    if (!in_driver) return;
#define FIND(field, name, version)                                                                 \
    driver.field = (__typeof__(driver.field))find(in_driver, name, version)
    FIND(error_name, "cuGetErrorName", 6000);
    FIND(current_device, "cuCtxGetDevice", 2000);
    FIND(copy, "cuMemcpyAsync", 4000);
    FIND(await_stream, "cuStreamSynchronize", 2000);
#undef FIND
}

static const char *name_of(int error) {
    if (!error) return NULL;
    const char *name = NULL;
    return driver.error_name(error, &name) == 0 && name ? name : "an unknown error";
}

const char *cuda_current_device(int32_t *device_index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!driver.error_name || !driver.current_device || !driver.copy || !driver.await_stream)
        return "none for CUDA 12.0 or later can be loaded; see `ddp info`";
    return name_of(driver.current_device(device_index));
}

const char *cuda_read(void *host, const void *device, size_t bytes, void *stream) {
    int error = driver.copy(host, device, bytes, stream);
    return name_of(error ? error : driver.await_stream(stream));
}

const char *cuda_write(void *device, const void *host, size_t bytes, void *stream) {
    return name_of(driver.copy(device, host, bytes, stream));
}

#include "cuda.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>

static struct {
    int (*error_name)(int error, const char **name);
    int (*stream_context)(void *stream, void **context);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*current_device)(int *device);
    int (*copy_to_host)(void *host, const void *device, size_t bytes, void *stream);
    int (*copy_to_device)(void *device, const void *host, size_t bytes, void *stream);
    int (*await_stream)(void *stream);
    bool is_loaded;
} driver;

static void load(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
#define FIND(field, name) (driver.field = (__typeof__(driver.field))dlsym(library, name))
    driver.is_loaded =
        library && FIND(error_name, "cuGetErrorName") && FIND(stream_context, "cuStreamGetCtx") &&
        FIND(push_context, "cuCtxPushCurrent_v2") && FIND(pop_context, "cuCtxPopCurrent_v2") &&
        FIND(current_device, "cuCtxGetDevice") && FIND(copy_to_host, "cuMemcpyDtoHAsync_v2") &&
        FIND(copy_to_device, "cuMemcpyHtoDAsync_v2") && FIND(await_stream, "cuStreamSynchronize");
#undef FIND
}

static const char *name_of(int error) {
    if (!error) return NULL;
    const char *name = NULL;
    return driver.error_name(error, &name) == 0 && name ? name : "an unknown error";
}

const char *cuda_enter(void *stream, int32_t *device_index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!driver.is_loaded) return "libcuda.so.1 cannot be loaded";
    void *context = NULL;
    int error = driver.stream_context(stream, &context);
    if (!error) error = driver.push_context(context);
    if (!error && (error = driver.current_device(device_index))) cuda_leave();
    return name_of(error);
}

void cuda_leave(void) {
    void *context = NULL;
    driver.pop_context(&context);
}

const char *cuda_read(void *host, const void *device, size_t bytes, void *stream) {
    int error = driver.copy_to_host(host, device, bytes, stream);
    return name_of(error ? error : driver.await_stream(stream));
}

const char *cuda_write(void *device, const void *host, size_t bytes, void *stream) {
    return name_of(driver.copy_to_device(device, host, bytes, stream));
}

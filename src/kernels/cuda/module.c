#include "kernels/cuda/module.h"

#include <pthread.h>

#include "base/status.h"
#include "base/text.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/fatbin.h"

#define KERNEL_NAME(name, argument) "ddp_" #name,
static const char *const names[KERNEL_COUNT] = {GPU_KERNELS(KERNEL_NAME)};

#define KERNEL_FITS(name, argument) _Static_assert(sizeof(argument) <= 4096, "too large");
GPU_KERNELS(KERNEL_FITS)

static struct {
    atomic_bool is_loaded;
    cuda_kernel *kernels[KERNEL_COUNT];
} modules[GPU_MOST_DEVICES];

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;

/* What the driver can load, or null; `description` says what that is, or why there is none. */
static const void *image;
static char description[512];
static pthread_once_t image_once = PTHREAD_ONCE_INIT;

static void choose_image(void) {
    const driver_facts *facts = driver_describe();
    const int built_major = embedded_fatbin.toolkit_version / 1000;
    if (facts->own_kernels) {
        image = facts->own_kernels;
        text_copy(description, sizeof description, facts->own_kernels);
        return;
    }
    if (!embedded_fatbin.image) {
        text_copy(description, sizeof description,
                  "libddp was built without CUDA kernels. Build it again with nvcc 12.0 or later "
                  "on PATH or under CUDA_HOME.");
        return;
    }
    text_append(description, sizeof description, "libddp has kernels for %s, from CUDA %d.%d.",
                embedded_fatbin.targets, built_major, embedded_fatbin.toolkit_version % 1000 / 10);
    if (facts->device_count == 0) return;
    if (facts->version / 1000 >= built_major) {
        image = embedded_fatbin.image;
        return;
    }
    text_append(description, sizeof description,
                " The driver is for CUDA %d and cannot load them. Upgrade it, or build libddp "
                "again with that version's nvcc.",
                facts->version / 1000);
}

bool gpu_is_built_with_kernels(void) { return embedded_fatbin.image != NULL; }

void gpu_describe(ddp_device_info *info) {
    const driver_facts *facts = driver_describe();
    pthread_once(&image_once, choose_image);
    info->device_count = facts->device_count;
    info->driver_version = facts->version;
    info->driver = facts->text;
    info->has_kernels = image != NULL;
    info->kernels = description;
}

static ddp_status refuse_device(const gpu *self, const char *function) {
    int major = 0;
    int minor = 0;
    driver.cuDeviceGetAttribute(&major, DRIVER_DEVICE_MAJOR, self->handle);
    driver.cuDeviceGetAttribute(&minor, DRIVER_DEVICE_MINOR, self->handle);
    return status_fail(DDP_ERROR_UNSUPPORTED,
                       "%s: CUDA device %d is sm_%d%d, and no kernel fits it: %s Use a device of "
                       "sm_80 or later, and build libddp with an nvcc that knows it.",
                       function, self->index, major, minor, description);
}

static ddp_status load(gpu *self, cuda_kernel **kernels, const char *function) {
    pthread_once(&image_once, choose_image);
    if (!image) return status_fail(DDP_ERROR_UNSUPPORTED, "%s: %s", function, description);
    cuda_module *module = NULL;
    cuda_result result = driver.cuModuleLoadData(&module, image);
    if (result == DRIVER_NO_BINARY_FOR_GPU) return refuse_device(self, function);
    if (result != DRIVER_OK) return gpu_fail(self, result, "load libddp's kernels");
    /* A driver that loads lazily loads each kernel here. */
    for (int i = 0; result == DRIVER_OK && i < KERNEL_COUNT; i++)
        result = driver.cuModuleGetFunction(&kernels[i], module, names[i]);
    if (result != DRIVER_OK) driver.cuModuleUnload(module);
    return gpu_status(self, result, "load libddp's kernels");
}

ddp_status gpu_load_kernels(gpu *self, const char *function) {
    atomic_bool *is_loaded = &modules[self->index].is_loaded;
    if (atomic_load_explicit(is_loaded, memory_order_acquire)) return DDP_OK;
    pthread_mutex_lock(&load_lock);
    ddp_status status = *is_loaded ? DDP_OK : load(self, modules[self->index].kernels, function);
    *is_loaded = status == DDP_OK;
    pthread_mutex_unlock(&load_lock);
    return status;
}

ddp_status module_launch(gpu *self, kernel_id kernel, unsigned blocks, unsigned threads,
                         const void *argument, gpu_stream stream) {
    ddp_status status = gpu_load_kernels(self, "libddp");
    if (status != DDP_OK) return status;
    void *arguments[] = {(void *)argument};
    cuda_result result = driver.cuLaunchKernel(modules[self->index].kernels[kernel], blocks, 1, 1,
                                               threads, 1, 1, 0, stream, arguments, NULL);
    return gpu_status(self, result, "launch a kernel");
}

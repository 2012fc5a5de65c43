/* Controls of the test double of the CUDA driver: a library that LIBDDP_CUDA_LIBRARY can name, and
 * that runs on the CPU. It is no emulator, and says nothing about speed.
 *
 * Its device memory faults when the host touches it, and starts as garbage. Each stream is a
 * thread, and none waits for the default one. A call needs the right context to be current, as the
 * driver's does. Kernels are the host build of src/kernels/cuda.
 *
 * It starts at the first call of either kind, and so not in a process that has yet to fork:
 *   CUDA_DOUBLE_DEVICES   a name of at most 16 bytes for each device, separated by commas, which is
 *                         its UUID; "none" for no device. Default: "gpu0,gpu1".
 *   CUDA_DOUBLE_VERSION   what the driver claims to be. Default: 13000.
 *
 * Controls need no context, are not recorded, and abort the process if they are misused. A null
 * stream is the default one of `device`; for any other stream `device` is ignored. */
#ifndef DDP_TESTS_CUDA_DOUBLE_H
#define DDP_TESTS_CUDA_DOUBLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The value for LIBDDP_CUDA_LIBRARY. Does not start the double. */
const char *cuda_double_path(void);

/* Before libddp loads the double: it is then treated as a real driver, which needs the fatbin. */
void cuda_double_require_fatbin(void);

/* ---- As a framework would. These count as live, but not against the limit on memory. */

void *cuda_double_allocate(int device, size_t bytes);
void cuda_double_free(void *data); /* does not wait, so a later use faults the device */
void *cuda_double_stream_create(int device);
void cuda_double_stream_destroy(void *stream);

/* Until the stream has run all that it holds, or its device has faulted. */
void cuda_double_synchronize(int device, void *stream);
bool cuda_double_is_idle(int device, void *stream);

/* ---- Looking inside */

/* Where the host finds these bytes of device or pinned memory; null unless one allocation holds
 * them all. Waits for nothing. */
void *cuda_double_host_view(const void *data, size_t bytes);

/* Each gives -1 for none. */
int cuda_double_device_of(const void *data);
int cuda_double_stream_device(void *stream);
int cuda_double_current_device(void);

/* 0 is the lowest, and the default; higher ones are negative. */
int cuda_double_stream_priority(void *stream);

typedef struct cuda_double_census {
    int allocations, pinned_allocations, streams, events;
    int retained_contexts; /* of how many devices */
    size_t allocated_bytes;
} cuda_double_census;

/* Of one device, or with -1 of all. */
cuda_double_census cuda_double_count_live(int device);

/* ---- The record of the driver's calls */

typedef struct cuda_double_call {
    const char *name; /* such as "cuStreamWaitEvent"; null after the last */
    int device;       /* whose context was current, or -1 */
    void *stream;
} cuda_double_call;

/* Keeps the first million since it was cleared. */
cuda_double_call cuda_double_recorded_call(size_t index);
size_t cuda_double_count_calls(const char *name); /* null: all */
void cuda_double_clear_record(void);

/* ---- Steering */

/* Runs on the stream's thread in its turn, with no lock held, and may block. It is dropped if the
 * device has faulted by then. */
void cuda_double_enqueue(int device, void *stream, void (*run)(void *user), void *user);

/* A held stream starts nothing more until it is released. */
void cuda_double_hold(int device, void *stream);
void cuda_double_release(int device, void *stream);

/* Every stream sleeps this long before each piece of work. */
void cuda_double_set_lag(int microseconds);

void cuda_double_set_capturing(int device, void *stream, bool is_capturing);

/* The driver's allocations fail once all that is live on the device would exceed this. */
void cuda_double_limit_memory(int device, size_t bytes);

/* As after an illegal address: for good, calls fail and streams drop their work. */
void cuda_double_fault(int device);
bool cuda_double_has_faulted(int device);

/* The nth call from now, counted from 1, of this name or with null of any, does nothing and returns
 * `result`. 0 disarms. Never failed are calls that release something, switch contexts or
 * modes, or name an error. */
void cuda_double_fail_call(const char *name, size_t nth, int result);
bool cuda_double_is_failure_pending(void);

#ifdef __cplusplus
}
#endif

#endif

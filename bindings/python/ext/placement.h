/* The device and the stream of one call, as its arguments and its arrays say. */
#ifndef DDP_PYTHON_PLACEMENT_H
#define DDP_PYTHON_PLACEMENT_H

#include "common.h"

/* Starts zeroed. */
typedef struct placement {
    void *stream;
    ddp_device_type device_type;
    int32_t device_index;
    bool has_device; /* all further arrays must lie there */
    bool has_stream;
    bool holds_arrays; /* some array came as an object, and so is kept until the device is done */
} placement;

bool placement_init(void);

/* Reads `device` and `stream`, which may be absent. */
bool placement_read(placement *place, PyObject *device, PyObject *stream);

bool placement_adopt(placement *place, ddp_device_type type, int32_t index, const char *name);

/* Fails unless the array `name` lies where the others do. */
static inline bool placement_add(placement *place, ddp_device_type type, int32_t index,
                                 const char *name) {
    if (type != DDP_DEVICE_HOST || place->device_type != DDP_DEVICE_HOST)
        return placement_adopt(place, type, index, name);
    place->has_device = true;
    return true;
}

static inline void placement_apply(const placement *place, ddp_call_options *options) {
    options->struct_size = sizeof *options;
    options->device_type = place->device_type;
    options->device_index = place->device_index;
    options->stream = place->stream;
}

/* DLPack and __cuda_array_interface__ call the legacy default stream 1, and the library null. */
static inline void *stream_from_protocol(void *stream) {
    return (uintptr_t)stream == 1 ? NULL : stream;
}

#endif

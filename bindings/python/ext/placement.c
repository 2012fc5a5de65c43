#include "placement.h"

#include "arguments.h"
#include "errors.h"

enum { DEVICE_NAME_CAPACITY = 32 };

static PyObject *stream_address;

bool placement_init(void) {
    stream_address = import_from("libddp._cuda_protocols", "stream_address");
    return stream_address != NULL;
}

static bool read_stream(PyObject *argument, void **stream) {
    PyObject *number = PyLong_CheckExact(argument)
                           ? Py_NewRef(argument)
                           : PyObject_CallFunctionObjArgs(stream_address, argument, NULL);
    bool ok = number && (PyLong_AsSize_t(number) != (size_t)-1 || !PyErr_Occurred());
    if (ok) *stream = stream_from_protocol(PyLong_AsVoidPtr(number));
    Py_XDECREF(number);
    return ok || argument_refuse(argument, "stream", "a CUDA stream, or its address as an int");
}

bool placement_read(placement *place, PyObject *device, PyObject *stream) {
    if (device) {
        int64_t index = 0;
        if (!argument_integer(device, "device", 0, INT32_MAX, &index)) return false;
        place->has_device = true;
        place->device_type = DDP_DEVICE_CUDA;
        place->device_index = (int32_t)index;
    }
    place->has_stream = stream != NULL;
    return !stream || read_stream(stream, &place->stream);
}

static const char *device_name(ddp_device_type type, int32_t index,
                               char name[DEVICE_NAME_CAPACITY]) {
    if (type == DDP_DEVICE_HOST) return "the host";
    (void)snprintf(name, DEVICE_NAME_CAPACITY, "CUDA device %d", index);
    return name;
}

bool placement_adopt(placement *place, ddp_device_type type, int32_t index, const char *name) {
    if (!place->has_device) {
        place->has_device = true;
        place->device_type = type;
        place->device_index = index;
    }
    if (place->device_type == type && place->device_index == index) return true;
    char own[DEVICE_NAME_CAPACITY];
    char other[DEVICE_NAME_CAPACITY];
    return error_fail(DDP_ERROR_ARGUMENT, "%s is on %s, but the call is for %s. Move it there.",
                      name, device_name(type, index, own),
                      device_name(place->device_type, place->device_index, other));
}

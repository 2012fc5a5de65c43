#include "cuda_array.h"

#include "errors.h"

static PyObject *ask(const char *name, PyObject *object) {
    PyObject *function = import_from("libddp._cuda_protocols", name);
    PyObject *answer = function ? PyObject_CallFunctionObjArgs(function, object, NULL) : NULL;
    Py_XDECREF(function);
    return answer;
}

static element_kind kind_of(int letter) {
    switch (letter) {
    case 'b':
        return ELEMENT_BOOL;
    case 'i':
        return ELEMENT_INT;
    case 'u':
        return ELEMENT_UINT;
    case 'f':
        return ELEMENT_FLOAT;
    case 'c':
        return ELEMENT_COMPLEX;
    default:
        return ELEMENT_OTHER;
    }
}

static int read_address(PyObject *number, void *address) {
    *(void **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

/* Unlike DLPack, the protocol has no way to ask the array to wait for another stream. */
static bool adopt_stream(placement *place, void *named, const char *name) {
    if (!named) return true;
    void *stream = stream_from_protocol(named);
    if (place->has_stream && place->stream != stream) {
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s is in use in the stream %p, which is not the call's. Pass that "
                          "stream, or an array with __dlpack__.",
                          name, named);
    }
    place->has_stream = true;
    place->stream = stream;
    return true;
}

bool cuda_array_hold(array *held, PyObject *object, const char *name, placement *place) {
    PyObject *found = ask("describe", object);
    if (found == Py_None) {
        Py_DECREF(found);
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s is of %R. Pass a NumPy array, a tensor, or another object with the "
                          "buffer protocol, __dlpack__ or __cuda_array_interface__.",
                          name, Py_TYPE(object));
    }
    Py_ssize_t bytes = 0;
    Py_ssize_t element_bytes = 0;
    int letter = 0;
    int read_only = 0;
    int contiguous = 0;
    void *stream = NULL;
    bool ok =
        found && PyArg_ParseTuple(found, "O&nCnppO&", read_address, &held->data, &bytes, &letter,
                                  &element_bytes, &read_only, &contiguous, read_address, &stream);
    Py_XDECREF(found);
    if (!ok) return array_fail_to_export(name);
    held->owner = Py_NewRef(object);
    held->bytes = (size_t)bytes;
    held->read_only = read_only;
    held->contiguous = contiguous;
    array_set_type(held, kind_of(letter), (size_t)element_bytes);
    place->holds_arrays = true;
    return placement_add(place, DDP_DEVICE_CUDA, place->device_index, name) &&
           adopt_stream(place, stream, name);
}

bool cuda_array_is_on_device(PyObject *object) {
    PyObject *current = error_take();
    PyObject *answer = ask("is_on_device", object);
    bool is_on_device = answer == Py_True;
    Py_XDECREF(answer);
    PyErr_Clear();
    error_restore(current);
    return is_on_device;
}

bool cuda_array_find_stream(PyObject *object, void **stream) {
    PyObject *current = error_take();
    PyObject *answer = ask("named_stream", object);
    void *named = answer ? PyLong_AsVoidPtr(answer) : NULL;
    Py_XDECREF(answer);
    PyErr_Clear();
    error_restore(current);
    *stream = stream_from_protocol(named);
    return named != NULL;
}

#include "memory.h"

#include "arguments.h"
#include "dlpack_export.h"
#include "dlpack_types.h"
#include "library.h"

typedef struct memory {
    PyObject base;
    memory_extent extent;
    void (*release)(void *owner);
    void *owner;
} memory;

static PyTypeObject *memory_type;

PyObject *memory_new(memory_extent extent, void (*release)(void *owner), void *owner) {
    static char nothing;
    memory *self = (memory *)object_new(memory_type);
    if (!self) {
        release(owner);
        return NULL;
    }
    if (!extent.data && extent.device_type == DDP_DEVICE_HOST) extent.data = &nothing;
    self->extent = extent;
    self->release = release;
    self->owner = owner;
    return &self->base;
}

const memory_extent *memory_extent_of(PyObject *object) {
    return Py_TYPE(object) == memory_type ? &((memory *)object)->extent : NULL;
}

static void dealloc(memory *self) {
    self->release(self->owner);
    object_free(self);
}

static bool is_on_host(const memory *self) { return self->extent.device_type == DDP_DEVICE_HOST; }

static Py_ssize_t length(memory *self) { return (Py_ssize_t)self->extent.bytes; }

static int get_buffer(memory *self, Py_buffer *view, int flags) {
    if (is_on_host(self))
        return PyBuffer_FillInfo(view, &self->base, self->extent.data, length(self), 0, flags);
    view->obj = NULL;
    PyErr_Format(PyExc_BufferError,
                 "This memory is on CUDA device %d. View it with your framework's from_dlpack.",
                 self->extent.device_index);
    return -1;
}

static PyObject *dlpack_device(memory *self, PyObject *unused) {
    (void)unused;
    return Py_BuildValue("ii", is_on_host(self) ? DLPACK_CPU : DLPACK_CUDA,
                         self->extent.device_index);
}

static bool check_no_copy(memory *self, PyObject *device, PyObject *copy) {
    bool copies = false;
    PyObject *own = argument_flag(copy, &copies) ? dlpack_device(self, NULL) : NULL;
    if (!own) return false;
    int moves = device ? PyObject_RichCompareBool(device, own, Py_NE) : 0;
    Py_DECREF(own);
    if (moves == 0 && !copies) return true;
    if (moves >= 0)
        PyErr_SetString(PyExc_BufferError, "libddp exports only views. Take one, then copy that.");
    return false;
}

/* The consumer's stream waits for nothing: the library's calls say when their results are there. */
static PyObject *dlpack(memory *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    enum { STREAM, MAX_VERSION, DEVICE, COPY };
    static const signature shape = {
        "__dlpack__", 0, 0, {"stream", "max_version", "dl_device", "copy"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    int major = 0;
    int minor = 0;
    bool ok = arguments_sort(&shape, arguments, count, keywords, values) &&
              (!values[MAX_VERSION] || PyArg_Parse(values[MAX_VERSION], "(ii)", &major, &minor)) &&
              check_no_copy(self, values[DEVICE], values[COPY]);
    return ok ? dlpack_export(&self->base, &self->extent, major >= 1) : NULL;
}

static PyObject *get_cuda_array_interface(memory *self, void *unused) {
    static const char *const types[] = {
        [DDP_FLOAT32] = "<f4", [DDP_FLOAT64] = "<f8", [DDP_FLOAT16] = "<f2", [DDP_BFLOAT16] = "<V2",
        [DDP_INT8] = "|i1",    [DDP_UINT8] = "|u1",   [DDP_INT32] = "<i4",   [DDP_INT64] = "<i8"};
    (void)unused;
    if (is_on_host(self)) return PyErr_Format(PyExc_AttributeError, "This memory is on the host.");
    ddp_dtype dtype = self->extent.dtype ? self->extent.dtype : DDP_UINT8;
    return Py_BuildValue("{sis(n)sss(NO)}", "version", 3, "shape",
                         length(self) / (Py_ssize_t)lib.ddp_dtype_size(dtype), "typestr",
                         types[dtype], "data", PyLong_FromVoidPtr(self->extent.data), Py_False);
}

static PyObject *get_nbytes(memory *self, void *unused) {
    (void)unused;
    return PyLong_FromSsize_t(length(self));
}

static PyObject *get_dtype(memory *self, void *unused) {
    (void)unused;
    return text_from_library(lib.ddp_dtype_name(self->extent.dtype));
}

static PyObject *get_device(memory *self, void *unused) {
    (void)unused;
    return is_on_host(self) ? Py_NewRef(Py_None) : PyLong_FromLong(self->extent.device_index);
}

static PyObject *get_stream(memory *self, void *unused) {
    (void)unused;
    return PyLong_FromVoidPtr(self->extent.stream);
}

static PyGetSetDef properties[] = {
    {"nbytes", (getter)get_nbytes, NULL, "The size in bytes.", NULL},
    {"dtype", (getter)get_dtype, NULL, "The gradients' type; None for memory from alloc().", NULL},
    {"device", (getter)get_device, NULL, "The index of its CUDA device; None on the host.", NULL},
    {"stream", (getter)get_stream, NULL,
     "For a bucket that a reduce function gets on a device: the address of the stream to use.",
     NULL},
    {"__cuda_array_interface__", (getter)get_cuda_array_interface, NULL, NULL, NULL},
    {0}};

static PyMethodDef methods[] = {
    {"__dlpack__", AS_METHOD(dlpack), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"__dlpack_device__", AS_METHOD(dlpack_device), METH_NOARGS, NULL},
    {0}};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Writable bytes that collectives reduce where they lie. They stay valid as long as "
                "this object or any view of it lives."},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_getset, properties},
    {Py_tp_methods, methods},
    {Py_bf_getbuffer, (void *)get_buffer},
    {Py_sq_length, (void *)length},
    {0}};

bool memory_init(PyObject *module) {
    static PyType_Spec spec = {.name = "libddp.Memory",
                               .basicsize = sizeof(memory),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE |
                                        Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               .slots = slots};
    memory_type = module_add_type(module, &spec);
    return memory_type != NULL;
}

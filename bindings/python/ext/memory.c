#include "memory.h"

#include "library.h"

typedef struct memory {
    PyObject base;
    void *data;
    Py_ssize_t bytes;
    ddp_dtype dtype;
    void (*release)(void *owner);
    void *owner;
} memory;

static PyTypeObject *memory_type;

PyObject *memory_new(void *data, size_t bytes, ddp_dtype dtype, void (*release)(void *owner),
                     void *owner) {
    static char nothing;
    memory *self = (memory *)object_new(memory_type);
    if (!self) {
        release(owner);
        return NULL;
    }
    self->data = data ? data : &nothing;
    self->bytes = (Py_ssize_t)bytes;
    self->dtype = dtype;
    self->release = release;
    self->owner = owner;
    return &self->base;
}

bool memory_get_dtype(PyObject *object, ddp_dtype *dtype) {
    if (Py_TYPE(object) != memory_type) return false;
    *dtype = ((memory *)object)->dtype;
    return true;
}

static void dealloc(memory *self) {
    self->release(self->owner);
    object_free(self);
}

static int get_buffer(memory *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, &self->base, self->data, self->bytes, 0, flags);
}

static Py_ssize_t length(memory *self) { return self->bytes; }

static PyObject *get_nbytes(memory *self, void *unused) {
    (void)unused;
    return PyLong_FromSsize_t(self->bytes);
}

static PyObject *get_dtype(memory *self, void *unused) {
    (void)unused;
    return text_from_library(lib.ddp_dtype_name(self->dtype));
}

static PyGetSetDef properties[] = {
    {"nbytes", (getter)get_nbytes, NULL, "The size in bytes.", NULL},
    {"dtype", (getter)get_dtype, NULL, "The gradients' type; None for memory from alloc().", NULL},
    {0}};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Writable bytes that collectives reduce where they lie. They stay valid as long as "
                "this object or any view of it lives."},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_getset, properties},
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

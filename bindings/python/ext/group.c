/* The calls are only recorded until the block ends. The library's group then lives within a single
 * call, and so never meets a fork, a close or another thread. */
#include "group.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "methods.h"
#include "waiting.h"
#include "work.h"

typedef struct group {
    PyObject base;
    communicator *comm;
    enum { UNUSED, OPEN, ENDED } state;
    bool async_op;
    bool is_collective;
    bool holds_arrays; /* as in a placement */
    comm_call *first, *last;
    PyObject *refusal; /* the exception of the first call that was refused */
    PyObject *work;    /* once submitted */
} group;

static PyTypeObject *group_type;

PyObject *group_new(communicator *comm, PyObject *const *arguments, Py_ssize_t count,
                    PyObject *keywords) {
    static const signature shape = {"group", 0, 0, {"async_op"}};
    PyObject *argument = NULL;
    bool async_op = false;
    if (!arguments_sort(&shape, arguments, count, keywords, &argument) ||
        !argument_flag(argument, &async_op) || !communicator_check(comm)) {
        return NULL;
    }
    group *self = (group *)object_new(group_type);
    if (!self) return NULL;
    self->comm = (communicator *)Py_NewRef(&comm->base);
    self->async_op = async_op;
    return &self->base;
}

static bool fail_misuse(void) {
    return error_fail(DDP_ERROR_STATE,
                      "A group takes calls inside one block: `with comm.group() as group:`.");
}

static void discard(comm_call *first) {
    calls_release(first);
    calls_free(first);
}

PyObject *group_add(PyObject *object, call_kind kind, const call_arguments *arguments) {
    group *self = (group *)object;
    comm_call *added = arguments ? call_new(kind, self->comm) : NULL;
    /* Reading runs Python code, so the state is looked at afterwards. */
    bool ok = added && call_read(added, arguments) && (self->state == OPEN || fail_misuse());
    if (self->state == OPEN) self->is_collective |= call_is_collective(kind);
    if (ok) {
        *(self->first ? &self->last->next : &self->first) = added;
        self->last = added;
        self->holds_arrays |= added->place.holds_arrays;
        Py_RETURN_NONE;
    }
    PyObject *error = error_take();
    if (self->state == OPEN && !self->refusal) self->refusal = Py_NewRef(error);
    discard(added);
    error_restore(error);
    return NULL;
}

/* Needs no GIL. */
static ddp_status start(const group *self, comm_call *first, ddp_comm *comm, ddp_work **work,
                        ddp_group **handle) {
    ddp_status status = lib.ddp_group_create(comm, handle);
    if (status != DDP_OK) {
        if (self->is_collective) lib.ddp_comm_refuse(comm, "a group could not be created");
        return status;
    }
    /* The library remembers a call that it refuses, and refuses the group for it. */
    for (comm_call *each = first; each; each = each->next) {
        each->options.group = *handle;
        (void)call_start(each, comm, NULL);
    }
    return lib.ddp_group_submit(*handle, work);
}

static bool submit(group *self, operation *op) {
    communicator *comm = self->comm;
    if (!communicator_check(comm)) return false;
    ddp_group *handle = NULL;
    waiting wait;
    comm->calls++;
    waiting_begin(&wait);
    ddp_work **work = self->async_op || self->holds_arrays ? &op->handle : NULL;
    ddp_status status = start(self, op->calls, comm->handle, work, &handle);
    lib.ddp_group_destroy(handle);
    bool ok = waiting_end(&wait, status);
    comm->calls--;
    return ok;
}

/* With an exception set: drops the calls, but keeps the group's place among the collectives. */
static void give_up(group *self, comm_call *first) {
    if (self->is_collective) communicator_refuse(self->comm);
    discard(first);
}

static PyObject *enter(group *self, PyObject *unused) {
    (void)unused;
    if (self->state != UNUSED && !fail_misuse()) return NULL;
    self->state = OPEN;
    return Py_NewRef(&self->base);
}

static PyObject *leave(group *self, PyObject *arguments) {
    PyObject *type = NULL;
    PyObject *raised = NULL;
    PyObject *traceback = NULL;
    if (!PyArg_UnpackTuple(arguments, "__exit__", 3, 3, &type, &raised, &traceback) ||
        (self->state != OPEN && !fail_misuse())) {
        return NULL;
    }
    self->state = ENDED;
    comm_call *first = self->first;
    self->first = NULL;
    if (PyExceptionInstance_Check(raised)) {
        Py_CLEAR(self->refusal);
        error_restore(Py_NewRef(raised));
        give_up(self, first);
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    if (self->refusal) {
        error_fail(DDP_ERROR_ARGUMENT,
                   "A call of this group was refused, so none was submitted: %S", self->refusal);
        give_up(self, first);
        Py_CLEAR(self->refusal);
        return NULL;
    }
    operation *op = NULL;
    PyObject *work = work_new(&self->comm->base, &op);
    if (!work) {
        give_up(self, first);
        return NULL;
    }
    op->calls = first;
    void *stream = first ? first->place.stream : NULL;
    if (!submit(self, op)) {
        Py_DECREF(work);
        return NULL;
    }
    bool ok = self->async_op ||
              (self->holds_arrays ? work_order_stream(work, stream) : work_record_success(work));
    self->work = work;
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *get_work(group *self, void *unused) {
    (void)unused;
    if (self->work) return Py_NewRef(self->work);
    error_fail(
        DDP_ERROR_STATE,
        "The group was not submitted. It has work once its block has ended without an error.");
    return NULL;
}

static int traverse(group *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(&self->base));
    Py_VISIT(self->refusal);
    Py_VISIT(self->work);
    return 0;
}

static void dealloc(group *self) {
    PyObject_GC_UnTrack(self);
    discard(self->first);
    Py_XDECREF(self->refusal);
    Py_XDECREF(self->work);
    Py_DECREF(&self->comm->base);
    object_free(self);
}

static PyMethodDef methods[] = {
    [CALL_KIND_COUNT] = {"__enter__", AS_METHOD(enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(leave), METH_VARARGS, NULL},
    {0}};

static PyGetSetDef properties[] = {
    {"work", (getter)get_work, NULL, "The Work of all the calls, once the block has ended.", NULL},
    {0}};

static PyType_Slot slots[] = {
    {Py_tp_doc,
     "Calls that start together when a `with` block ends. Made by Communicator.group()."},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_traverse, (void *)traverse},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0}};

bool group_init(PyObject *module) {
    static PyType_Spec spec = {.name = "libddp.Group",
                               .basicsize = sizeof(group),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                                        Py_TPFLAGS_IMMUTABLETYPE |
                                        Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               .slots = slots};
    methods_define(methods, OF_GROUP);
    group_type = module_add_type(module, &spec);
    return group_type != NULL;
}

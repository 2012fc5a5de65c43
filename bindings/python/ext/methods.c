#include "methods.h"

#include "arguments.h"
#include "errors.h"
#include "group.h"
#include "waiting.h"
#include "work.h"

/* A method's parameters, worked out once from their text in CALL_KINDS. */
typedef struct method {
    signature shape;
    size_t places[MOST_PARAMETERS]; /* in call_arguments */
    char documentation[352];
} method;

static method methods[OF_GROUP + 1][CALL_KIND_COUNT];

static bool sort(const method *self, PyObject *const *arguments, Py_ssize_t count,
                 PyObject *keywords, call_arguments *sorted) {
    PyObject *values[MOST_PARAMETERS] = {0};
    if (!arguments_sort(&self->shape, arguments, count, keywords, values)) return false;
    for (int i = 0; self->shape.names[i]; i++)
        *(PyObject **)((char *)sorted + self->places[i]) = values[i];
    return true;
}

static PyObject *refuse(communicator *comm, call_kind kind) {
    if (call_is_collective(kind)) communicator_refuse(comm);
    return NULL;
}

static bool submit(comm_call *request, ddp_work **work) {
    communicator *comm = request->comm;
    if (!communicator_check(comm)) return false;
    waiting wait;
    comm->calls++;
    waiting_begin(&wait);
    bool ok = waiting_end(&wait, call_start(request, comm->handle, work));
    comm->calls--;
    return ok;
}

/* *request lives as long as the Work. */
static PyObject *run_async(communicator *comm, call_kind kind, const call_arguments *arguments,
                           const comm_call **request) {
    operation *op = NULL;
    PyObject *work = work_new(&comm->base, &op);
    if (work) op->calls = call_new(kind, comm);
    if (!work || !op->calls || !call_read(op->calls, arguments)) {
        Py_XDECREF(work);
        return refuse(comm, kind);
    }
    *request = op->calls;
    if (!submit(op->calls, &op->handle)) Py_CLEAR(work);
    return work;
}

/* Only a work handle tells when the device has finished with the arrays. */
static PyObject *run_holding_arrays(communicator *comm, call_kind kind,
                                    const call_arguments *arguments) {
    const comm_call *request = NULL;
    PyObject *work = run_async(comm, kind, arguments, &request);
    if (!work) return NULL;
    PyObject *result = NULL;
    if (work_order_stream(work, request->place.stream))
        result = kind == CALL_recv ? call_message(request) : Py_NewRef(Py_None);
    Py_DECREF(work);
    return result;
}

static PyObject *run_blocking(communicator *comm, call_kind kind, const call_arguments *arguments) {
    comm_call request = {.kind = kind, .comm = comm};
    bool ok = call_read(&request, arguments) || refuse(comm, kind);
    if (ok && request.place.holds_arrays) {
        /* A call cannot leave this stack frame, so it is read again. */
        calls_release(&request);
        return run_holding_arrays(comm, kind, arguments);
    }
    ok = ok && submit(&request, NULL);
    PyObject *shortfall = ok ? calls_shortfall(&request) : NULL;
    calls_release(&request);
    error_restore(shortfall);
    if (!ok || shortfall) return NULL;
    return kind == CALL_recv ? call_message(&request) : Py_NewRef(Py_None);
}

static PyObject *invoke(call_kind kind, PyObject *self, PyObject *const *arguments,
                        Py_ssize_t count, PyObject *keywords) {
    method_owner owner = Py_IS_TYPE(self, communicator_type) ? OF_COMMUNICATOR : OF_GROUP;
    call_arguments sorted = {0};
    bool ok = sort(&methods[owner][kind], arguments, count, keywords, &sorted);
    if (owner == OF_GROUP) return group_add(self, kind, ok ? &sorted : NULL);
    communicator *comm = (communicator *)self;
    bool async_op = false;
    if (!ok || !argument_flag(sorted.async_op, &async_op)) return refuse(comm, kind);
    const comm_call *request = NULL;
    return async_op ? run_async(comm, kind, &sorted, &request) : run_blocking(comm, kind, &sorted);
}

#define FUNCTION(name, ...)                                                                        \
    static PyObject *invoke_##name(PyObject *self, PyObject *const *arguments, Py_ssize_t count,   \
                                   PyObject *keywords) {                                           \
        return invoke(CALL_##name, self, arguments, count, keywords);                              \
    }
CALL_KINDS(FUNCTION)

#define DEFINITION(name, parameters, in, out, traits, description)                                 \
    {#name, AS_METHOD(invoke_##name), parameters, description},
static const struct {
    const char *name;
    PyCFunction function;
    const char *parameters;
    const char *description;
} definitions[] = {CALL_KINDS(DEFINITION)};

#define PLACE(name) {#name, offsetof(call_arguments, name)}
static const struct {
    const char *name;
    size_t place;
} parameters[] = {PLACE(array),  PLACE(out),     PLACE(op),         PLACE(root),
                  PLACE(counts), PLACE(offsets), PLACE(out_counts), PLACE(out_offsets),
                  PLACE(dest),   PLACE(source),  PLACE(tag),        PLACE(allow_fewer),
                  PLACE(dtype),  PLACE(timeout), PLACE(label),      PLACE(async_op),
                  PLACE(device), PLACE(stream)};

/* `text` is like "array, root=0, *, out=None)". */
static void parse_parameters(method *self, const char *text) {
    int count = 0;
    while (*text != ')') {
        size_t length = strcspn(text, "=,)");
        if (*text == '*') self->shape.positional = count;
        for (size_t i = 0; i < sizeof parameters / sizeof *parameters; i++) {
            if (strncmp(text, parameters[i].name, length) != 0 || parameters[i].name[length])
                continue;
            self->shape.names[count] = parameters[i].name;
            self->places[count++] = parameters[i].place;
            if (text[length] != '=') self->shape.required = count;
        }
        text += strcspn(text, ",)");
        text += strspn(text, ", ");
    }
}

void methods_define(PyMethodDef *table, method_owner owner) {
    for (call_kind kind = 0; kind < CALL_KIND_COUNT; kind++) {
        method *self = &methods[owner][kind];
        const char *name = definitions[kind].name;
        (void)snprintf(
            self->documentation, sizeof self->documentation,
            "%s($self, /, %s%s%s, timeout=None, label=None, stream=None, device=None)\n--\n\n%s",
            name, definitions[kind].parameters, kind == CALL_barrier ? "" : ", dtype=None",
            owner == OF_GROUP ? "" : ", async_op=False", definitions[kind].description);
        self->shape.function = name;
        parse_parameters(self, strchr(self->documentation, '/') + strlen("/, "));
        table[kind] = (PyMethodDef){name, definitions[kind].function, METH_FASTCALL | METH_KEYWORDS,
                                    self->documentation};
    }
}

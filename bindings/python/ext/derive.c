/* A derived communicator needs no reference to its parent: the interrupted callback that it
 * inherits has no user pointer. */
#include "derive.h"

#include "arguments.h"
#include "library.h"
#include "waiting.h"

/* A list of ranks, or else a colour and a key. */
typedef struct membership {
    int32_t *ranks;
    int32_t count;
    int32_t colour;
    int32_t key;
} membership;

/* Takes the reference to `derived`, which is made first since nothing may fail after the call. */
static PyObject *derive(communicator *self, communicator *derived, const membership *members) {
    if (!communicator_check(self)) {
        Py_DECREF(derived);
        return NULL;
    }
    ddp_comm *parent = self->handle;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    ddp_status status =
        members->ranks
            ? lib.ddp_comm_subset(parent, members->ranks, members->count, &derived->handle)
            : lib.ddp_comm_split(parent, members->colour, members->key, &derived->handle);
    bool ok = waiting_end(&wait, status);
    self->calls--;
    if (!ok || derived->handle) return communicator_publish(derived, ok);
    Py_DECREF(derived);
    Py_RETURN_NONE;
}

PyObject *derive_split(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    static const signature shape = {"split", 1, 2, {"colour", "key"}};
    PyObject *values[2] = {0};
    int64_t colour = DDP_NO_COLOUR;
    int32_t key = 0;
    bool ok = arguments_sort(&shape, arguments, count, keywords, values) &&
              argument_integer(absent_if_none(values[0]), "colour", 0, INT32_MAX, &colour) &&
              argument_index(values[1], "key", &key);
    communicator *derived = ok ? communicator_new() : NULL;
    if (derived) return derive(self, derived, &(membership){.colour = (int32_t)colour, .key = key});
    communicator_refuse(self);
    return NULL;
}

static bool read_ranks(const communicator *self, PyObject *sequence, membership *members) {
    Py_ssize_t count = PySequence_Check(sequence) ? PySequence_Size(sequence) : 0;
    if (count < 1 || count > self->size) {
        return argument_refuse(sequence, "ranks",
                               "a sequence of different ranks, this one among them");
    }
    members->count = (int32_t)count;
    members->ranks = calloc((size_t)count, sizeof *members->ranks);
    if (!members->ranks) return PyErr_NoMemory() != NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        bool ok = item && argument_index(item, "An entry of ranks", &members->ranks[i]);
        Py_XDECREF(item);
        if (!ok) return false;
    }
    return true;
}

PyObject *derive_subset(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    static const signature shape = {"subset", 1, 1, {"ranks"}};
    PyObject *ranks = NULL;
    membership members = {0};
    bool ok = arguments_sort(&shape, arguments, count, keywords, &ranks) &&
              read_ranks(self, ranks, &members);
    communicator *derived = ok ? communicator_new() : NULL;
    PyObject *result = derived ? derive(self, derived, &members) : NULL;
    free(members.ranks);
    return result;
}

static PyObject *look_up(communicator *self, const char *name,
                         int32_t (*find)(const ddp_comm *, int32_t), PyObject *const *arguments,
                         Py_ssize_t count, PyObject *keywords) {
    const signature shape = {name, 0, 1, {"rank"}};
    PyObject *argument = NULL;
    int64_t rank = self->rank;
    if (!arguments_sort(&shape, arguments, count, keywords, &argument) ||
        !argument_integer(argument, "rank", 0, self->size - 1, &rank) ||
        !communicator_check(self)) {
        return NULL;
    }
    return PyLong_FromLong(find(self->handle, (int32_t)rank));
}

PyObject *derive_host(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *keywords) {
    return look_up(self, "host", lib.ddp_comm_host, arguments, count, keywords);
}

PyObject *derive_job_rank(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *keywords) {
    return look_up(self, "job_rank", lib.ddp_comm_job_rank, arguments, count, keywords);
}

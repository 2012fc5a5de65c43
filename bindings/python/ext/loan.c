#include "loan.h"

#include "fork.h"
#include "waiting.h"

typedef void (*recall_fn)(ddp_comm *handle);

typedef struct loan {
    ddp_comm *handle;
    recall_fn recall;
    PyObject *settle;
    struct loan *next;
} loan;

static loan *loans; /* guarded by the GIL; at most one for each handle */

static loan **find(const ddp_comm *handle) {
    loan **link = &loans;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

bool loan_settle(const communicator *self) {
    const loan *found = *find(self->handle);
    if (!found || self->generation != fork_generation || waiting_is_in_signal_handler())
        return true;
    PyObject *settle = Py_NewRef(found->settle);
    PyObject *result = PyObject_CallNoArgs(settle);
    Py_DECREF(settle);
    Py_XDECREF(result);
    return result != NULL;
}

void loan_recall(ddp_comm *handle) {
    loan **link = find(handle);
    loan *found = *link;
    if (!found) return;
    *link = found->next;
    PyThreadState *thread = PyEval_SaveThread();
    found->recall(handle);
    PyEval_RestoreThread(thread);
    Py_DECREF(found->settle);
    free(found);
}

static PyObject *lend(PyObject *module, PyObject *arguments) {
    (void)module;
    communicator *self = NULL;
    PyObject *address = NULL;
    PyObject *settle = NULL;
    if (!PyArg_ParseTuple(arguments, "O!OO:lend", communicator_type, &self, &address, &settle))
        return NULL;
    void *recall = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred() || !communicator_check(self)) return NULL;
    if (!recall || *find(self->handle)) {
        PyErr_SetString(PyExc_ValueError, "A communicator is lent once, with a recall function.");
        return NULL;
    }
    loan *added = malloc(sizeof *added);
    if (!added) return PyErr_NoMemory();
    *added = (loan){self->handle, (recall_fn)recall, Py_NewRef(settle), loans};
    loans = added;
    return PyLong_FromVoidPtr(self->handle);
}

bool loan_init(PyObject *module) {
    static PyMethodDef functions[] = {
        {"lend", lend, METH_VARARGS,
         "lend(comm, recall, settle, /)\n--\n\nFor adapters: the address of the ddp_comm. The C "
         "function at `recall` gets it before it is destroyed, and settle() runs before each use "
         "from Python."},
        {0}};
    return PyModule_AddFunctions(module, functions) == 0;
}

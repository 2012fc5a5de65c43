/* Statuses as exceptions. */
#ifndef DDP_PYTHON_ERRORS_H
#define DDP_PYTHON_ERRORS_H

#include "common.h"

bool errors_init(void);

/* A new instance of the status's class. */
PyObject *error_new(ddp_status status, const char *message);

/* These three set an exception and return false; an exception already set becomes its cause. */
bool error_fail(ddp_status status, const char *format, ...); /* as PyUnicode_FromFormat */
bool error_fail_forked(void);
bool error_fail_from_library(ddp_status status);

static inline bool error_check(ddp_status status) {
    return status == DDP_OK || error_fail_from_library(status);
}

/* Clears the current exception and returns it, or null if there is none. */
PyObject *error_take(void);

/* Undoes error_take, and takes the reference. */
void error_restore(PyObject *error);

/* Takes the reference to an exception that nobody can catch, or null, and reports it. */
void error_report_unraisable(PyObject *error);

#endif

/* The named tuples of libddp._records. */
#ifndef DDP_PYTHON_RECORDS_H
#define DDP_PYTHON_RECORDS_H

#include "common.h"

bool records_init(void);

/* `format` is Py_BuildValue's, for a tuple of the fields. */
PyObject *record_new(const char *type_name, const char *format, ...);

#endif

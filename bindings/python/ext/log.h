/* Sends the library's log to the logging module. */
#ifndef DDP_PYTHON_LOG_H
#define DDP_PYTHON_LOG_H

#include "common.h"

bool log_start(void);

/* From now on the library writes to standard error. */
void log_stop(void);

#endif

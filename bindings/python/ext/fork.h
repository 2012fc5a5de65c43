/* Tells a process's own objects from those that it inherited. */
#ifndef DDP_PYTHON_FORK_H
#define DDP_PYTHON_FORK_H

#include "common.h"

/* Grows by one in each forked child. An object records the value that it was made under. */
extern unsigned fork_generation;

bool fork_init(void);

#endif

/* Libraries that pip has installed beside this one. */
#ifndef DDP_BASE_WHEEL_H
#define DDP_BASE_WHEEL_H

#include <limits.h>
#include <stdbool.h>

/* `folder` is within site-packages, such as "libucx/lib". False if the file is not there. */
bool wheel_find(const char *folder, const char *name, char path[PATH_MAX]);

#endif

/* What the machine, or the container, allows this process. */
#ifndef DDP_BASE_MACHINE_H
#define DDP_BASE_MACHINE_H

#include <stdint.h>

/* Bytes that can be taken now without an out-of-memory kill, at best; UINT64_MAX if unknown. */
uint64_t machine_memory_available(void);

/* CPUs' worth of time that the container may use; INT32_MAX if it is not limited. */
int32_t machine_cpu_quota(void);

#endif

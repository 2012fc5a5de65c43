/* Where rank 0 is, for ranks of a launcher that may be on other hosts. */
#ifndef DDP_CONTROL_MASTER_H
#define DDP_CONTROL_MASTER_H

#include "control/launcher.h"
#include "control/meeting.h"

/* Gives a plan that meets by launcher an address and ports, or torchrun's store. Leaves it alone if
 * the job is on one host. */
ddp_status master_find(const launch *found, meeting *plan);

/* The first name of a Slurm list such as "n[01-04,07],m2". False if it is malformed. */
bool master_first_of_list(const char *list, char *name, size_t capacity);

#endif

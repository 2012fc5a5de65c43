/* The pages behind a range of the rank's own memory file. Ranges are page-aligned. */
#ifndef DDP_LINK_SHM_PAGES_H
#define DDP_LINK_SHM_PAGES_H

#include <stdbool.h>

#include "ddp_abi.h"

/* Refuses what the machine cannot hold: a memory file reserves nothing, and would be filled until
 * the kernel killed a process. */
ddp_status pages_check_available(size_t bytes);

/* Faults the pages in, as huge ones where the kernel agrees. */
ddp_status pages_populate(char *data, size_t bytes);

/* Gives the pages back; the range then reads as zero. */
void pages_discard(char *data, size_t bytes);

/* From here on this process's writes to the range stay its own. */
bool pages_map_privately(char *data, size_t bytes, int fd, uint64_t offset);

/* Also stops other processes' writes from showing, and loses none of this one's meanwhile. The
 * file's copy is given back, unless it is to be kept. */
void pages_detach(char *data, size_t bytes, int fd, uint64_t offset, bool keeps_file);

/* Gives back the pages of a detached range, which must not be used again. */
void pages_discard_detached(char *data, size_t bytes, int fd, uint64_t offset);

#endif

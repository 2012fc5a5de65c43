#include "control/liveness.h"

#include <errno.h>
#include <fcntl.h>

#include "base/status.h"

static const struct flock first_byte = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_len = 1};

ddp_status liveness_announce(int memory_fd) {
    struct flock lock = first_byte;
    if (fcntl(memory_fd, F_SETLK, &lock) == 0) return DDP_OK;
    return status_fail_errno(errno, "Cannot lock the shared memory file");
}

bool liveness_has_exited(int memory_fd) {
    struct flock lock = first_byte;
    return fcntl(memory_fd, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

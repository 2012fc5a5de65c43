#include "base/machine.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Reads the number that follows the first `key` in a small file. "max" and "-1" are no number. */
static bool read_number(const char *path, const char *key, uint64_t *number) {
    char text[4096];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    if (length <= 0) return false;
    text[length] = '\0';

    const char *at = strstr(text, key);
    if (!at) return false;
    at += strlen(key);
    char *end = NULL;
    long long value = strtoll(at, &end, 10);
    if (end == at || value < 0) return false;
    *number = (uint64_t)value;
    return true;
}

uint64_t machine_memory_available(void) {
    uint64_t available = UINT64_MAX;
    uint64_t free_kib = 0;
    uint64_t swap_kib = 0;
    if (read_number("/proc/meminfo", "MemAvailable:", &free_kib)) {
        read_number("/proc/meminfo", "SwapFree:", &swap_kib);
        available = (free_kib + swap_kib) * 1024;
    }
    /* The container's usage counts file caches that would give way, so only its limit is certain.
     */
    uint64_t limit = 0;
    if (read_number("/sys/fs/cgroup/memory.max", "", &limit) ||
        read_number("/sys/fs/cgroup/memory/memory.limit_in_bytes", "", &limit)) {
        if (limit < available) available = limit;
    }
    return available;
}

int32_t machine_cpu_quota(void) {
    uint64_t quota = 0;
    uint64_t period = 0;
    bool limited = (read_number("/sys/fs/cgroup/cpu.max", "", &quota) &&
                    read_number("/sys/fs/cgroup/cpu.max", " ", &period)) ||
                   (read_number("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "", &quota) &&
                    read_number("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "", &period));
    if (!limited || period == 0 || quota / period > INT32_MAX) return INT32_MAX;
    return (int32_t)(quota / period);
}

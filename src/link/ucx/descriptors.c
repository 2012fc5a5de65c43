#include "link/ucx/descriptors.h"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* The worker's descriptor watches one for each device, and those watch the sockets. */
enum { WATCH_DEPTH = 2 };

static pthread_mutex_t sets_lock = PTHREAD_MUTEX_INITIALIZER;
static ucx_sockets *sets;
static bool were_inherited;

static void lock(void) { pthread_mutex_lock(&sets_lock); }
static void unlock(void) { pthread_mutex_unlock(&sets_lock); }

/* 0 for anything but a socket. Not fstat, which ThreadSanitizer takes for a race with the thread
 * that UCX accepts on. */
static ino_t socket_inode(int fd) {
    struct stat facts;
    return fstatat(fd, "", &facts, AT_EMPTY_PATH) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino
                                                                                  : 0;
}

static bool is_still_open(const ucx_sockets *self, int fd) {
    return self->inodes[fd] != 0 && socket_inode(fd) == self->inodes[fd];
}

void ucx_sockets_guard(ucx_sockets *self) {
    lock();
    *self = (ucx_sockets){.next = sets, .event_fd = -1};
    sets = self;
    unlock();
}

void ucx_sockets_forget(ucx_sockets *self) {
    lock();
    ucx_sockets **link = &sets;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    unlock();
    free(self->inodes);
}

static void remember(ucx_sockets *self, int fd, ino_t inode) {
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    lock();
    if ((size_t)fd >= self->capacity) {
        size_t capacity = 2 * (size_t)fd + 16;
        ino_t *grown = realloc(self->inodes, capacity * sizeof *grown);
        if (grown) {
            memset(grown + self->capacity, 0, (capacity - self->capacity) * sizeof *grown);
            self->inodes = grown;
            self->capacity = capacity;
        }
    }
    if ((size_t)fd < self->capacity) self->inodes[fd] = inode;
    unlock();
}

static bool listens(int fd) {
    int is_listening = 0;
    socklen_t bytes = sizeof is_listening;
    return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &bytes) == 0 && is_listening;
}

static bool listens_on(int fd, int port) {
    struct sockaddr_in6 bound = {0}; /* IPv4's port lies in the same place */
    socklen_t bytes = sizeof bound;
    return listens(fd) && getsockname(fd, (struct sockaddr *)&bound, &bytes) == 0 &&
           (bound.sin6_family == AF_INET || bound.sin6_family == AF_INET6) &&
           ntohs(bound.sin6_port) == port;
}

void ucx_sockets_find_listeners(ucx_sockets *self, int port) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (listens_on(fd, port)) remember(self, fd, socket_inode(fd));
    }
    closedir(folder);
}

/* Each line names one watched file: "tfd: 12 events: 19 data: 0 pos:0 ino:3f2a sdev:8". */
static void walk(ucx_sockets *self, int event_fd, int depth) {
    char line[256];
    snprintf(line, sizeof line, "/proc/self/fdinfo/%d", event_fd);
    FILE *file = fopen(line, "re");
    if (!file) return;
    fcntl(event_fd, F_SETFD, FD_CLOEXEC);
    while (fgets(line, sizeof line, file)) {
        const char *inode_text = strstr(line, " ino:");
        if (strncmp(line, "tfd:", 4) != 0 || !inode_text) continue;
        int fd = (int)strtol(line + 4, NULL, 10);
        ino_t listed = strtoull(inode_text + 5, NULL, 16);
        if ((size_t)fd < self->capacity && self->inodes[fd] == listed) continue;
        ino_t inode = socket_inode(fd);
        if (inode == listed) remember(self, fd, inode);
        if (inode == 0 && depth > 0) walk(self, fd, depth - 1);
    }
    fclose(file);
}

bool ucx_sockets_were_inherited(void) { return were_inherited; }

void ucx_sockets_set_watcher(ucx_sockets *self, int event_fd) {
    lock();
    self->event_fd = event_fd;
    unlock();
}

void ucx_sockets_find_watched(ucx_sockets *self) {
    if (self->event_fd >= 0) walk(self, self->event_fd, WATCH_DEPTH);
}

int ucx_sockets_list_listeners(int *fds, int capacity) {
    int count = 0;
    lock();
    for (const ucx_sockets *set = sets; set; set = set->next) {
        for (int fd = 0; (size_t)fd < set->capacity && count < capacity; fd++) {
            if (is_still_open(set, fd) && listens(fd)) fds[count++] = fd;
        }
    }
    unlock();
    return count;
}

void ucx_sockets_stop_writing(const ucx_sockets *self) {
    for (int fd = 0; (size_t)fd < self->capacity; fd++) {
        if (is_still_open(self, fd)) shutdown(fd, SHUT_WR);
    }
}

static void close_in_child(void) {
    ucx_sockets *inherited = sets;
    sets = NULL;
    if (inherited) were_inherited = true;
    unlock();
    for (ucx_sockets *set = inherited; set; set = set->next) {
        ucx_sockets_find_watched(set); /* UCX's thread accepts at any time */
        for (int fd = 0; (size_t)fd < set->capacity; fd++) {
            if (is_still_open(set, fd)) close(fd);
        }
    }
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock, unlock, close_in_child);
}

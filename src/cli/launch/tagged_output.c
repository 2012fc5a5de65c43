#include "launch/tagged_output.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "messages.h"
#include "seconds.h"

enum { READ_BYTES = 64 << 10, LONGEST_HELD_LINE = 16 << 20, PROMPT_CHECK_MILLISECONDS = 100 };

/* On a terminal, an unfinished line that has waited this long is taken for a prompt. */
static const double prompt_delay = 0.3;

typedef struct source source;

typedef struct sink {
    int fd;
    int error;
    bool is_terminal;
    source **open_line; /* whose line is unfinished there; shared by sinks on one file */
    size_t used;
    char buffer[READ_BYTES];
} sink;

struct source {
    int fd; /* -1 once closed */
    sink *to;
    char tag[16];
    bool needs_tag;
    bool is_redrawing; /* its line has had a carriage return, as a progress bar's does */
    char *held;
    size_t held_bytes;
    size_t capacity;
    double last_read;
};

struct tagged_output {
    source *sources;
    struct pollfd *watched; /* the sources, then the finish request */
    int source_count;
    int first_rank;
    sink sinks[2];
    source *open_lines[2];
    int finish_request;
    int finished;
    pthread_t thread;
};

static void flush(sink *to) {
    for (size_t done = 0; done < to->used && !to->error;) {
        ssize_t written = write(to->fd, to->buffer + done, to->used - done);
        if (written >= 0) {
            done += (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = to->fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            to->error = errno;
        }
    }
    to->used = 0;
}

static void put(sink *to, const char *text, size_t bytes) {
    while (bytes > 0) {
        if (to->used == sizeof to->buffer) flush(to);
        size_t room = sizeof to->buffer - to->used, part = bytes < room ? bytes : room;
        memcpy(to->buffer + to->used, text, part);
        to->used += part;
        text += part;
        bytes -= part;
    }
}

static void put_tagged(source *from, const char *text, size_t bytes) {
    sink *to = from->to;
    source **open_line = to->open_line;
    if (*open_line != from) {
        bool redraws_over_bar = *open_line && (*open_line)->is_redrawing && text[0] == '\r';
        if (*open_line && !redraws_over_bar) put(to, "\n", 1);
        *open_line = NULL;
        from->needs_tag = true;
    }
    for (size_t at = 0, run = 0; at < bytes; at += run) {
        for (run = 0; at + run < bytes && text[at + run] != '\n' && text[at + run] != '\r';) run++;
        bool is_empty_line = text[at] == '\n' && !*open_line;
        if (from->needs_tag && (run > 0 || is_empty_line)) put(to, from->tag, strlen(from->tag));
        from->needs_tag = at + run < bytes;
        if (from->needs_tag) from->is_redrawing = text[at + run++] == '\r';
        put(to, text + at, run);
        *open_line = text[at + run - 1] == '\n' ? NULL : from;
    }
    flush(to);
}

static void release_held(source *from, size_t bytes) {
    if (bytes == 0) return;
    put_tagged(from, from->held, bytes);
    from->held_bytes -= bytes;
    memmove(from->held, from->held + bytes, from->held_bytes);
}

static void close_source(source *from) {
    release_held(from, from->held_bytes);
    if (*from->to->open_line == from) put_tagged(from, "\n", 1);
    close(from->fd);
    from->fd = -1;
}

static void make_room(source *from) {
    if (from->capacity - from->held_bytes >= READ_BYTES) return;
    char *larger =
        from->held_bytes <= LONGEST_HELD_LINE ? realloc(from->held, 2 * from->capacity) : NULL;
    if (larger) {
        from->held = larger;
        from->capacity *= 2;
    } else {
        release_held(from, from->held_bytes);
    }
}

/* Returns the number of bytes read, or 0 after closing the source at its end. */
static size_t copy_some(source *from) {
    make_room(from);
    char *fresh = from->held + from->held_bytes;
    ssize_t bytes = read(from->fd, fresh, READ_BYTES);
    if (bytes <= 0) {
        close_source(from);
        return 0;
    }
    from->held_bytes += (size_t)bytes;
    from->last_read = seconds_now();
    const char *newline = memrchr(fresh, '\n', (size_t)bytes);
    const char *rest = newline ? newline + 1 : fresh;
    bool is_bar = memchr(rest, '\r', (size_t)(fresh + bytes - rest)) != NULL ||
                  (!newline && from->is_redrawing);
    if (is_bar || newline) {
        release_held(from, is_bar ? from->held_bytes : (size_t)(rest - from->held));
    }
    return (size_t)bytes;
}

/* Does not wait for the end: a process beyond our rights may hold the pipe open. */
static void copy_rest(source *from) {
    int left = 0;
    ioctl(from->fd, FIONREAD, &left);
    while (left > 0 && from->fd >= 0) left -= (int)copy_some(from);
    if (from->fd >= 0) close_source(from);
}

/* Returns false once the finish is requested. */
static bool copy_what_arrives(tagged_output *output) {
    int timeout = -1;
    for (int i = 0; i < output->source_count; i++) {
        source *from = &output->sources[i];
        /* The rank then meets the closed pipe as if it wrote there itself. */
        if (from->fd >= 0 && from->to->error) close_source(from);
        if (from->held_bytes && from->to->is_terminal) timeout = PROMPT_CHECK_MILLISECONDS;
        output->watched[i] = (struct pollfd){.fd = from->fd, .events = POLLIN};
    }
    struct pollfd *request = &output->watched[output->source_count];
    *request = (struct pollfd){.fd = output->finish_request, .events = POLLIN};
    poll(output->watched, (nfds_t)output->source_count + 1, timeout);
    for (int i = 0; i < output->source_count; i++) {
        source *from = &output->sources[i];
        if (output->watched[i].revents) {
            copy_some(from);
        } else if (from->to->is_terminal && seconds_now() > from->last_read + prompt_delay) {
            release_held(from, from->held_bytes);
        }
    }
    return !request->revents;
}

static void *copy_until_finished(void *argument) {
    tagged_output *output = argument;
    while (copy_what_arrives(output)) continue;
    for (int i = 0; i < output->source_count; i++) {
        if (output->sources[i].fd >= 0) copy_rest(&output->sources[i]);
    }
    eventfd_write(output->finished, 1);
    return NULL;
}

static bool output_and_error_are_one_file(void) {
    struct stat out, error;
    return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &error) == 0 &&
           out.st_dev == error.st_dev && out.st_ino == error.st_ino;
}

tagged_output *tagged_output_create(int ranks, int first_rank) {
    tagged_output *output = allocate(1, sizeof *output);
    output->first_rank = first_rank;
    output->source_count = 2 * ranks;
    output->sources = allocate(output->source_count, sizeof(source));
    output->watched = allocate(output->source_count + 1, sizeof(struct pollfd));
    for (int i = 0; i < 2; i++) {
        sink *to = &output->sinks[i];
        to->fd = STDOUT_FILENO + i;
        to->is_terminal = isatty(to->fd);
        to->open_line = &output->open_lines[output_and_error_are_one_file() ? 0 : i];
    }
    output->finish_request = eventfd(0, EFD_CLOEXEC);
    output->finished = eventfd(0, EFD_CLOEXEC);
    if (output->finish_request < 0 || output->finished < 0) {
        give_up("cannot tag the output: %s.", strerror(errno));
    }
    return output;
}

bool tagged_output_add(tagged_output *output, int rank, int write_ends[2]) {
    for (int i = 0; i < 2; i++) {
        int ends[2];
        if (pipe2(ends, O_CLOEXEC) != 0) return false;
        write_ends[i] = ends[1];
        source *from = &output->sources[2 * rank + i];
        *from =
            (source){.fd = ends[0], .to = &output->sinks[i], .capacity = (size_t)2 * READ_BYTES};
        from->held = allocate(from->capacity, 1);
        snprintf(from->tag, sizeof from->tag, "[%d] ", output->first_rank + rank);
    }
    return true;
}

bool tagged_output_start(tagged_output *output) {
    int error = pthread_create(&output->thread, NULL, copy_until_finished, output);
    if (error) complain("cannot start a thread: %s.", strerror(error));
    return !error;
}

bool tagged_output_finish(tagged_output *output, double seconds) {
    eventfd_write(output->finish_request, 1);
    struct pollfd finished = {.fd = output->finished, .events = POLLIN};
    return poll(&finished, 1, (int)(seconds * 1000)) == 1 &&
           pthread_join(output->thread, NULL) == 0;
}

bool tagged_output_report_loss(const tagged_output *output) {
    for (int i = 0; i < 2; i++) {
        int error = output->sinks[i].error;
        if (!error || error == EPIPE) continue;
        complain("cannot write the ranks' output: %s.", strerror(error));
        return true;
    }
    return false;
}

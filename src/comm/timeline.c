#include "comm/timeline.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "comm/history.h"

/* Of the well-formed UTF-8 character that starts here, or 0. */
static size_t character_bytes(const unsigned char *at) {
    if (*at < 0x80) return 1;
    if (*at < 0xC2 || *at > 0xF4) return 0;
    size_t bytes = *at < 0xE0 ? 2 : 3 + (*at >= 0xF0);
    for (size_t i = 1; i < bytes; i++) {
        if ((at[i] & 0xC0) != 0x80) return 0;
    }
    bool is_overlong = (*at == 0xE0 && at[1] < 0xA0) || (*at == 0xF0 && at[1] < 0x90);
    bool is_beyond = (*at == 0xED && at[1] > 0x9F) || (*at == 0xF4 && at[1] > 0x8F);
    return is_overlong || is_beyond ? 0 : bytes;
}

static void put_escaped(FILE *file, const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        size_t bytes = character_bytes(at);
        if (bytes == 0 || *at < ' ' || *at == '"' || *at == '\\') {
            fprintf(file, "\\u%04x", bytes ? *at : 0xFFFD);
        } else {
            fwrite(at, 1, bytes, file);
        }
        at += size_max(bytes, 1);
    }
}

/* Without printf's fractions, which follow the host's locale. */
static void put_microseconds(FILE *file, const char *key, double seconds) {
    uint64_t nanoseconds = (uint64_t)(seconds * 1e9);
    fprintf(file, ",\"%s\":%" PRIu64 ".%03" PRIu64, key, nanoseconds / 1000, nanoseconds % 1000);
}

/* A communicator's collectives have a track, and so has each of its bucket sets. */
static int32_t track_of(const ddp_operation *entry) {
    return 1 + entry->communicator % 1000000 * 1000 + (int32_t)(entry->bucket_set % 1000);
}

static void open_event(FILE *file, int rank, const ddp_operation *entry, char phase, double time) {
    fprintf(file,
            ",\n{\"name\":\"%s\",\"cat\":\"libddp\",\"ph\":\"%c\",\"pid\":%d,\"tid\":%" PRId32,
            entry->name, phase, rank + 1, track_of(entry));
    put_microseconds(file, "ts", time);
}

static void close_event(FILE *file, const ddp_operation *entry) {
    fprintf(file, ",\"args\":{\"status\":\"%s\",\"label\":\"", status_name(entry->status));
    put_escaped(file, entry->label);
    fprintf(file, "\",\"communicator\":%" PRId32, entry->communicator);
    if (entry->number) fprintf(file, ",\"number\":%" PRIu64, entry->number);
    if (dtype_name(entry->dtype))
        fprintf(file, ",\"dtype\":\"%s\",\"count\":%" PRIu64, dtype_name(entry->dtype),
                entry->count);
    if (entry->peer >= 0) fprintf(file, ",\"peer\":%" PRId32, entry->peer);
    if (entry->tag >= 0) fprintf(file, ",\"tag\":%" PRId32, entry->tag);
    fputs("}}", file);
}

/* Sends and receives overlap in any way, which only asynchronous events may. */
static void put_operation(FILE *file, int rank, const ddp_operation *entry, size_t index) {
    if (entry->number) {
        open_event(file, rank, entry, 'X', entry->start);
        put_microseconds(file, "dur", entry->seconds);
        close_event(file, entry);
        return;
    }
    for (int ends = 0; ends < 2; ends++) {
        open_event(file, rank, entry, ends ? 'e' : 'b', entry->start + ends * entry->seconds);
        fprintf(file, ",\"id2\":{\"local\":\"0x%zx\"}", index + 1);
        close_event(file, entry);
    }
}

static void put_all(FILE *file, const job *joined, const ddp_operation *entries, size_t count) {
    fprintf(file,
            "[{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":%d,\"args\":{\"name\":\"rank %d (",
            joined->rank + 1, joined->rank);
    put_escaped(file, joined->members[joined->rank].host);
    fputs(")\"}}", file);
    for (size_t i = 0; i < count; i++) put_operation(file, joined->rank, &entries[i], i);
    fputs("]\n", file);
}

ddp_status timeline_write(context *owner, const char *path) {
    ddp_operation *entries = malloc(owner->history.capacity * sizeof *entries);
    if (!entries) return status_fail_errno(ENOMEM, "Cannot copy the history");
    context_lock(owner);
    history_calibrate_locked(&owner->history);
    size_t count = history_count_locked(&owner->history);
    for (size_t i = 0; i < count; i++)
        entries[i] = history_get_locked(&owner->history, count - 1 - i);
    context_unlock(owner);

    FILE *file = fopen(path, "we");
    int error = file ? 0 : errno;
    if (file) {
        put_all(file, &owner->job, entries, count);
        if (ferror(file)) error = errno;
        if (fclose(file) != 0) error = errno;
    }
    free(entries);
    if (error == 0) return DDP_OK;
    char shown[256];
    text_copy_printable(shown, sizeof shown, path);
    return status_fail_errno(error, "Cannot write the timeline to \"%s\"", shown);
}

void timeline_save(context *owner) {
    if (!owner->timeline_folder) return;
    char callers[MESSAGE_CAPACITY];
    char path[PATH_MAX] = "";
    text_copy(callers, sizeof callers, status_message());
    text_append(path, sizeof path, "%s/rank-%d.%d-%d.json", owner->timeline_folder, owner->job.rank,
                getpid(), owner->serial);
    pthread_mutex_lock(&owner->timeline_lock);
    ddp_status status = timeline_write(owner, path);
    pthread_mutex_unlock(&owner->timeline_lock);
    if (status != DDP_OK) log_write(DDP_LOG_WARNING, "%s Check LIBDDP_TIMELINE.", status_message());
    status_set_message("%s", callers);
}

void timeline_report_failure_locked(context *owner) {
    if (!owner->has_unreported_failure) return;
    owner->has_unreported_failure = false;
    char recent[MESSAGE_CAPACITY] = "";
    history_describe_recent_locked(&owner->history, recent, sizeof recent);
    context_unlock(owner);
    if (*recent) {
        log_write(DDP_LOG_WARNING, "A communicator of rank %d has failed. Its last operations:%s",
                  owner->job.rank, recent);
    }
    timeline_save(owner);
    context_lock(owner);
}

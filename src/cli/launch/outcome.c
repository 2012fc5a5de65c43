#include "launch/outcome.h"

#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch/launch.h"
#include "messages.h"

int victim_reports_open(const char *job_name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "libddp-run-%s", job_name);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int on = 1;
    if (fd < 0) return -1;
    if (setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof on) == 0 &&
        bind(fd, (struct sockaddr *)&address, size) == 0) {
        return fd;
    }
    close(fd);
    return -1;
}

/* False if there is no report. One from another user leaves the text empty. */
static bool receive_report(int fd, char *text, size_t capacity) {
    /* With room for the credentials alone, no descriptor can come along. */
    union {
        struct cmsghdr aligned;
        char bytes[CMSG_SPACE(sizeof(struct ucred))];
    } control = {.bytes = {0}};
    struct iovec part = {.iov_base = text, .iov_len = capacity - 1};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = sizeof control.bytes};
    if (recvmsg(fd, &message, 0) < 0) return false;
    struct ucred sender;
    memcpy(&sender, control.bytes + CMSG_LEN(0), sizeof sender);
    if (control.aligned.cmsg_type != SCM_CREDENTIALS || sender.uid != getuid()) *text = '\0';
    return true;
}

void victim_reports_read(int fd, rank_record *ranks, int count) {
    for (int i = 0; fd >= 0 && i < count; i++) {
        char text[16] = "", *end = NULL;
        if (!receive_report(fd, text, sizeof text)) return;
        long rank = strtol(text, &end, 10), first = ranks[0].rank;
        if (end == text || *end || rank < first || rank >= first + count) continue;
        ranks[rank - first].is_victim = true;
    }
}

static bool failed_by_itself(const rank_record *record) {
    return record->status != 0 && !record->stopped_with;
}

static int find_cause(const rank_record *ranks, int count) {
    int cause = -1;
    for (int rank = 0; rank < count; rank++) {
        const rank_record *record = &ranks[rank];
        if (!failed_by_itself(record)) continue;
        if (cause < 0 || record->is_victim < ranks[cause].is_victim ||
            (record->is_victim == ranks[cause].is_victim &&
             record->end_order < ranks[cause].end_order)) {
            cause = rank;
        }
    }
    return cause;
}

int outcome_report_end(const char *role, const rank_record *record) {
    int rank = record->rank;
    if (WIFEXITED(record->status)) {
        complain("%s %d (pid %d) exited with code %d%s.", role, rank, record->pid,
                 WEXITSTATUS(record->status),
                 record->is_victim ? ", after an error that another rank caused" : "");
        return WEXITSTATUS(record->status);
    }
    int number = WTERMSIG(record->status);
    complain("%s %d (pid %d) was ended by signal %d (%s).%s", role, rank, record->pid, number,
             strsignal(number), number == SIGKILL ? " The system may have run out of memory." : "");
    return EXIT_SIGNAL_BASE + number;
}

/* Names the first few ranks that the keeper stopped with this signal. */
static void report_stopped(const rank_record *ranks, int count, int number, const char *how) {
    enum { MOST_NAMED = 8 };
    char list[128] = "";
    int found = 0;
    for (int rank = 0; rank < count; rank++) {
        if (ranks[rank].stopped_with != number || ++found > MOST_NAMED) continue;
        size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s%d", used ? ", " : "", ranks[rank].rank);
    }
    if (found > MOST_NAMED) {
        complain("stopped ranks %s and %d more with %s.", list, found - MOST_NAMED, how);
    } else if (found > 0) {
        complain("stopped rank%s %s with %s.", found > 1 ? "s" : "", list, how);
    }
}

int outcome_report(const rank_record *ranks, int count, int stop_signal) {
    report_stopped(ranks, count, SIGTERM, "SIGTERM");
    report_stopped(ranks, count, SIGKILL, "SIGKILL, as the time of --kill-after had passed");
    int cause = find_cause(ranks, count);
    if (cause >= 0) return outcome_report_end("rank", &ranks[cause]);
    for (int rank = 0; rank < count; rank++) {
        if (ranks[rank].stopped_with) return stop_signal ? EXIT_SIGNAL_BASE + stop_signal : 1;
    }
    return 0;
}

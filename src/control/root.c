/* The exchange, for rank 0: gather the ranks, hand out their descriptors, or spread a failure. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "control/admission.h"
#include "control/exchange.h"
#include "control/lobby.h"
#include "control/store.h"

/* How long rank 0 stays after a failure, for ranks that have yet to come and hear of it. */
#define SECONDS_TO_LINGER 2.0

enum { STORE_READS_PER_TICK = 64, RANK_LIST_CAPACITY = 256 };

typedef struct {
    guest *holder; /* null until a process is welcomed as this rank */
    int sent;      /* descriptors */
    int confirmed; /* of those sent */
} seat;

typedef struct {
    const meeting *plan;
    waiter *wait;
    int size;
    int memory_fd;
    job_member *members;
    lobby room;
    seat seats[LIMIT_HOST_RANKS];
    int arrived;    /* ranks whose memory is here, counting rank 0 */
    int served;     /* ranks that have confirmed all descriptors, counting rank 0 */
    int in_flight;  /* descriptors sent and not confirmed */
    bool throttled; /* the kernel refused to take more in flight */
    double read_store_at;
    int next_stranded; /* the rank whose store entry was read last */

    ddp_status status; /* the first failure */
    wire_message failure;
    uint64_t told[LIMIT_HOST_RANKS]; /* the processes that know of it */
    int told_count;
    int largest_size; /* that any rank has claimed */
} root;

/* ---- Failure ---- */

static uint64_t process_key(const greeting *hello) {
    const int32_t numbers[] = {hello->pid, hello->rank};
    return hash_text(hash_bytes(HASH_START, numbers, sizeof numbers), hello->host);
}

static bool was_told(const root *self, const greeting *hello) {
    uint64_t key = process_key(hello);
    for (int i = 0; i < self->told_count; i++) {
        if (self->told[i] == key) return true;
    }
    return false;
}

static void note_told(root *self, const greeting *hello) {
    if (self->told_count < LIMIT_HOST_RANKS) self->told[self->told_count++] = process_key(hello);
}

/* Ends the join with the thread's message, and tells the ranks that are here. */
static void fail(root *self, ddp_status status) {
    if (self->status != DDP_OK) return;
    self->status = status;
    wire_write_failure(&self->failure, status, status_message());
    for (int rank = 1; rank < self->size; rank++) {
        guest *holder = self->seats[rank].holder;
        if (!holder) continue;
        connection_send(&holder->link, &self->failure, NULL);
        note_told(self, &holder->hello);
        lobby_dismiss(&self->room, holder);
        self->seats[rank].holder = NULL;
    }
}

/* For a failure whose message does not say which rank had it. */
static void fail_at(root *self, const greeting *who, ddp_status status) {
    fail(self, status_fail(status, "rank %d (%s, pid %d) could not join: %s", who->rank, who->host,
                           who->pid, status_message()));
}

static bool has_arrived(const root *self, int rank) { return self->members[rank].memory_fd >= 0; }

static void list_late_ranks(const root *self, char *list) {
    bool late[LIMIT_HOST_RANKS] = {false};
    for (int rank = 1; rank < self->size; rank++) {
        const seat *place = &self->seats[rank];
        late[rank] = self->arrived < self->size
                         ? !has_arrived(self, rank)
                         : place->confirmed < (self->in_flight ? place->sent : self->size - 1);
    }
    list[0] = '\0';
    text_append_ranks(list, RANK_LIST_CAPACITY, late, self->size);
}

static void fail_out_of_time(root *self, const greeting *whose) {
    if (self->throttled && self->in_flight == 0) {
        fail_at(self, &self->plan->self, status_fail_errno(ETOOMANYREFS, "Cannot send memory"));
        return;
    }
    char late[RANK_LIST_CAPACITY];
    list_late_ranks(self, late);
    fail(self, status_fail(DDP_ERROR_TIMEOUT,
                           "Joining timed out on rank %d: %s of %d %s. Check that every rank was "
                           "started, on this host, and has not failed; if one is only slow, raise "
                           "LIBDDP_TIMEOUT.",
                           whose->rank, late, self->size,
                           self->arrived < self->size ? "never came" : "stopped answering"));
}

/* ---- Gathering ---- */

static void unseat(root *self, guest *holder) {
    self->seats[holder->hello.rank].holder = NULL;
    lobby_dismiss(&self->room, holder);
}

static void judge(root *self, const greeting *hello) {
    if (hello->size > self->largest_size) self->largest_size = hello->size;
    ddp_status status = admission_check_fit(self->plan, hello);
    if (status != DDP_OK) fail(self, status);
    if (self->status != DDP_OK) return;

    guest *holder = self->seats[hello->rank].holder;
    if (!holder) return;
    if (holder->hello.nonce == hello->nonce && !has_arrived(self, hello->rank)) {
        unseat(self, holder); /* an earlier try, on which the same process gave up */
    } else {
        fail(self, admission_fail_duplicate(self->plan, &holder->hello, hello));
    }
}

/* True if the guest stays. */
static bool answer_greeting(root *self, guest *visitor) {
    const greeting *hello = &visitor->hello;
    wire_message answer;
    ddp_status status = admission_check_job(self->plan, hello);
    if (status != DDP_OK) {
        wire_write_failure(&answer, status, status_message());
        connection_send(&visitor->link, &answer, NULL);
        return false;
    }

    judge(self, hello);
    if (self->status != DDP_OK) {
        if (was_told(self, hello)) {
            connection_send_empty(&visitor->link, WIRE_RETRY); /* it is in its next create */
        } else if (connection_send(&visitor->link, &self->failure, NULL) == 0) {
            note_told(self, hello);
        }
        return false;
    }
    if (!visitor->local) {
        wire_write_location(&answer, self->plan->location);
        connection_send(&visitor->link, &answer, NULL);
        return false;
    }
    if (connection_send_empty(&visitor->link, WIRE_WELCOME) != 0) return false;
    visitor->welcomed = true;
    self->seats[hello->rank].holder = visitor;
    return true;
}

static void hear_stranger(root *self, guest *visitor) {
    bool stays = !visitor->link.error &&
                 wire_read_greeting(&visitor->link.message, &visitor->hello) &&
                 answer_greeting(self, visitor);
    if (!stays) lobby_dismiss(&self->room, visitor);
}

static bool take_memory(root *self, guest *holder) {
    const greeting *hello = &holder->hello;
    fd_list *fds = &holder->link.fds;
    if (fds->count != 1 || has_arrived(self, hello->rank)) return false;
    job_member *entry = &self->members[hello->rank];
    *entry = (job_member){.pid = hello->pid, .memory_fd = fds->fds[0]};
    memcpy(entry->host, hello->host, sizeof entry->host);
    fds->count = 0;
    if (++self->arrived == self->size) waiter_renew(self->wait);
    return true;
}

static bool take_confirmation(root *self, seat *place) {
    if (place->confirmed == place->sent) return false;
    self->in_flight -= place->sent - place->confirmed;
    place->confirmed = place->sent;
    self->served += place->confirmed == self->size - 1;
    waiter_renew(self->wait);
    return true;
}

/* False if the message makes no sense here. */
static bool handle_message(root *self, guest *holder, const greeting *who) {
    ddp_status status = DDP_OK;
    char late[RANK_LIST_CAPACITY];
    wire_message answer;
    switch (wire_kind_of(&holder->link.message)) {
    case WIRE_MEMORY:
        return take_memory(self, holder);
    case WIRE_RECEIVED:
        return take_confirmation(self, &self->seats[who->rank]);
    case WIRE_WHO_IS_LATE:
        list_late_ranks(self, late);
        wire_write_late(&answer, late);
        connection_send(&holder->link, &answer, NULL);
        return true;
    case WIRE_OUT_OF_TIME:
        /* With descriptors on their way to it, the rank will see progress and go on. */
        if (self->seats[who->rank].confirmed == self->seats[who->rank].sent) {
            fail_out_of_time(self, who);
        }
        return true;
    default:
        if (!wire_read_failure(&holder->link.message, &status)) return false;
        fail_at(self, who, status);
        return true;
    }
}

static void hear_rank(root *self, guest *holder) {
    const greeting who = holder->hello; /* a failure frees the guest */
    int error = holder->link.error;
    if (connection_error_is_local(error)) {
        fail_at(self, &self->plan->self,
                status_fail_errno(-error, "Cannot receive the memory of %d ranks", self->size));
    } else if (error && !has_arrived(self, who.rank)) {
        unseat(self, holder); /* it tired of waiting for the welcome, and will try again */
    } else if (error && error != -EPROTO) {
        fail(self, status_fail(DDP_ERROR_PEER_LOST,
                               "rank %d (%s, pid %d) exited while the ranks were joining. Its "
                               "output has the cause.",
                               who.rank, who.host, who.pid));
    } else if (error || !handle_message(self, holder, &who)) {
        fail(self, status_fail(DDP_ERROR_MISMATCH,
                               "rank %d (%s, pid %d) sent a malformed message. Check that all "
                               "ranks load the same build of libddp.",
                               who.rank, who.host, who.pid));
    }
}

/* ---- The store: what cannot reach the socket ---- */

static ddp_status check_still_published(root *self) {
    wire_message message;
    ddp_status status = store_get(self->plan->store, STORE_LOCATION, 0, &message);
    uint64_t location = 0;
    if (status == DDP_OK && wire_read_location(&message, &location) &&
        location != self->plan->location) {
        fail(self, status_fail(DDP_ERROR_MISMATCH,
                               "Duplicate rank: another process claims to be rank 0 in the store. "
                               "Give each process a rank of its own. %s",
                               self->plan->remedy));
    }
    return status;
}

static ddp_status answer_stranded(root *self, int rank) {
    wire_message message;
    greeting hello;
    ddp_status status = store_get(self->plan->store, STORE_STRANDED, (uint64_t)rank, &message);
    if (status != DDP_OK || !wire_read_greeting(&message, &hello) ||
        hello.unreachable != self->plan->location || was_told(self, &hello)) {
        return status;
    }
    judge(self, &hello);
    note_told(self, &hello);
    return store_put(self->plan->store, STORE_ANSWER, hello.nonce, &self->failure);
}

static ddp_status read_store(root *self) {
    if (!self->plan->store || self->arrived == self->size || clock_now() < self->read_store_at) {
        return DDP_OK;
    }
    ddp_status status = check_still_published(self);
    for (int i = 0; i < STORE_READS_PER_TICK && i < self->size - 1 && status == DDP_OK; i++) {
        self->next_stranded = self->next_stranded % (self->size - 1) + 1;
        if (has_arrived(self, self->next_stranded)) continue;
        status = answer_stranded(self, self->next_stranded);
    }
    self->read_store_at = clock_now() + CLOCK_TICK;
    return status;
}

/* ---- Handing out ---- */

/* The kernel caps a user's descriptors in flight at the limit on open files; leave others some. */
static int most_in_flight(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return SOCKET_MOST_FDS;
    return limit.rlim_cur < 4096 ? (int)limit.rlim_cur / 4 + 1 : 1024;
}

/* Returns 0 or a negated errno. */
static int send_batch(root *self, int rank) {
    seat *place = &self->seats[rank];
    job_member batch[SOCKET_MOST_FDS];
    fd_list fds = {0};
    for (; fds.count < SOCKET_MOST_FDS && place->sent + fds.count < self->size - 1; fds.count++) {
        int other = exchange_nth_other(rank, place->sent + fds.count);
        batch[fds.count] = self->members[other];
        fds.fds[fds.count] = other == 0 ? self->memory_fd : self->members[other].memory_fd;
    }
    wire_message message;
    wire_write_members(&message, batch, fds.count);
    int error = connection_send(&place->holder->link, &message, &fds);
    if (error) return error;
    place->sent += fds.count;
    self->in_flight += fds.count;
    return 0;
}

static void hand_out(root *self) {
    int most = most_in_flight();
    self->throttled = false;
    for (int rank = 1; rank < self->size && self->in_flight < most && !self->throttled; rank++) {
        const seat *place = &self->seats[rank];
        if (place->sent == self->size - 1 || place->confirmed < place->sent) continue;
        int error = send_batch(self, rank);
        self->throttled = error == -ETOOMANYREFS;
        /* If the rank has closed its connection, reading will show why. */
        if (!error || self->throttled || error == -EPIPE || error == -ECONNRESET) continue;
        fail_at(self, &self->plan->self,
                status_fail_errno(-error, "Cannot send memory to rank %d", rank));
        return;
    }
}

/* ---- The whole ---- */

/* Waits once and deals with what came. Returns only failures of this rank's own. */
static ddp_status serve(root *self) {
    ddp_status status = lobby_wait(&self->room, self->wait, self->throttled ? 0.002 : CLOCK_TICK);
    for (int i = 0; i < self->room.capacity && status == DDP_OK; i++) {
        guest *visitor = self->room.guests[i];
        if (!visitor || !visitor->ready) continue;
        /* A descriptor that does not fit is lost, so strangers must not use up the limit. */
        if (visitor->welcomed && self->arrived < self->size) lobby_make_room(&self->room);
        if (!connection_read(&visitor->link)) continue;
        if (visitor->welcomed) {
            hear_rank(self, visitor);
        } else {
            hear_stranger(self, visitor);
        }
    }
    if (status == DDP_OK) status = read_store(self);
    if (status != DDP_OK) fail_at(self, &self->plan->self, status);
    return status;
}

static void watch_time(root *self) {
    if (waiter_warning_due(self->wait)) {
        char late[RANK_LIST_CAPACITY];
        list_late_ranks(self, late);
        waiter_warn(self->wait, late);
    }
    if (waiter_expired(self->wait)) fail_out_of_time(self, &self->plan->self);
}

static void linger(root *self) {
    double leave_at = clock_now() + SECONDS_TO_LINGER;
    while (self->told_count < self->largest_size - 1 && clock_now() < leave_at &&
           !waiter_expired(self->wait) && serve(self) == DDP_OK) {
    }
}

static ddp_status run(root *self) {
    ddp_status own = DDP_OK;
    while (self->status == DDP_OK) {
        own = serve(self);
        if (self->status == DDP_OK && self->served == self->size) break;
        if (self->status == DDP_OK && self->arrived == self->size) {
            /* Before any rank can finish, so that its next create cannot reach this one. */
            lobby_stop_listening(&self->room);
            hand_out(self);
        }
        if (self->status == DDP_OK) watch_time(self);
    }

    if (self->status == DDP_OK) {
        for (int rank = 1; rank < self->size; rank++) {
            connection_send_empty(&self->seats[rank].holder->link, WIRE_DONE);
        }
        return DDP_OK;
    }
    bool hurried = own == DDP_ERROR_INTERRUPTED || self->status == DDP_ERROR_TIMEOUT;
    if (!hurried && self->arrived < self->size) linger(self);
    wire_read_failure(&self->failure, &self->status); /* lingering may have changed the message */
    return self->status;
}

ddp_status exchange_as_root(const meeting *plan, waiter *wait, int memory_fd, job_member *members) {
    root *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot join");
    self->plan = plan;
    self->wait = wait;
    self->size = self->largest_size = plan->self.size;
    self->memory_fd = memory_fd;
    self->members = members;
    self->arrived = self->served = 1;
    self->read_store_at = clock_now() + CLOCK_TICK;

    ddp_status status = lobby_open(&self->room, plan, wait);
    if (status == DDP_OK) status = run(self);
    lobby_close(&self->room);
    free(self);
    return status;
}

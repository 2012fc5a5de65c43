#include "launch/liaison.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ddp_abi.h"
#include "launch/environment.h"
#include "launch/fork.h"
#include "messages.h"

/* Once the nodes have met, the first exchange takes no time unless something blocks it. */
static const ddp_call_options promptly = {.struct_size = sizeof promptly, .timeout_seconds = 30};
static const ddp_call_options patiently = {.struct_size = sizeof patiently, .timeout_seconds = 1e9};

typedef struct contact {
    node_news news; /* the latest from that node */
    ddp_work *receiving;
} contact;

typedef struct hub {
    const launch_plan *plan;
    ddp_comm *comm;
    int keeper;
    int wake; /* readable once a receive has completed */
    _Atomic bool has_started;
    contact *contacts; /* by node */
    /* On node 0: */
    int ready;
    int ended;
    node_news verdict;
} hub;

bool liaison_hear(int fd, node_news *news) {
    return recv(fd, news, sizeof *news, 0) == sizeof *news;
}

void liaison_tell(int fd, const node_news *news) { send(fd, news, sizeof *news, MSG_NOSIGNAL); }

/* The keeper waits for this process to close its end, so the last news has left by then. */
_Noreturn static void leave(const hub *self) {
    ddp_comm_destroy(self->comm);
    _exit(0);
}

static void require(const hub *self, ddp_status status) {
    if (status == DDP_OK) return;
    const char *what = "lost contact with another node";
    if (!self->has_started) {
        what = self->comm ? "the nodes met, but cannot exchange data; a firewall must let "
                            "LIBDDP_PORTS through"
                          : "the nodes cannot meet";
    }
    complain("%s. Here a rank is a --node-rank, and the size is --nnodes: %s", what,
             ddp_last_error());
    leave(self);
}

static void wake_up(void *user, ddp_status status) {
    (void)status;
    eventfd_write(((const hub *)user)->wake, 1);
}

static void listen_to(hub *self, int node, const ddp_call_options *options) {
    contact *other = &self->contacts[node];
    require(self, ddp_recv(self->comm, &other->news, sizeof other->news, DDP_UINT8, node, 0, NULL,
                           options, &other->receiving));
    require(self, ddp_work_on_complete(other->receiving, wake_up, self));
}

static void send_to(const hub *self, int node, const node_news *news) {
    require(self, ddp_send(self->comm, news, sizeof *news, DDP_UINT8, node, 0, &promptly, NULL));
}

static void obey(hub *self, node_news order) {
    order.roll.name[ROSTER_TEXT_CAPACITY - 1] = order.roll.token[ROSTER_TEXT_CAPACITY - 1] = '\0';
    liaison_tell(self->keeper, &order);
    if (order.kind == NEWS_END) leave(self);
    self->has_started = true;
    if (self->plan->nodes.rank != 0) listen_to(self, 0, &patiently);
}

/* ---- Node 0 ---- */

static void tell_all(hub *self, int kind) {
    self->verdict.kind = kind;
    for (int node = 1; node < self->plan->nodes.count; node++) send_to(self, node, &self->verdict);
    obey(self, self->verdict);
}

static void start_all(hub *self) {
    node_news start = {.kind = NEWS_START, .roll = self->contacts[0].news.roll};
    start.roll.world_size = 0;
    for (int node = 0; node < self->plan->nodes.count; node++) {
        const roster *theirs = &self->contacts[node].news.roll;
        if (theirs->world_size < 1 || theirs->world_size > LAUNCH_MOST_RANKS) {
            complain("node %d asks for %d ranks. Run the same build of ddp on all nodes.", node,
                     theirs->world_size);
            leave(self);
        }
        start.roll.world_size += theirs->world_size;
        /* A node that replaces a lost one counts from 0. */
        if (theirs->generation > start.roll.generation) start.roll.generation = theirs->generation;
    }
    obey(self, start);
    for (int node = 1, first = self->plan->ranks; node < self->plan->nodes.count; node++) {
        start.roll.first_rank = first;
        first += self->contacts[node].news.roll.world_size;
        listen_to(self, node, &patiently);
        send_to(self, node, &start);
    }
}

static void take_report(hub *self, int node) {
    const node_news news = self->contacts[node].news;
    node_news *verdict = &self->verdict;
    if (news.kind == NEWS_READY) {
        if (++self->ready == self->plan->nodes.count) start_all(self);
        return;
    }
    if (verdict->node < 0 && (news.kind == NEWS_FAILURE || news.code != 0)) {
        verdict->node = node;
        tell_all(self, NEWS_FAILURE);
    }
    if (news.kind != NEWS_END) {
        if (node != 0) listen_to(self, node, &patiently);
        return;
    }
    if (node == verdict->node) verdict->code = news.code;
    verdict->is_final |= news.is_final;
    if (++self->ended == self->plan->nodes.count) tell_all(self, NEWS_END);
}

/* ---- Every node ---- */

static void hear_keeper(hub *self) {
    node_news news;
    if (!liaison_hear(self->keeper, &news)) leave(self);
    if (self->plan->nodes.rank != 0) {
        send_to(self, 0, &news);
        return;
    }
    self->contacts[0].news = news;
    take_report(self, 0);
}

static void hear_nodes(hub *self) {
    eventfd_t count = 0;
    eventfd_read(self->wake, &count);
    for (int node = 0; node < self->plan->nodes.count; node++) {
        contact *other = &self->contacts[node];
        ddp_status status = other->receiving ? ddp_work_test(other->receiving) : DDP_PENDING;
        if (status == DDP_PENDING) continue;
        require(self, status);
        ddp_work_release(other->receiving);
        other->receiving = NULL;
        if (node == 0) {
            obey(self, other->news);
        } else {
            take_report(self, node);
        }
    }
}

/* While the ranks run, every other node is "late". */
static void log_until_start(void *user, ddp_log_level level, const char *message) {
    (void)level;
    if (!((const hub *)user)->has_started)
        complain("meeting the other nodes, as ranks: %s", message);
}

_Noreturn static void serve(const launch_plan *plan, int keeper) {
    prctl(PR_SET_NAME, "node-liaison");
    environment_set_for_liaison();
    hub self = {.plan = plan,
                .keeper = keeper,
                .wake = eventfd(0, EFD_CLOEXEC),
                .contacts = allocate(plan->nodes.count, sizeof(contact)),
                .verdict.node = -1};
    if (self.wake < 0) give_up("cannot watch the other nodes: %s.", strerror(errno));
    ddp_set_log_callback(log_until_start, &self);
    const ddp_comm_options options = {.struct_size = sizeof options,
                                      .set = DDP_COMM_SET_RANK,
                                      .rank = plan->nodes.rank,
                                      .size = plan->nodes.count,
                                      .address = plan->nodes.address};
    require(&self, ddp_comm_create(&options, &self.comm));
    if (plan->nodes.rank != 0) listen_to(&self, 0, &promptly);
    for (int node = 1; plan->nodes.rank == 0 && node < plan->nodes.count; node++) {
        listen_to(&self, node, &promptly);
    }
    for (;;) {
        struct pollfd watched[] = {{.fd = keeper, .events = POLLIN},
                                   {.fd = self.wake, .events = POLLIN}};
        poll(watched, 2, -1);
        if (watched[0].revents) hear_keeper(&self);
        if (watched[1].revents) hear_nodes(&self);
    }
}

liaison liaison_start(const launch_plan *plan) {
    if (plan->nodes.count < 2) return (liaison){.fd = -1};
    int ends[2];
    pid_t parent = getpid(), pid = fork_with_socket(ends);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != parent) _exit(1);
        serve(plan, ends[1]);
    }
    close(ends[1]);
    return (liaison){.pid = pid, .fd = ends[0]};
}

void liaison_stop(const liaison *link) {
    if (!link->pid) return;
    kill(link->pid, SIGKILL);
    waitpid(link->pid, NULL, 0);
}

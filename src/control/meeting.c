#include "control/meeting.h"

#include <stdio.h>
#include <sys/random.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "control/ancestry.h"
#include "control/master.h"

/* It only has to differ from those of other joins, so the time will do at a pinch. */
uint64_t meeting_fresh_number(void) {
    uint64_t number = 0;
    if (getrandom(&number, sizeof number, GRND_NONBLOCK) != sizeof number) {
        double now = clock_now();
        number = hash_bytes(HASH_START ^ (uint64_t)getpid(), &now, sizeof now);
    }
    return number | 1;
}

static greeting describe_self(int32_t rank, int32_t size) {
    greeting self = {.version = WIRE_VERSION,
                     .rank = rank,
                     .size = size,
                     .pid = getpid(),
                     .nonce = meeting_fresh_number()};
    struct utsname names;
    text_copy_printable(self.host, sizeof self.host, uname(&names) ? "?" : names.nodename);
    return self;
}

static ddp_status check_rank_and_size(const ddp_comm_options *options) {
    bool has_rank = options->rank != 0 || (options->set & DDP_COMM_SET_RANK);
    if (has_rank != (options->size != 0)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "The options give %s. Give both, or neither to ask the launcher.",
                           has_rank ? "a rank but no size"
                                    : "a size but no rank (rank 0 needs DDP_COMM_SET_RANK)");
    }
    if (options->size < 0) {
        return status_fail(DDP_ERROR_ARGUMENT, "The size is %d. It must be 1 or more.",
                           options->size);
    }
    if (has_rank && (options->rank < 0 || options->rank >= options->size)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "The rank is %d, which is out of range: the size is %d. Number the "
                           "ranks from 0 to %d.",
                           options->rank, options->size, options->size - 1);
    }
    return DDP_OK;
}

static ddp_status choose_way(const ddp_comm_options *options, const settings *config,
                             meeting *plan) {
    if (options->store) {
        if (!options->store->set || !options->store->get) {
            return status_fail(DDP_ERROR_ARGUMENT,
                               "The store's %s function is null. A store needs both set and get.",
                               options->store->set ? "get" : "set");
        }
        plan->way = MEET_IN_STORE;
        plan->store = options->store;
        plan->remedy = "Give each job a store or a key prefix of its own.";
        text_copy(plan->place, sizeof plan->place, "the store");
        return DDP_OK;
    }

    const char *text = options->address ? options->address : config->address;
    if (!options->address && !*text) {
        plan->way = MEET_BY_LAUNCHER;
        plan->remedy = "Give each job a MASTER_PORT or a LIBDDP_JOB of its own.";
        return DDP_OK;
    }
    char shown[288];
    text_copy_printable(shown, sizeof shown, text);
    if (!address_parse(text, &plan->address)) {
        return status_fail(options->address ? DDP_ERROR_ARGUMENT : DDP_ERROR_SETTING,
                           "%s is \"%s\". Write it as host:port or [IPv6]:port, with a port from "
                           "1 to 65535.",
                           options->address ? "The address" : "LIBDDP_ADDRESS", shown);
    }
    plan->way = MEET_AT_ADDRESS;
    plan->ports[plan->port_count++] = plan->address.port;
    plan->remedy = "Give each job a port of its own.";
    snprintf(plan->place, sizeof plan->place, "the address %s", shown);
    return DDP_OK;
}

static ddp_status ask_launcher(const ddp_comm_options *options, const meeting *plan,
                               launch *found) {
    bool given = options->size != 0;
    if (given && (options->size == 1 || plan->way != MEET_BY_LAUNCHER)) return DDP_OK;
    ddp_status status = launcher_read(found);
    if (given) {
        /* The options win, so the variables matter only if they describe the same job. */
        if (status != DDP_OK || found->size != options->size) *found = (launch){.size = 1};
        return launcher_read_spread(found);
    }
    if (status != DDP_OK) return status;
    if (found->by || plan->way == MEET_BY_LAUNCHER) return launcher_read_spread(found);
    bool by_option = options->store || options->address;
    return status_fail(by_option ? DDP_ERROR_ARGUMENT : DDP_ERROR_SETTING,
                       "The ranks are to meet through %s%s, but no launcher says which rank this "
                       "is. Give a rank and a size, or set RANK and WORLD_SIZE.",
                       plan->place, by_option ? "" : " (LIBDDP_ADDRESS)");
}

static ddp_status identify_job(const launch *found, const settings *config, meeting *plan) {
    plan->location = meeting_fresh_number();
    /* To share a store is to be one job. The ranks learn its number there. */
    plan->self.job = plan->location;
    if (*config->generation) plan->generation = hash_text(HASH_START, config->generation);
    if (plan->way == MEET_IN_STORE) return DDP_OK;

    job_identity identity = {.hash = hash_text(HASH_START, config->job),
                             .distinctive = *config->job != '\0'};
    bool by_launcher = plan->way == MEET_BY_LAUNCHER;
    if (by_launcher || found->by) {
        ddp_status status = launcher_identify(found, config->job, by_launcher, &identity);
        if (status != DDP_OK) return status;
    }
    identity.hash = hash_number(identity.hash, plan->generation);
    plan->self.job = identity.hash;
    if (!identity.distinctive) plan->self.spawner = ancestry_spawner();
    if (!by_launcher) return DDP_OK;
    uid_t user = geteuid();
    plan->location = hash_bytes(identity.hash, &user, sizeof user);
    snprintf(plan->place, sizeof plan->place, "the socket name for %s", identity.shown);
    ddp_status status = master_find(found, plan);
    if (plan->uses_agent) {
        plan->launcher_job = identity.hash;
        plan->self.job = plan->location = meeting_fresh_number();
    }
    return status;
}

ddp_status meeting_plan(const ddp_comm_options *options, const settings *config, meeting *plan) {
    *plan = (meeting){.config = config};
    launch found = {.size = 1};
    ddp_status status = check_rank_and_size(options);
    if (status == DDP_OK) status = choose_way(options, config, plan);
    if (status == DDP_OK) status = ask_launcher(options, plan, &found);
    if (status != DDP_OK) return status;

    plan->self = options->size ? describe_self(options->rank, options->size)
                               : describe_self(found.rank, found.size);
    plan->self.algorithm = config->algorithm;
    plan->self.thresholds = hash_bytes(HASH_START, &config->thresholds, sizeof config->thresholds);
    plan->self.bucket_bytes = config->bucket_bytes;
    if (plan->self.size > LIMIT_RANKS) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "The job has %d ranks, and the limit is %d. Start fewer.",
                           plan->self.size, LIMIT_RANKS);
    }
    return plan->self.size == 1 ? DDP_OK : identify_job(&found, config, plan);
}

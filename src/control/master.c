#include "control/master.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"

/* Below the ports that Linux hands out by itself, and below those that torch's users choose. */
static const port_range default_ports = {20000, 28999};

static const char *value_of(const char *variable) {
    const char *value = getenv(variable);
    return value ? value : "";
}

bool master_first_of_list(const char *list, char *name, size_t capacity) {
    size_t length = 0;
    for (const char *at = list; *at && *at != ',';) {
        bool is_range = *at == '[';
        size_t taken = is_range ? strspn(++at, "0123456789") : strcspn(at, "[],");
        const char *end = is_range ? strchr(at, ']') : at + taken;
        if (taken == 0 || !end || length + taken >= capacity) return false;
        memcpy(name + length, at, taken);
        length += taken;
        at = end + is_range;
    }
    name[length] = '\0';
    return length > 0;
}

static ddp_status fail_malformed(const char *variable, const char *remedy) {
    char shown[64];
    text_copy_printable(shown, sizeof shown, value_of(variable));
    return status_fail(DDP_ERROR_SETTING, "%s is \"%s\". %s", variable, shown, remedy);
}

/* Leaves the host empty if no variable names it. */
static ddp_status read_host(const launch *found, address *master) {
    const char *given = value_of("MASTER_ADDR");
    const char *nodes = found->is_slurm_step ? value_of("SLURM_STEP_NODELIST") : "";
    if (*given && !address_parse_host(given, master)) {
        return fail_malformed("MASTER_ADDR",
                              "Set it to a host name or an IP address, with no port.");
    }
    /* Containers often set MASTER_ADDR to loopback, whatever job they are part of. */
    if (!*nodes || (*given && !address_is_loopback(master->host))) return DDP_OK;
    char first[sizeof master->host];
    if (master_first_of_list(nodes, first, sizeof first) && address_parse_host(first, master)) {
        return DDP_OK;
    }
    return fail_malformed("SLURM_STEP_NODELIST", "Set MASTER_ADDR to the host of rank 0.");
}

/* Every rank derives the same. Never MASTER_PORT, which torch.distributed may be about to use. */
static void derive_ports(meeting *plan, int master_port) {
    port_range range = plan->config->ports.first ? plan->config->ports : default_ports;
    int count = range.last - range.first + 1;
    int start = (int)((plan->self.job >> 16) % (uint64_t)count);
    for (int i = 0; i < count && plan->port_count < MEETING_MOST_PORTS; i++) {
        /* Wide steps, since the link between hosts fills a range from one end. */
        int step = count / MEETING_MOST_PORTS;
        int offset = step < 2 ? i : i % MEETING_MOST_PORTS * step + i / MEETING_MOST_PORTS;
        int port = range.first + (start + offset) % count;
        if (port != master_port) plan->ports[plan->port_count++] = port;
    }
}

static ddp_status use_derived_ports(meeting *plan, int master_port) {
    derive_ports(plan, master_port);
    if (plan->port_count == 0) {
        return status_fail(DDP_ERROR_SETTING, "LIBDDP_PORTS holds only MASTER_PORT, which is left "
                                              "to torch.distributed. Give a wider range.");
    }
    /* Jobs that differ only in their master can have ranks on one host. */
    plan->location = hash_text(plan->location, plan->address.host);
    text_append(plan->place, sizeof plan->place, " or, on %s, port", plan->address.host);
    for (int i = 0; i < plan->port_count; i++) {
        text_append(plan->place, sizeof plan->place, i ? ", %d" : " %d", plan->ports[i]);
    }
    if (plan->config->ports.first) {
        plan->remedy = "Give each job a MASTER_PORT or a LIBDDP_JOB of its own, and enough "
                       "LIBDDP_PORTS.";
    }
    return DDP_OK;
}

ddp_status master_find(const launch *found, meeting *plan) {
    if (found->spread == SPREAD_ONE_HOST) return DDP_OK;
    ddp_status status = read_host(found, &plan->address);
    if (status != DDP_OK) return status;
    const char *host = plan->address.host;
    if (found->spread == SPREAD_UNKNOWN && (!*host || address_is_loopback(host))) return DDP_OK;
    if (!*host) {
        return status_fail(DDP_ERROR_SETTING,
                           "This job of %d ranks spans several hosts (%s is %s), and the launcher "
                           "does not say where rank 0 is. Set LIBDDP_ADDRESS to its host:port, or "
                           "MASTER_ADDR to its host, alike on all ranks.",
                           plan->self.size, found->evidence, value_of(found->evidence));
    }
    int64_t master_port = 0;
    text_to_integer(value_of("MASTER_PORT"), 1, 65535, &master_port);
    if (!found->has_agent_store || !master_port) return use_derived_ports(plan, (int)master_port);

    plan->way = MEET_IN_STORE;
    plan->uses_agent = true;
    plan->address.port = (int)master_port;
    snprintf(plan->place, sizeof plan->place, "torchrun's store at %s, port %d", host,
             plan->address.port);
    return DDP_OK;
}

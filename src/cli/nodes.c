#include "nodes.h"

#include <stdlib.h>
#include <string.h>

#include "messages.h"

enum { NODES, NODE_RANK, ADDRESS };
enum { MOST_NODES = 16384 };

void nodes_declare(cli_option *options) {
    options[NODES] = (cli_option){"--nnodes", 0, "N",
                                  "The number of hosts, each of which runs this command.", NULL};
    options[NODE_RANK] =
        (cli_option){"--node-rank", 0, "N", "This host's number among them, from 0.", NULL};
    options[ADDRESS] =
        (cli_option){"--address", 0, "HOST:PORT", "Where node 0 listens for the others.", NULL};
}

node_choice nodes_read(const cli_option *options) {
    node_choice nodes = {0};
    const char *address = options[ADDRESS].value;
    if (!options[NODES].value) {
        if (!address && !options[NODE_RANK].value) return nodes;
        usage_error("--node-rank and --address are for several nodes. Give --nnodes too.");
    }
    nodes.count = (int)option_integer(&options[NODES], 1, MOST_NODES);
    if (options[NODE_RANK].value)
        nodes.rank = (int)option_integer(&options[NODE_RANK], 0, nodes.count - 1);
    if (nodes.count == 1) return nodes;
    if (!options[NODE_RANK].value)
        usage_error("give each node its own --node-rank, from 0 to %d.", nodes.count - 1);
    nodes.address = address ? address : getenv("LIBDDP_ADDRESS");
    if (!nodes.address || !strchr(nodes.address, ':')) {
        usage_error(
            "give all nodes the --address of node 0 with a free port, such as node0:29400.");
    }
    return nodes;
}

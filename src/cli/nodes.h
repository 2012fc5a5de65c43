/* The options --nnodes, --node-rank and --address, which come first among a command's. */
#ifndef DDP_CLI_NODES_H
#define DDP_CLI_NODES_H

#include "options.h"

enum { NODE_OPTION_COUNT = 3 };

typedef struct node_choice {
    int count; /* 0 if it is not given */
    int rank;
    const char *address; /* null unless there are several */
} node_choice;

void nodes_declare(cli_option *options);
node_choice nodes_read(const cli_option *options);

#endif

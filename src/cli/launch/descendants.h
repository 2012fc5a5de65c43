#ifndef DDP_CLI_DESCENDANTS_H
#define DDP_CLI_DESCENDANTS_H

/* Signals every living process below this one, in any session. Returns how many it reached. */
int descendants_signal(int number);

#endif

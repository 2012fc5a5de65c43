/* What one host can find out by itself about a join that failed. Both print to standard output. */
#ifndef DDP_CLI_SURROUNDINGS_H
#define DDP_CLI_SURROUNDINGS_H

/* The launcher's variables and the interfaces. */
void surroundings_describe(void);

/* Looks up rank 0's host and tries to reach it. A null address means the variables'. */
void surroundings_try_rank_0(const char *address);

#endif

/* Copies the ranks' output to ours, line by line, with "[rank] " in front. It has a thread of its
 * own, so that a reader that stalls cannot keep the job from being stopped. */
#ifndef DDP_CLI_TAGGED_OUTPUT_H
#define DDP_CLI_TAGGED_OUTPUT_H

#include <stdbool.h>

/* Lives until the process ends, because its thread may be blocked until then. */
typedef struct tagged_output tagged_output;

tagged_output *tagged_output_create(int ranks, int first_rank);

/* Gives the write ends of a local rank's standard output and error. Sets errno on failure. */
bool tagged_output_add(tagged_output *output, int rank, int write_ends[2]);

/* Call after the last fork. Complains on failure. */
bool tagged_output_start(tagged_output *output);

/* Has the thread copy what is left and end. False if that takes longer than `seconds`. */
bool tagged_output_finish(tagged_output *output, double seconds);

/* After the finish: complains if output could not be written. A closed pipe does not count. */
bool tagged_output_report_loss(const tagged_output *output);

#endif

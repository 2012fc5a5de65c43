/* Controls of the test double of NCCL, which runs on the double of the CUDA driver and moves data
 * through files. It says nothing about speed, and is as unforgiving as NCCL may be:
 *
 * - It works only in non-blocking mode, enqueues late, and ends the process if it is called again
 *   before it has been polled to success.
 * - A process's kernels run one at a time in the order of launch, so ranks that launch in different
 *   orders hang. So do calls that differ, and a send without its receive, until an abort.
 * - The first collective waits, on the host, for all ranks to connect.
 *
 *   NCCL_DOUBLE_FOLDER    where the ranks meet; the caller removes it. Default: /tmp.
 *   NCCL_DOUBLE_VERSION   what it claims to be. Default: 22809. */
#ifndef DDP_TESTS_NCCL_DOUBLE_H
#define DDP_TESTS_NCCL_DOUBLE_H

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nccl_double_census {
    int communicators, allocations, registrations; /* that are live */
    int launches, aborts, destroys;                /* so far */
    void *last_stream;
} nccl_double_census;

nccl_double_census nccl_double_count(void);

/* Every communicator reports this error from now on, and its kernels hang. */
void nccl_double_break(int result, const char *words);

/* Runs first when a communicator starts to connect, on the thread that does so. */
void nccl_double_before_init(void (*run)(void));

#ifdef __cplusplus
}
#endif

#endif

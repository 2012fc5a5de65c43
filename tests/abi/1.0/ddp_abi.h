/* libddp: distributed training through one stable C ABI.
 * SPDX-License-Identifier: Apache-2.0
 *
 * Rules that hold for the whole header:
 *
 * - A function that can fail returns ddp_status, and ddp_last_error() then has the message.
 *   Treat a status that you do not know as a failure. A handle that it was to make is then null.
 * - A struct starts with struct_size: zero the struct, then set that field to its sizeof. Zero in
 *   any other field means "the default", and null `options` mean all the defaults. Structs grow
 *   only at their end. A larger input struct is accepted if the part that this library does not
 *   know is zero; an output struct is filled up to the caller's size.
 * - A buffer's `count` is of elements, not of bytes. Times are in seconds.
 * - A pointer is borrowed until the call returns, unless its comment says otherwise.
 * - A function may be called from any thread at any time, unless its comment says otherwise. A
 *   handle may not be used during or after the call that releases it.
 * - A "collective" function must be called by every rank, in the same order on each, with matching
 *   arguments. All others are local.
 * - A failure that "poisons" a communicator stays, reaches every rank, and fails all work that is
 *   pending or comes later.
 * - Handles and memory may be released in any order.
 * - In a forked child every inherited handle gives DDP_ERROR_FORKED. Memory from the library stays
 *   readable there, and what the child writes to it stays in the child.
 */
#ifndef DDP_ABI_H
#define DDP_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---------------------------------------------------------------------------------- */

typedef int32_t ddp_status;
enum {
    DDP_OK = 0,
    DDP_PENDING = 1,            /* not finished yet; nothing is harmed */
    DDP_CANCELLED = 2,          /* a rank cancelled the step; the next one may begin */
    DDP_ERROR_ARGUMENT = 3,     /* an argument is null, unknown or out of range */
    DDP_ERROR_STATE = 4,        /* the call is out of order */
    DDP_ERROR_SETTING = 5,      /* a LIBDDP_* or launcher variable is malformed or missing */
    DDP_ERROR_UNSUPPORTED = 6,  /* a valid request that this library cannot serve */
    DDP_ERROR_RESOURCE = 7,     /* memory, descriptors or another limit ran out */
    DDP_ERROR_SYSTEM = 8,       /* the operating system or the caller's callback failed */
    DDP_ERROR_TIMEOUT = 9,      /* a rank did not arrive in time */
    DDP_ERROR_PEER_LOST = 10,   /* a rank that the operation needs has exited or left */
    DDP_ERROR_MISMATCH = 11,    /* the ranks disagree */
    DDP_ERROR_INTERRUPTED = 12, /* a rank's "interrupted" callback ended a blocking call */
    DDP_ERROR_ABORTED = 13,     /* a rank aborted, or destroyed a handle with work pending */
    DDP_ERROR_FORKED = 14,      /* the handle belongs to the parent of this process */
    DDP_ERROR_EXCLUDED = 15,    /* a shrink went on without this rank, or found no majority */
    DDP_ERROR_NOT_FINITE = 16,  /* gradients overflow although the loss scale is at its floor */
    DDP_ERROR_DEVICE = 17       /* the CUDA driver or NCCL failed */
};

/* The constant's name, such as "DDP_ERROR_TIMEOUT". Never null; lives for ever. */
const char *ddp_status_name(ddp_status status);

/* The message of the last call on this thread that returned neither DDP_OK nor DDP_PENDING.
 * Never null; valid until this thread's next call into the library. */
const char *ddp_last_error(void);

/* ---- The library ----------------------------------------------------------------------------- */

enum { DDP_VERSION_MAJOR = 1, DDP_VERSION_MINOR = 0, DDP_VERSION_PATCH = 0 };

/* The loaded library's version: major * 1000000 + minor * 1000 + patch. */
int32_t ddp_version(void);

enum {
    DDP_CAPABILITY_SHARED_MEMORY = 1,
    DDP_CAPABILITY_UCX = 2,         /* UCX is installed, for InfiniBand and RoCE */
    DDP_CAPABILITY_CUDA_KERNELS = 4 /* this library was built with them; see ddp_get_device_info */
};

/* The strings live for ever. */
typedef struct ddp_info {
    size_t struct_size;
    uint64_t capabilities;         /* DDP_CAPABILITY_* bits */
    const char *version;           /* "1.0.0" */
    const char *kernels;           /* the CPU kernels that a new communicator would use */
    const char *available_kernels; /* all that this CPU can run, separated by spaces */
    const char *transports;        /* such as "shm tcp ucx" */
} ddp_info;

/* Fails with DDP_ERROR_SETTING if a LIBDDP_* variable is malformed. */
ddp_status ddp_get_info(ddp_info *info);

/* The strings live for ever, except value, which lives until the environment changes. The value of
 * a secret is "(hidden)". */
typedef struct ddp_setting {
    size_t struct_size;
    const char *name;          /* "LIBDDP_TIMEOUT" */
    const char *value;         /* the variable's text, or null if it is not set */
    const char *default_value; /* empty if there is none */
    const char *meaning;
} ddp_setting;

/* The LIBDDP_* variables, by an index from 0. A later version may number them differently. */
int32_t ddp_setting_count(void);
ddp_status ddp_get_setting(int32_t index, ddp_setting *setting);

typedef int32_t ddp_log_level;
enum { DDP_LOG_WARNING = 1, DDP_LOG_DEBUG = 2 };

/* Runs on any thread, perhaps on several at once, and must not call the library. The message lives
 * until it returns. */
typedef void (*ddp_log_fn)(void *user, ddp_log_level level, const char *message);

/* Replaces the process's log, which by default goes to standard error; null restores that. When
 * this returns, the previous callback is not running and will not run again. `user` lives until
 * the log is next replaced. */
void ddp_set_log_callback(ddp_log_fn log, void *user);

/* ---- Element types, reductions, devices ------------------------------------------------------ */

typedef int32_t ddp_dtype;
enum {
    DDP_FLOAT32 = 1,
    DDP_FLOAT64 = 2,
    DDP_FLOAT16 = 3,
    DDP_BFLOAT16 = 4,
    DDP_INT8 = 5,
    DDP_UINT8 = 6,
    DDP_INT32 = 7,
    DDP_INT64 = 8
};

/* Bytes per element, or 0 for an unknown dtype. */
size_t ddp_dtype_size(ddp_dtype dtype);

/* Such as "float32", or null for an unknown dtype. Lives for ever. */
const char *ddp_dtype_name(ddp_dtype dtype);

/* Values are combined in rank order, so every rank and every run gets the same bits. 16-bit floats
 * are combined in float32 and rounded once. A NaN wins in DDP_MIN and DDP_MAX. Integer sums and
 * products wrap; an integer average is the exact one, rounded towards zero.
 *
 * Across hosts, floats may be combined in another order, which depends only on the call, the ranks'
 * hosts and the settings, and 16-bit ones may be rounded again, for each host's part and, among
 * many hosts, for each group's. */
typedef int32_t ddp_op;
enum {
    DDP_SUM = 1,
    DDP_AVG = 2,
    DDP_PROD = 3,
    DDP_MIN = 4,
    DDP_MAX = 5,
    /* For integers only. The logical ones take any value but 0 as true, and give 0 or 1. */
    DDP_BIT_AND = 6,
    DDP_BIT_OR = 7,
    DDP_BIT_XOR = 8,
    DDP_LOGICAL_AND = 9,
    DDP_LOGICAL_OR = 10,
    DDP_LOGICAL_XOR = 11
};

/* Where memory lies. Any other value gives DDP_ERROR_UNSUPPORTED.
 *
 * A CUDA device is named by its index among the visible ones, and used through its primary context,
 * as the CUDA runtime does. A stream is a CUstream or cudaStream_t of that device; null is the
 * legacy default stream. A stream that is capturing a graph is refused. */
typedef int32_t ddp_device_type;
enum { DDP_DEVICE_HOST = 0, DDP_DEVICE_CUDA = 1 };

/* Each string says what was found, or why nothing was, and lives for ever. */
typedef struct ddp_device_info {
    size_t struct_size;
    int32_t device_count;      /* 0 without a usable driver */
    int32_t driver_version;    /* such as 13000 for CUDA 13.0, or 0 */
    int32_t transport_version; /* of NCCL, such as 22809 for 2.28.9, or 0 */
    int32_t has_kernels;       /* 1 if this library has kernels that the driver can load */
    const char *driver, *transport, *kernels;
} ddp_device_info;

/* For DDP_DEVICE_CUDA. Loads and initialises the driver and loads NCCL, but creates no context.
 * That either is missing is no failure. */
ddp_status ddp_get_device_info(ddp_device_type device_type, ddp_device_info *info);

/* ---- Communicators --------------------------------------------------------------------------- */

typedef struct ddp_comm ddp_comm;

/* A key-value store that all ranks can reach. Its functions run on the thread that calls
 * ddp_comm_create and only during that call. A failure is any status but those named here. */
typedef struct ddp_store {
    size_t struct_size;
    void *user;
    /* Stores or overwrites a value and returns DDP_OK. */
    ddp_status (*set)(void *user, const char *key, const void *value, size_t bytes);
    /* Does not wait. Returns DDP_PENDING if the key is absent. Otherwise copies at most capacity
     * bytes, sets *bytes to the value's whole length and returns DDP_OK. */
    ddp_status (*get)(void *user, const char *key, void *value, size_t capacity, size_t *bytes);
} ddp_store;

/* Polled about 20 times a second by a thread that waits in the library, with no lock held. Nonzero
 * ends the wait: ddp_work_wait returns DDP_PENDING, and any other blocking call fails with
 * DDP_ERROR_INTERRUPTED, which poisons the communicator. Must not call the library. */
typedef int32_t (*ddp_interrupted_fn)(void *user);

enum { DDP_COMM_SET_RANK = 1 };

/* Give rank and size together, or neither to take them from the launcher; rank 0 needs
 * DDP_COMM_SET_RANK. The ranks meet through the store if there is one, else at the address, else at
 * LIBDDP_ADDRESS, else where the launcher says. */
typedef struct ddp_comm_options {
    size_t struct_size;
    uint64_t set; /* DDP_COMM_SET_* bits: the fields in which zero is meant as zero */
    int32_t rank;
    int32_t size;
    const char *address; /* "host:port" or "[IPv6]:port"; rank 0 listens there during create */
    const ddp_store *store;
    double timeout_seconds; /* how long a wait may see no progress; default LIBDDP_TIMEOUT */
    ddp_interrupted_fn interrupted;
    void *interrupted_user; /* lives until the communicator and its work handles are released */
    const char *token;      /* a secret that all ranks must have; default LIBDDP_TOKEN */
} ddp_comm_options;

/* Collective; blocks. Null options ask the launcher (torchrun, srun, mpirun, `ddp run`); with no
 * launcher the communicator has one rank. A process may hold several, created in one order on all
 * ranks. Each is the "origin" of all that are derived from it. */
ddp_status ddp_comm_create(const ddp_comm_options *options, ddp_comm **comm);

enum { DDP_NO_COLOUR = -1 };

/* Collective; blocks. Ranks that give the same colour, 0 or more, get one new communicator, in
 * which they are ordered by key and then by their rank here. DDP_NO_COLOUR gives null.
 *
 * A derived communicator shares its origin's threads, connections and memory, and takes its
 * settings. It has its own order, fails on its own, and may outlive the one that it came from. */
ddp_status ddp_comm_split(ddp_comm *comm, int32_t colour, int32_t key, ddp_comm **derived);

/* Derives a communicator whose rank i is ranks[i] here. Blocks. Only those ranks call it, each with
 * the same list; it takes no place in the order of `comm`. Calls with equal lists pair up in the
 * order in which each rank makes them. */
ddp_status ddp_comm_subset(ddp_comm *comm, const int32_t *ranks, int32_t count, ddp_comm **derived);

/* Waits for no other rank, except to finish the work on a device for which a stream waits. Other
 * work that is still pending fails with DDP_ERROR_ABORTED. On return no buffer is in use and,
 * unless this is called from a callback, all callbacks have run. Other ranks get an error only from
 * operations that this rank has not completed. Null is accepted. */
ddp_status ddp_comm_destroy(ddp_comm *comm);

/* Collective; blocks. Gives the communicator this rank's device, of which it has at most one, and
 * connects the devices. The first collective or commit on a device does this by itself. Until then,
 * sends and receives on a device are staged through the host. Does nothing the second time. */
ddp_status ddp_comm_attach_device(ddp_comm *comm, ddp_device_type device_type,
                                  int32_t device_index);

/* How the ranks' devices are connected: "nccl", "staged" through the host, or "" before they are
 * attached and for null. Lives for ever. */
const char *ddp_comm_device_transport(const ddp_comm *comm);

/* Blocks until the device has finished all that this rank has submitted to the communicator, and
 * gives the communicator's failure if there is one. */
ddp_status ddp_comm_synchronize(ddp_comm *comm);

/* Both return -1 for null. */
int32_t ddp_comm_rank(const ddp_comm *comm);
int32_t ddp_comm_size(const ddp_comm *comm);

/* The host of a rank, or -1 for null or a rank out of range. Hosts are numbered from 0 in the order
 * of their first ranks. Ranks are on one host if they share memory. */
int32_t ddp_comm_host(const ddp_comm *comm, int32_t rank);

/* What a rank is numbered in the communicator's origin, or -1 as above. */
int32_t ddp_comm_job_rank(const ddp_comm *comm, int32_t rank);

/* For bindings: stands in for a collective call whose arguments the binding itself rejected, so
 * that the other ranks get the reason and do not pair with this rank's next call. Does not wait. */
ddp_status ddp_comm_refuse(ddp_comm *comm, const char *reason);

/* ---- Failure, recovery and stopping ---------------------------------------------------------- */

/* Poisons the communicator: pending and later work fails on every rank, with DDP_ERROR_ABORTED and
 * the reason, which may be null. */
ddp_status ddp_comm_abort(ddp_comm *comm, const char *reason);

/* The strings live as long as the communicator. */
typedef struct ddp_failure {
    size_t struct_size;
    ddp_status status;     /* DDP_OK while nothing has failed */
    int32_t rank;          /* the rank that caused it, or -1 */
    uint64_t number;       /* of the operation, counted from 1; 0 if none was running */
    const char *operation; /* such as "allreduce"; empty if none was running */
    const char *message;
} ddp_failure;

/* The first error poisons a communicator and stays. This reports it. */
ddp_status ddp_comm_failure(ddp_comm *comm, ddp_failure *report);

/* Derives a communicator from the ranks that call this, in their old order. Blocks. It poisons
 * `comm`, which has usually failed already, can be shrunk only once, and must still be destroyed.
 *
 * Ranks that are alive are awaited for timeout_seconds, or the communicator's timeout if that is 0.
 * Those that go on must be a majority of the ranks that are not known to have exited, and all get
 * the same communicator. Any other rank gets DDP_ERROR_EXCLUDED, so a job never splits in two.
 *
 * `progress` is this rank's, such as its number of updates. `*furthest`, if not null, is the first
 * new rank with the most: broadcast the training state from there. */
ddp_status ddp_comm_shrink(ddp_comm *comm, int64_t progress, double timeout_seconds,
                           ddp_comm **shrunk, int32_t *furthest);

/* Asks all ranks to stop. They learn of it together, once: from the result of the next step, or
 * from ddp_comm_should_stop. A signal handler may call this. Null is accepted. */
void ddp_comm_request_stop(ddp_comm *comm);

/* Collective; blocks. Sets *requester to the first rank that has asked to stop, or to -1. */
ddp_status ddp_comm_should_stop(ddp_comm *comm, int32_t *requester);

/* ---- What a rank has done -------------------------------------------------------------------- */

/* Totals for this rank since the communicator was created, its bucket sets included. */
typedef struct ddp_counters {
    size_t struct_size;
    uint64_t operations;    /* completed */
    uint64_t bytes_read;    /* by collectives, from any rank's buffers and staging memory */
    uint64_t bytes_written; /* likewise */
    /* To and from other hosts, with libddp's headers. All communicators of one origin count. */
    uint64_t network_bytes_sent;
    uint64_t network_bytes_received;
    /* The time in which operations were running: while a caller waited, and while none did. */
    double seconds_waiting;
    double seconds_overlapped;
    double seconds_for_slowest; /* how much longer this rank has waited than the slowest has */
    int32_t slowest_rank;       /* the one that had waited least, as of a recent collective */
    int32_t running;            /* operations that have started and not ended */
} ddp_counters;

ddp_status ddp_comm_counters(ddp_comm *comm, ddp_counters *counters);

typedef struct ddp_operation {
    size_t struct_size;
    const char *name;    /* such as "allreduce"; lives for ever */
    uint64_t number;     /* in its communicator or bucket set, from 1; 0 for a send or a receive */
    uint64_t bucket_set; /* counted from 1 in its communicator, or 0 */
    uint64_t count;
    double start;      /* seconds since 1970 */
    double seconds;    /* so far, if it is running */
    ddp_status status; /* DDP_PENDING while it is running */
    ddp_dtype dtype;   /* 0 if it has none; likewise op */
    ddp_op op;
    int32_t peer;         /* the root, or the other end of a message; else -1 */
    int32_t tag;          /* of a message; else -1 */
    int32_t communicator; /* 0 for the origin; this rank counts its derived ones from 1 */
    char label[64];       /* the caller's, or what the library's own operation is for */
} ddp_operation;

/* Copies this rank's last operations, oldest first, from all communicators of the same origin. Set
 * struct_size in the first element. *count gets how many were copied, or with a capacity of 0 how
 * many are kept: LIBDDP_HISTORY at most. Another thread may call this while one is stuck. */
ddp_status ddp_comm_history(ddp_comm *comm, ddp_operation *operations, size_t capacity,
                            size_t *count);

/* Writes the same operations to a JSON file that Perfetto opens. */
ddp_status ddp_comm_write_timeline(ddp_comm *comm, const char *path);

/* ---- Memory ---------------------------------------------------------------------------------- */

typedef struct ddp_mem_options {
    size_t struct_size;
    ddp_device_type device_type;
    int32_t device_index;
} ddp_mem_options;

/* Zeroed, page-aligned memory that the communicator's collectives reduce where it lies, without a
 * copy. It lives until ddp_mem_free, also after the communicator is destroyed. Null options mean
 * host memory. A device's memory is aligned to 256 bytes. */
ddp_status ddp_mem_alloc(ddp_comm *comm, size_t bytes, const ddp_mem_options *options, void **data);

/* Takes a pointer that ddp_mem_alloc returned, or null. No pending operation may be using it. */
ddp_status ddp_mem_free(void *data);

/* ---- Work handles ---------------------------------------------------------------------------- */

typedef struct ddp_work ddp_work;

/* DDP_PENDING, or the operation's status. Does not wait. */
ddp_status ddp_work_test(ddp_work *work);

/* Helps the operation along until it completes and returns its status, or DDP_PENDING once
 * timeout_seconds have passed. Here 0 is no time at all, and a negative time leaves only the
 * operation's own deadline. */
ddp_status ddp_work_wait(ddp_work *work, double timeout_seconds);

/* Makes a stream wait for work on a device, and so lets the host go on; a failure then comes from
 * a later call. For work that is staged, or on the host, this is ddp_work_wait with no limit. */
ddp_status ddp_work_wait_on_stream(ddp_work *work, void *stream);

/* Runs on the communicator's callback thread, one callback at a time, with no lock held. It may
 * submit work, wait, and release handles. After a failure ddp_last_error() has the message. */
typedef void (*ddp_work_fn)(void *user, ddp_status status);

/* Has the callback run exactly once, after the work completes, even if the handle is released
 * first; `user` lives until then. Each handle takes one callback. Once the communicator is
 * destroyed, the callback runs within this call. */
ddp_status ddp_work_on_complete(ddp_work *work, ddp_work_fn on_complete, void *user);

/* Frees the handle. The operation goes on, and still needs its buffers. Null is accepted. */
ddp_status ddp_work_release(ddp_work *work);

/* ---- Collectives -----------------------------------------------------------------------------
 *
 * A communicator runs collectives in the order of submission. With a null `work` the call blocks;
 * otherwise it sets *work to a handle that the caller releases (null on failure). Buffers may have
 * any alignment, may be null if count is 0, and belong to the library until the operation
 * completes. The options, and arrays of counts and offsets, are copied. After a failure the
 * contents of the output are undefined.
 *
 * A call that is refused for its arguments still takes its place in the order. If every rank is
 * refused there, the communicator lives on; otherwise all get DDP_ERROR_MISMATCH.
 *
 * On a device, buffers are aligned to their elements, and an operation starts after what its stream
 * holds. With a null `work` it then takes a place in that stream, the call returns at once, and a
 * failure comes from a later call. Otherwise it runs on the communicator's own stream, and
 * completes when the device has finished it. All ranks must call the operations on a device in one
 * order, even those of several communicators. NCCL gives all ranks the same bits, but has its own
 * order, rounding and handling of NaN. */

typedef struct ddp_group ddp_group;
typedef struct ddp_scaler ddp_scaler;

/* As ddp_statistics, in a device's memory, where the host need not wait for it. It never grows, and
 * so has no struct_size. */
typedef struct ddp_device_statistics {
    double sum_of_squares, max_abs;
    float not_finite; /* 0 or 1, as fused optimizers take it */
    int32_t tensor;
} ddp_device_statistics;

typedef struct ddp_call_options {
    size_t struct_size;
    ddp_device_type device_type;
    int32_t device_index;
    void *stream;           /* null for host memory */
    double timeout_seconds; /* default: the communicator's; infinity awaits any rank that lives */
    const char *label;      /* must be equal on all ranks; errors show its first 63 bytes */
    ddp_group *group;       /* adds the call to this group and returns; `work` must be null */
    /* Only for the ddp_tensors functions: */
    ddp_device_statistics *device_statistics; /* on a device: gets the statistics, or gives them */
    const ddp_scaler *unscale;                /* the factor is divided by this scaler's scale */
} ddp_call_options;

/* Collective. Every rank's `out` gets the reduction of all ranks' `in`. In place: in == out.
 * Any other overlap is refused. */
ddp_status ddp_allreduce(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         ddp_op op, const ddp_call_options *options, ddp_work **work);

/* Collective. Every rank's `out` gets the root's `in`, which other ranks may leave null. In place:
 * in == out. Any other overlap on the root is refused. */
ddp_status ddp_broadcast(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         int32_t root, const ddp_call_options *options, ddp_work **work);

/* Collective. Every rank's `out` gets count elements from each rank, in rank order. In place: `in`
 * is element rank * count of `out`. Any other overlap is refused. */
ddp_status ddp_allgather(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         const ddp_call_options *options, ddp_work **work);

/* Collective. The root's `out` gets the reduction of all ranks' `in`; other ranks may leave `out`
 * null. In place: in == out. */
ddp_status ddp_reduce(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                      ddp_op op, int32_t root, const ddp_call_options *options, ddp_work **work);

/* Collective. `in` has count elements for each rank, and rank r's `out` gets the reduction of those
 * for r. In place: `out` is element rank * count of `in`, whose other elements stay as they are. */
ddp_status ddp_reduce_scatter(ddp_comm *comm, const void *in, void *out, size_t count,
                              ddp_dtype dtype, ddp_op op, const ddp_call_options *options,
                              ddp_work **work);

/* Collective. The root's `out` gets count elements from each rank; other ranks may leave `out`
 * null. In place: the root's `in` is element root * count of `out`. */
ddp_status ddp_gather(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                      int32_t root, const ddp_call_options *options, ddp_work **work);

/* Collective. The root's `in` has count elements for each rank; other ranks may leave `in` null. In
 * place: the root's `out` is element root * count of `in`. */
ddp_status ddp_scatter(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                       int32_t root, const ddp_call_options *options, ddp_work **work);

/* Collective. `in` has count elements for each rank, and `out` gets count from each. They may not
 * overlap. */
ddp_status ddp_alltoall(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                        const ddp_call_options *options, ddp_work **work);

/* Collective. Completes once every rank has submitted it. */
ddp_status ddp_barrier(ddp_comm *comm, const ddp_call_options *options, ddp_work **work);

/* ---- Collectives with a count for each rank ---------------------------------------------------
 *
 * Each is collective, and works as the function without the "v" does, in place too. A buffer that
 * holds a block for each rank is described by two arrays, with an entry for each rank, in elements.
 * Null offsets mean that the blocks follow each other in rank order. Blocks of `out` may not
 * overlap, and what lies between them is left alone. If a rank expects another count than it is
 * sent, the communicator fails with DDP_ERROR_MISMATCH. */

/* All ranks give the same counts; `in` has counts[rank] elements. */
ddp_status ddp_allgatherv(ddp_comm *comm, const void *in, void *out, const size_t *counts,
                          const size_t *offsets, ddp_dtype dtype, const ddp_call_options *options,
                          ddp_work **work);

/* All ranks give the same counts; `out` gets counts[rank] elements. */
ddp_status ddp_reduce_scatterv(ddp_comm *comm, const void *in, const size_t *counts,
                               const size_t *offsets, void *out, ddp_dtype dtype, ddp_op op,
                               const ddp_call_options *options, ddp_work **work);

/* Only the root needs `out` and its arrays. */
ddp_status ddp_gatherv(ddp_comm *comm, const void *in, size_t in_count, void *out,
                       const size_t *out_counts, const size_t *out_offsets, ddp_dtype dtype,
                       int32_t root, const ddp_call_options *options, ddp_work **work);

/* Only the root needs `in` and its arrays. */
ddp_status ddp_scatterv(ddp_comm *comm, const void *in, const size_t *in_counts,
                        const size_t *in_offsets, void *out, size_t out_count, ddp_dtype dtype,
                        int32_t root, const ddp_call_options *options, ddp_work **work);

ddp_status ddp_alltoallv(ddp_comm *comm, const void *in, const size_t *in_counts,
                         const size_t *in_offsets, void *out, const size_t *out_counts,
                         const size_t *out_offsets, ddp_dtype dtype,
                         const ddp_call_options *options, ddp_work **work);

/* ---- Sends and receives ----------------------------------------------------------------------
 *
 * These progress independently of the collectives and of each other. A receive takes the oldest
 * message that fits its rank and tag, and a message goes to the oldest receive that it fits. A send
 * may wait for its receive, so a blocking exchange needs a group. A rank may send to itself.
 *
 * `work`, the options and the buffers are as for collectives, and a failure poisons the
 * communicator. A call that is refused for its arguments has no effect.
 *
 * NCCL carries a device's messages with tag 0. These run in order with the collectives, so an
 * exchange needs a group, and their receives need a rank and the exact count. Other tags are staged
 * through the host. A receive with DDP_ANY_TAG is refused. */

enum { DDP_ANY_RANK = -1, DDP_ANY_TAG = -1 };

/* The tag is 0 or more. */
ddp_status ddp_send(ddp_comm *comm, const void *in, size_t count, ddp_dtype dtype, int32_t to,
                    int32_t tag, const ddp_call_options *options, ddp_work **work);

/* What a receive got: its sender, its tag and its number of elements. */
typedef struct ddp_message {
    size_t struct_size;
    int32_t rank;
    int32_t tag;
    size_t count;
} ddp_message;

/* `from` may be DDP_ANY_RANK, and `tag` DDP_ANY_TAG. The message must have this dtype, label and
 * count, or the communicator fails with DDP_ERROR_MISMATCH. If `message` is not null, fewer
 * elements are accepted too; it is filled in on success, and belongs to the library until
 * completion. */
ddp_status ddp_recv(ddp_comm *comm, void *out, size_t count, ddp_dtype dtype, int32_t from,
                    int32_t tag, ddp_message *message, const ddp_call_options *options,
                    ddp_work **work);

/* ---- Groups ----------------------------------------------------------------------------------
 *
 * A group collects calls, which name it in their options, and submits them as one piece of work.
 * Its sends and receives all start at once, so their order cannot deadlock. Its small collectives
 * travel as one where they have the same kind, dtype, op and root. No call may use a buffer that
 * another one of the group writes, and all have the same device and stream. One thread at a time
 * may use a group. */

ddp_status ddp_group_create(ddp_comm *comm, ddp_group **group);

/* Submits the calls and leaves the group empty. If there are collectives among them this is
 * collective, and all ranks' groups have the same ones in the same order. If a call was refused
 * when it was added, so is this one, and nothing is submitted. */
ddp_status ddp_group_submit(ddp_group *group, ddp_work **work);

/* Drops the calls that were not submitted; submitted ones go on. Null is accepted. */
ddp_status ddp_group_destroy(ddp_group *group);

/* ---- Gradient buckets ------------------------------------------------------------------------
 *
 * Once: create, declare each tensor, commit. Then for each step: begin, ready for each gradient as
 * it is produced, and finish or cancel. A bucket is reduced in the background as soon as its
 * tensors are ready, on a channel of its own, so other collectives may run in mid-step.
 *
 * Only ddp_buckets_ready may be called on one set from several threads at once. `work` is as for
 * collectives: with null the call blocks. An `index` is a tensor's, unless it is said otherwise.
 *
 * A set on a device does not wait for it. A gradient is ready, and a step has completed, for what
 * comes later in the set's stream. Only hooks, results and statistics make the host wait. */

typedef struct ddp_buckets ddp_buckets;

/* Runs when a bucket holds its result, on the callback thread, under the rules of ddp_work_fn. The
 * step completes after its hooks have returned, so a hook must not wait for it or destroy the set.
 */
typedef void (*ddp_bucket_fn)(void *user, int32_t bucket);

/* A place in a committed set's memory. It starts zeroed, never moves, and lives until the set is
 * destroyed. */
typedef struct ddp_region {
    size_t struct_size;
    void *data; /* aligned to 64 bytes */
    size_t count;
    ddp_dtype dtype;
    int32_t bucket;
    void *stream; /* for a ddp_reduce_fn on a device: where it finds the bucket, and leaves it */
} ddp_region;

/* Takes the place of the library's reduction. The bucket holds this rank's term of the sum that
 * ddp_buckets_begin describes; the function leaves the sum there, with the same bits on all ranks.
 * Any status but DDP_OK poisons the set's communicator.
 *
 * It runs on a thread of the set's own, with no lock held, for the same buckets in the same order
 * on every rank. It may block and communicate, but not through the set or its communicator. */
typedef ddp_status (*ddp_reduce_fn)(void *user, const ddp_region *bucket);

/* Who sums the gradients, and who updates the parameters: see "Sets that hold parameters". */
typedef int32_t ddp_strategy;
enum {
    DDP_STRATEGY_ALLREDUCE = 0,
    DDP_STRATEGY_SHARDED = 1,           /* ZeRO stage 1: each rank updates its share */
    DDP_STRATEGY_SHARDED_GRADIENTS = 2, /* stage 2: and keeps only its share of the gradients */
    DDP_STRATEGY_PARAMETER_SERVER = 3,  /* servers sum and update */
    DDP_STRATEGY_BYTEPS = 4             /* servers sum; otherwise as DDP_STRATEGY_ALLREDUCE */
};

/* All ranks give the same bucket_bytes, compression, error_feedback, device_type, strategy,
 * staleness and shared_servers, and all or none a `reduce`. */
typedef struct ddp_buckets_options {
    size_t struct_size;
    size_t bucket_bytes; /* a bucket's size, unless one tensor is larger; LIBDDP_BUCKET_BYTES */
    ddp_bucket_fn on_bucket;
    void *on_bucket_user; /* lives until the set is destroyed */
    /* DDP_BFLOAT16 or DDP_FLOAT16: float32 buckets travel between hosts in that type, float16 still
     * multiplied by the loss scale, and are summed in float32. No effect on one host. Between
     * devices they always do, and NCCL sums them in that type. */
    ddp_dtype compression;
    int32_t error_feedback; /* 1: what compression rounds away is added to the next step */
    ddp_reduce_fn reduce;   /* excludes compression */
    void *reduce_user;      /* lives until the set is destroyed */
    /* The communicator that `reduce` uses, if any. It is aborted when a step fails, so that no rank
     * is left waiting there. */
    ddp_comm *reduce_comm;
    ddp_device_type device_type; /* of the buckets, and of every tensor */
    int32_t device_index;
    ddp_strategy strategy; /* any but the default excludes `reduce` */
    /* For a parameter server: by how many updates a worker may be ahead of the slowest. 0 is
     * synchronous training, and -1 sets no bound. */
    int32_t staleness;
    /* For the strategies with servers. The dedicated ones' addresses, with commas between; default
     * LIBDDP_SERVERS. The set uses those that any rank names. */
    const char *servers;
    /* How many ranks, from 0 on, run a parameter server too, or -1 for none. The default is
     * LIBDDP_SHARED_SERVERS, and else all ranks if there is no dedicated server. In BytePS each
     * host runs one while hosts outnumber dedicated servers, unless this says none. */
    int64_t shared_servers;
} ddp_buckets_options;

ddp_status ddp_buckets_create(ddp_comm *comm, const ddp_buckets_options *options,
                              ddp_buckets **buckets);

/* Frees the set and its memory. Between begin and the step's completion it aborts the
 * communicator. Null is accepted. */
ddp_status ddp_buckets_destroy(ddp_buckets *buckets);

/* For ddp_buckets_declare, which copies the name. In a list for any other function, `data` is where
 * the values lie, and may be null only if there are none. */
typedef struct ddp_tensor {
    size_t struct_size;
    const char *name; /* for messages and for comparing the ranks' models; may be null */
    size_t count;
    ddp_dtype dtype; /* a floating-point type, except for ddp_check_replicas */
    ddp_device_type device_type;
    /* Null: the gradient lives in the bucket, which is the fastest. Otherwise this registers the
     * caller's own memory, which must outlive the set's steps: ready copies it into the bucket,
     * and the result is copied back. */
    void *data;
} ddp_tensor;

/* Adds a tensor, best in the order of the forward pass. Indices count from 0; `index` may be null.
 */
ddp_status ddp_buckets_declare(ddp_buckets *buckets, const ddp_tensor *tensor, int32_t *index);

/* Collective; blocks. Checks that all ranks declared the same, and allocates the buckets. */
ddp_status ddp_buckets_commit(ddp_buckets *buckets);

/* The number of buckets, or -1 for a set that is null or not committed. */
int32_t ddp_buckets_count(const ddp_buckets *buckets);

/* Where a tensor's gradient lies in its bucket. */
ddp_status ddp_buckets_gradient(const ddp_buckets *buckets, int32_t index, ddp_region *region);

/* The whole bucket of that index, with the zeros that pad its tensors. */
ddp_status ddp_buckets_bucket(const ddp_buckets *buckets, int32_t index, ddp_region *region);

/* With error feedback, between steps: what this rank will add to a tensor's next gradient, which
 * the caller may save and restore. It differs between the ranks, and is empty if the tensor is not
 * compressed. A step that is cancelled or not finite leaves its values as they were. Unlike other
 * regions it is aligned only to 32 bytes, and valid only until the next begin. */
ddp_status ddp_buckets_residual(const ddp_buckets *buckets, int32_t index, ddp_region *region);

/* Says where the parameter of a declared tensor lies, or with null that it is not watched any more.
 * Each begin hashes a few kilobytes of the next parameter in turn, which must be readable then. If
 * the ranks' differ, the step fails with DDP_ERROR_MISMATCH, which poisons the communicator. */
ddp_status ddp_buckets_watch(ddp_buckets *buckets, int32_t index, const void *parameter,
                             size_t bytes);

/* The only tensor whose parameter the next begin may read, or -1. A caller whose parameters move
 * need watch only that one anew. */
int32_t ddp_buckets_next_watched(const ddp_buckets *buckets);

/* Sets the stream of a set on a device, at first the default one. May be called in mid-step, and
 * the old stream's gradients are still awaited; not while another thread uses the set. */
ddp_status ddp_buckets_set_stream(ddp_buckets *buckets, void *stream);

/* Opens a step, once the previous one has completed. With B a rank's gradient, the result is
 *
 *     sum(multiplier * B) / (loss_scale * sum(weight))     summed over the ranks.
 *
 * For one batch with a mean loss, weight and multiplier are both its number of samples or tokens.
 * For micro-batches, B is the sum of each one's weight times its gradient, the weight is their
 * total, and the multiplier is 1.
 * A rank of weight 0 is left out, whatever its buckets hold, and still gets the result. The loss
 * scale is 1 if unused, and equal on the ranks that count. Float16 tensors are not divided by it.
 */
ddp_status ddp_buckets_begin(ddp_buckets *buckets, double weight, double multiplier,
                             double loss_scale);

/* The same with a scaler's scale. If both the scaler and the set are on a device the scale stays
 * there, and the ranks' scales are not compared. */
ddp_status ddp_buckets_begin_with_scaler(ddp_buckets *buckets, double weight, double multiplier,
                                         const ddp_scaler *scaler);

/* Says that a gradient is final, at most once in a step. The caller must not touch it again until
 * its bucket's hook runs or the step completes. */
ddp_status ddp_buckets_ready(ddp_buckets *buckets, int32_t index);

/* Collective. Counts tensors that are not ready as zero, and reduces what is left. Completes with
 * DDP_CANCELLED if any rank cancelled; the gradients are then undefined. */
ddp_status ddp_buckets_finish(ddp_buckets *buckets, ddp_work **work);

/* Collective, in place of finish: drops the step on every rank, and completes with DDP_OK here. */
ddp_status ddp_buckets_cancel(ddp_buckets *buckets, ddp_work **work);

/* The same on every rank. The statistics are of the stored result, with float16 values counted as
 * if divided by the loss scale. */
typedef struct ddp_step_result {
    size_t struct_size;
    uint64_t step; /* counted from 1, cancelled steps included */
    double total_weight;
    double sum_of_squares; /* infinity if not_finite */
    double max_abs;        /* infinity if not_finite */
    int32_t not_finite;    /* 1 if any value is infinite or NaN */
    int32_t unused_count;
    const int32_t *unused; /* ascending indices of the tensors that no rank of weight above 0 marked
                              ready; lives until the next begin, or the set's end */
    int32_t should_stop;   /* 1 if a rank has called ddp_comm_request_stop */
    int32_t stop_rank;     /* the first that has, or -1 */
} ddp_step_result;

/* Describes the last step, if it completed and was not cancelled, until the next begin. */
ddp_status ddp_buckets_result(ddp_buckets *buckets, ddp_step_result *result);

/* The same, but never waits for a device: there sum_of_squares and max_abs are NaN, and not_finite
 * is -1. */
ddp_status ddp_buckets_peek(ddp_buckets *buckets, ddp_step_result *result);

/* Collective; blocks. Compares every byte of the tensors' `data`, of any dtype, between the ranks,
 * by hash. If one differs, all ranks get DDP_ERROR_MISMATCH, which names the first such tensor and
 * a rank, and the communicator lives on. All elements have the struct_size of the first. It waits
 * for every stream of a tensor's device. */
ddp_status ddp_check_replicas(ddp_comm *comm, const ddp_tensor *tensors, size_t count);

/* ---- Statistics, casts and clipping ----------------------------------------------------------
 *
 * The ddp_tensors functions are local, and make one pass over the `data` of floating-point tensors.
 * All elements of a list have the struct_size of the first. Of the options they take the device and
 * the stream. Arithmetic is in float32, or float64 for float64, and rounds to nearest even; every
 * NaN is stored as the positive quiet one. A call that is refused changes nothing.
 *
 * On a device the pass takes a place in the stream, and the host waits only for `statistics`. */

/* Of values as they are stored. Squares are summed in float64. A caller that fills one in itself
 * sets `tensor` and `rank` too, since here 0 names the first. */
typedef struct ddp_statistics {
    size_t struct_size;
    double sum_of_squares; /* infinity if not_finite */
    double max_abs;        /* infinity if not_finite */
    int64_t not_finite;    /* 1 if any value is infinite or NaN; the rest then says where */
    int32_t tensor;        /* the first with such a value, or -1 */
    int32_t rank;          /* that it came from, or -1 if that is not known */
    char name[128];        /* the tensor's, cut to fit */
} ddp_statistics;

/* Multiplies the tensors in place; a factor of 1 only reads them. `statistics`, of the result, may
 * be null. With 1 / loss scale, this unscales, checks and takes the norm at once. */
ddp_status ddp_tensors_scale(const ddp_tensor *tensors, size_t count, double factor,
                             ddp_statistics *statistics, const ddp_call_options *options);

/* out[i] = factor * in[i], as to and from master weights. The two have equal counts and do not
 * overlap. Their dtypes may differ among float32, float16 and bfloat16. */
ddp_status ddp_tensors_copy(const ddp_tensor *in, const ddp_tensor *out, size_t count,
                            double factor, ddp_statistics *statistics,
                            const ddp_call_options *options);

/* out[i] += factor * in[i], as to accumulate a micro-batch by its weight; otherwise as copy. */
ddp_status ddp_tensors_add(const ddp_tensor *in, const ddp_tensor *out, size_t count, double factor,
                           ddp_statistics *statistics, const ddp_call_options *options);

/* By a norm, all values are multiplied by limit / (norm + 1e-6) if that is under 1. By value, each
 * is kept within the limit and its negative. */
typedef int32_t ddp_clip;
enum { DDP_CLIP_NORM_2 = 1, DDP_CLIP_NORM_INFINITY = 2, DDP_CLIP_VALUE = 3 };

/* Clips by the given statistics, which may cover more than these tensors. The limit is 0 or more.
 * Touches nothing if they are within it, or if they are not finite: that step is to be skipped.
 * Null statistics mean the options' device_statistics. */
ddp_status ddp_tensors_clip(const ddp_tensor *tensors, size_t count, ddp_clip kind, double limit,
                            const ddp_statistics *statistics, const ddp_call_options *options);

/* The statistics of ddp_buckets_result, or what ddp_buckets_clip has made of them; the same on all
 * ranks. The rank is known if the set's step before was not finite either, since each rank then
 * looks at its gradients before they are reduced. */
ddp_status ddp_buckets_statistics(ddp_buckets *buckets, ddp_statistics *statistics);

/* Where a committed set on a device keeps them, for what follows a step or ddp_buckets_clip in its
 * stream. The place lives as long as the set, names no tensor, and is not finite after a failure.
 */
ddp_status ddp_buckets_device_statistics(ddp_buckets *buckets, ddp_device_statistics **statistics);

/* As ddp_tensors_clip, for the last step's result, with float16 values counted as if divided by the
 * loss scale. Local. Null statistics mean the set's own. */
ddp_status ddp_buckets_clip(ddp_buckets *buckets, ddp_clip kind, double limit,
                            const ddp_statistics *statistics);

/* Collective; blocks. For ranks that hold different tensors, such as shards: replaces each rank's
 * statistics with those of all together, so that all clip and skip alike. */
ddp_status ddp_combine_statistics(ddp_comm *comm, ddp_statistics *statistics);

/* ---- Sets that hold parameters ---------------------------------------------------------------
 *
 * A set with a sharded strategy or a parameter server also holds the parameters, and the
 * optimizer's state is spread over the ranks or servers. After commit, every rank writes the same
 * parameters to their places. A step is begin, ready and finish as ever; then, unless it is to be
 * skipped, ddp_buckets_clip if wanted, and ddp_buckets_update.
 *
 * Finish gives the result and statistics of the whole gradient, but leaves a rank only its share of
 * it: see ddp_buckets_shard. Such a set has no hook, and its tensors' `data` is only read. Once it
 * is clipped by value its sum of squares is NaN. On a device, a set can be DDP_STRATEGY_SHARDED
 * with the caller's own optimizer, and an update takes a place in its stream. */

/* Where a tensor's parameter lies. It has the gradient's count and dtype. */
ddp_status ddp_buckets_parameter(const ddp_buckets *buckets, int32_t index, ddp_region *region);

/* With the arithmetic of torch.optim, in float32, or float64 for float64. */
typedef int32_t ddp_optimizer_kind;
enum { DDP_SGD = 1, DDP_ADAM = 2, DDP_ADAMW = 3 };

enum { DDP_OPTIMIZER_SET_BETA1 = 1, DDP_OPTIMIZER_SET_BETA2 = 2, DDP_OPTIMIZER_SET_EPSILON = 4 };

/* The settings of a group of tensors, for one update. */
typedef struct ddp_optimizer {
    size_t struct_size;
    uint64_t set; /* DDP_OPTIMIZER_SET_* bits: the fields in which zero is meant as zero */
    ddp_optimizer_kind kind;
    int32_t nesterov;     /* 1: SGD with Nesterov's momentum */
    double learning_rate; /* has no default: zero is zero */
    double weight_decay;  /* AdamW's is decoupled; the others add it to the gradient */
    double momentum;      /* of SGD */
    double dampening;     /* of SGD */
    double beta1;         /* of Adam; default 0.9 */
    double beta2;         /* default 0.999 */
    double epsilon;       /* default 1e-8 */
} ddp_optimizer;

/* Collective, at most once after each finish. Updates the parameters by the step's gradient, and
 * gives all ranks the new ones; until it completes they belong to the library. It leaves alone the
 * tensors that no rank used. A 16-bit parameter has a float32 master, which is taken from the
 * parameter whenever it does not round to that.
 *
 * Tensor i has the settings groups[group_of[i]], or none if that is -1; a null `group_of` puts all
 * in the first group. All ranks give the same, and all groups have the struct_size of the first.
 * SGD and Adam refuse each other's state. With no groups, the caller has updated its shards itself.
 */
ddp_status ddp_buckets_update(ddp_buckets *buckets, const ddp_optimizer *groups, size_t group_count,
                              const int32_t *group_of, ddp_work **work);

/* This rank's part of a tensor. The places never move. */
typedef struct ddp_shard {
    size_t struct_size;
    size_t offset, count; /* in elements of the tensor; the count may be 0 */
    void *gradient;       /* the step's result, from finish until the next begin */
    void *parameter;      /* within the whole one */
} ddp_shard;

/* For a sharded set whose caller runs an optimizer of its own, between finish and update. It is
 * enough to ask once, at any time between steps. From then on ddp_buckets_clip changes the
 * gradients at once, and not in the update. */
ddp_status ddp_buckets_shard(ddp_buckets *buckets, int32_t index, ddp_shard *shard);

/* A tensor's whole state in the built-in optimizers, which depends on neither the strategy nor the
 * number of ranks. The arrays are in host memory, have the tensor's count, and are float64 for a
 * float64 tensor and otherwise float32. */
typedef struct ddp_optimizer_state {
    size_t struct_size;
    int64_t updates;     /* that the tensor has had */
    void *master;        /* the parameter, before it is rounded to 16 bits */
    void *first_moment;  /* Adam's, or SGD's momentum */
    void *second_moment; /* Adam's */
} ddp_optimizer_state;

/* Collective, between steps; blocks. Sets `updates`, and fills the arrays that are not null on this
 * rank. What the optimizer does not keep is zero. */
ddp_status ddp_buckets_gather_state(ddp_buckets *buckets, int32_t index,
                                    ddp_optimizer_state *state);

/* Collective, between steps; blocks. All ranks give the same state, and each keeps its share. A
 * null moment is zero. A master also replaces the parameter. Without one the parameter is taken as
 * it lies, which is how a server learns that it was changed. */
ddp_status ddp_buckets_load_state(ddp_buckets *buckets, int32_t index,
                                  const ddp_optimizer_state *state);

/* This rank's memory for the built-in optimizers' state so far, or 0 for null. */
size_t ddp_buckets_state_bytes(const ddp_buckets *buckets);

/* ---- Servers ---------------------------------------------------------------------------------
 *
 * A server sums, and for a parameter server updates, its share of any number of bucket sets. It is
 * not a rank: a set connects to its servers when it is committed, and calls its ranks workers.
 *
 * With a staleness other than 0 only commit and ddp_buckets_settle are collective. A step's result
 * is of the worker's own gradient, and each worker's update is applied by itself. It completes once
 * no worker is more than that many steps behind, and gives the servers' newest parameters. Of the
 * workers' equal calls of ddp_buckets_load_state, the first to arrive counts. */

/* Blocks until all workers that live and still have the set have called it, and gives them the same
 * parameters. Meanwhile this one holds no other back. Steps may follow, and are counted anew. Does
 * nothing for a set whose staleness is 0. */
ddp_status ddp_buckets_settle(ddp_buckets *buckets);

/* Copies, in ascending order, the ranks that have died or failed while the others trained on.
 * *count gets how many there are, which may be more than the capacity. */
ddp_status ddp_buckets_lost_workers(ddp_buckets *buckets, int32_t *ranks, size_t capacity,
                                    size_t *count);

typedef struct ddp_server ddp_server;

typedef struct ddp_server_options {
    size_t struct_size;
    /* "host:port" or "[IPv6]:port", where port 0 takes a free one; or "@name", for this user's
     * workers on this host and their jobs. The default is a new name. */
    const char *address;
    const char *token; /* the jobs' secret; default LIBDDP_TOKEN */
} ddp_server_options;

/* Listens, and serves on a thread of its own until it is destroyed. */
ddp_status ddp_server_create(const ddp_server_options *options, ddp_server **server);

/* Sets that still use the server fail. Null is accepted. */
ddp_status ddp_server_destroy(ddp_server *server);

/* For the workers' `servers`. Lives as long as the server; empty for null. */
const char *ddp_server_address(const ddp_server *server);

/* How much a server has done, and how much it holds. */
typedef struct ddp_server_load {
    size_t struct_size;
    uint64_t open_sets;
    uint64_t served_sets;    /* so far, the open ones included */
    uint64_t bytes_received; /* so far, with libddp's headers */
    uint64_t bytes_sent;
    uint64_t state_bytes; /* its memory for optimizers' state now */
} ddp_server_load;

ddp_status ddp_server_get_load(const ddp_server *server, ddp_server_load *load);

/* ---- Sampling --------------------------------------------------------------------------------
 *
 * An epoch puts the samples in an order, which depends only on count, shuffle, seed and epoch, and
 * is the same on every machine and in every version of libddp. Each step takes the next
 * ranks * batch_size of them, and deals them out in runs, in rank order. A shorter last step is
 * dealt evenly, the first ranks taking one more. So nothing is repeated, and a batch may be empty.
 *
 * These functions are local, keep no state and allocate nothing. */

typedef struct ddp_sampler {
    size_t struct_size;
    uint64_t count; /* of the data set's samples, which may be none */
    uint64_t seed;
    uint64_t epoch;
    uint64_t start;    /* step 0 begins after this many samples of the order; at most count */
    size_t batch_size; /* of each rank; default 1 */
    int32_t ranks;     /* default 1 */
    uint32_t flags;    /* DDP_SAMPLER_* bits */
} ddp_sampler;

enum {
    DDP_SAMPLER_SHUFFLE = 1,  /* without it the order is 0, 1, 2, ... */
    DDP_SAMPLER_DROP_LAST = 2 /* a shorter last step is left out */
};

/* The number of steps from `start` to the end of the epoch, which is the same for all ranks. */
ddp_status ddp_sampler_steps(const ddp_sampler *sampler, uint64_t *steps);

/* Writes a rank's samples in a step to `indices`, which has room for batch_size or for all
 * samples, and their number to *count. That is 0 past the last step. */
ddp_status ddp_sampler_batch(const ddp_sampler *sampler, uint64_t step, int32_t rank,
                             uint64_t *indices, size_t *count);

/* ---- Pipelines -------------------------------------------------------------------------------
 *
 * Each rank holds a stage, which is a run of a model's layers, and micro-batches pass through the
 * stages in turn. These functions only compute: the caller runs the passes and the messages. */

typedef int32_t ddp_schedule;
enum {
    DDP_SCHEDULE_1F1B = 1,   /* stage s holds the activations of at most stages - s micro-batches */
    DDP_SCHEDULE_GPIPE = 2,  /* all forward passes, then all backward ones: holds every one */
    DDP_SCHEDULE_FORWARD = 3 /* no backward pass, as for evaluation */
};

/* Activations go to the next stage, and gradients to the one before. */
typedef int32_t ddp_action_kind;
enum {
    DDP_ACTION_FORWARD = 1,
    DDP_ACTION_BACKWARD = 2,
    DDP_ACTION_RECV_ACTIVATION = 3,
    DDP_ACTION_SEND_ACTIVATION = 4,
    DDP_ACTION_RECV_GRADIENT = 5,
    DDP_ACTION_SEND_GRADIENT = 6
};

typedef struct ddp_action {
    size_t struct_size;
    ddp_action_kind kind;
    int32_t micro_batch; /* counted from 0; each kind of action takes them in order */
} ddp_action;

/* What a stage, counted from 0, does for one batch. Start each send and receive without waiting;
 * before a pass, wait for its micro-batch's receive; at the end, wait for the sends.
 *
 * A receive starts one pass early where it can, and so at most two of a kind are open. Neighbours
 * list the messages between them in the same order. So no group is needed and nothing deadlocks,
 * even if a stage's messages run one after another, as with NCCL or with blocking calls.
 *
 * Set struct_size in the first element. *count gets the number of actions, at most 6 for each
 * micro-batch. With a capacity of 0 nothing else is written; any other must hold them all. */
ddp_status ddp_pipeline_schedule(ddp_schedule schedule, int32_t stages, int32_t stage,
                                 int32_t micro_batches, ddp_action *actions, size_t capacity,
                                 size_t *count);

/* Cuts a batch into at most `most` micro-batches of one size, of which the last may be smaller but
 * not empty. Micro-batch i has the samples from bounds[i] up to bounds[i + 1]. `bounds` has room
 * for most + 1 entries, and *count gets the number of micro-batches: 0 for an empty batch. */
ddp_status ddp_pipeline_split_batch(size_t samples, int32_t most, size_t *bounds, int32_t *count);

/* Gives stage i the layers from bounds[i] up to bounds[i + 1], at least one, so that the dearest
 * stage costs the least that is possible. Of such splits it takes the most even, by the sum of
 * squares, and leaves a layer that costs nothing with the one before. Costs are finite and 0 or
 * more. `bounds` has room for stages + 1 entries. */
ddp_status ddp_pipeline_split_layers(const double *costs, size_t layers, int32_t stages,
                                     size_t *bounds);

/* ---- Loss scaling ----------------------------------------------------------------------------
 *
 * Multiply the loss by the scale, give the scale to ddp_buckets_begin, and skip the update if the
 * step is not finite. Equal statistics keep the ranks' scalers equal. One thread at a time may use
 * a scaler; a forked child has a copy of its own. A call that is refused changes nothing. */

/* All but the scale. The defaults are those of torch.amp.GradScaler. Scales are float32 values from
 * 2^-126 up. */
typedef struct ddp_scaler_state {
    size_t struct_size;
    double growth_factor;    /* above 1; default 2 */
    double backoff_factor;   /* between 0 and 1; default 0.5 */
    double min_scale;        /* the floor; default 2^-126 */
    double max_scale;        /* the ceiling; default none */
    int64_t growth_interval; /* the scale grows after this many finite steps; default 2000 */
    int64_t good_steps;      /* those so far */
    int64_t overflows;       /* steps in a row that were not finite, so far */
    int32_t hysteresis;      /* the scale backs off from that many on; default 1 */
    int32_t is_static;       /* 1: the scale never changes, and is never stuck */
} ddp_scaler_state;

/* A usual first scale is 65536. `state` may be null. */
ddp_status ddp_scaler_create(double scale, const ddp_scaler_state *state, ddp_scaler **scaler);

/* Null is accepted. */
ddp_status ddp_scaler_destroy(ddp_scaler *scaler);

/* 0 for null, or if the scaler's device has failed. */
double ddp_scaler_scale(const ddp_scaler *scaler);

/* Counts a step. If the scale would back off from its floor, and the step before was not finite
 * either, gives DDP_ERROR_NOT_FINITE with the statistics' tensor and rank; the scaler lives on. */
ddp_status ddp_scaler_update(ddp_scaler *scaler, const ddp_statistics *statistics);

/* Moves the scale and the state to the options' device, for good, so that a step needs no wait for
 * it. *scale, if not null, gets where the scale lies there, which is only to be read. From then on
 * each function that reads or sets the scaler on the host waits for its last update. */
ddp_status ddp_scaler_move(ddp_scaler *scaler, const ddp_call_options *options,
                           const float **scale);

/* Counts a step in the options' stream, by statistics on the scaler's device. If the scale is
 * stuck, a later call gives DDP_ERROR_NOT_FINITE. */
ddp_status ddp_scaler_update_on_device(ddp_scaler *scaler, const ddp_device_statistics *statistics,
                                       const ddp_call_options *options);

/* To set the state, the arguments are as for ddp_scaler_create. */
ddp_status ddp_scaler_get_state(const ddp_scaler *scaler, ddp_scaler_state *state);
ddp_status ddp_scaler_set_state(ddp_scaler *scaler, double scale, const ddp_scaler_state *state);

/* Writes the scale and the state in a form that any later libddp loads, on any machine. *bytes gets
 * its length. With a capacity of 0 nothing else is written; any other must hold it all. */
ddp_status ddp_scaler_save(const ddp_scaler *scaler, void *out, size_t capacity, size_t *bytes);
ddp_status ddp_scaler_load(ddp_scaler *scaler, const void *in, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif /* DDP_ABI_H */

#include "control/admission.h"

#include <inttypes.h>

#include "base/status.h"

/* A rank may also be the spawner of the others. */
static bool spawned_apart(const greeting *one, const greeting *other) {
    return one->spawner && other->spawner && one->spawner != other->spawner &&
           one->spawner != other->pid && other->spawner != one->pid;
}

ddp_status admission_check_job(const meeting *plan, const greeting *hello, bool is_local) {
    const greeting *root = &plan->self;
    if (hello->job == root->job && !(is_local && spawned_apart(root, hello))) return DDP_OK;
    return status_fail(DDP_ERROR_SYSTEM,
                       "Cannot join: %s is taken by another job, whose rank 0 is pid %d on %s. "
                       "%s " MEETING_IF_ONE_JOB,
                       plan->place, root->pid, root->host, plan->remedy);
}

ddp_status admission_check_fit(const meeting *plan, const greeting *hello) {
    const greeting *root = &plan->self;
    if (hello->version != root->version) {
        return status_fail(DDP_ERROR_MISMATCH,
                           "rank %d (%s, pid %d) has libddp version %d.%d.%d, rank 0 has %d.%d.%d. "
                           "All ranks must load the same version.",
                           hello->rank, hello->host, hello->pid, hello->version / 1000000,
                           hello->version / 1000 % 1000, hello->version % 1000, DDP_VERSION_MAJOR,
                           DDP_VERSION_MINOR, DDP_VERSION_PATCH);
    }
    if (hello->rank == 0) return admission_fail_duplicate(plan, root, hello);
    if (hello->size != root->size) {
        return status_fail(DDP_ERROR_MISMATCH,
                           "rank %d (%s, pid %d) has a world size of %d, rank 0 has %d. All ranks "
                           "must give the same size. If these are two jobs, %s is taken. %s",
                           hello->rank, hello->host, hello->pid, hello->size, root->size,
                           plan->place, plan->remedy);
    }
    if (hello->rank < 0 || hello->rank >= root->size) {
        return status_fail(DDP_ERROR_MISMATCH,
                           "rank %d (%s, pid %d) is out of range. Number the ranks from 0 to %d.",
                           hello->rank, hello->host, hello->pid, root->size - 1);
    }
    if (hello->algorithm != root->algorithm) {
        return status_fail(DDP_ERROR_MISMATCH,
                           "rank %d (%s, pid %d) has LIBDDP_ALGORITHM=%s, rank 0 has %s. Give all "
                           "ranks the same.",
                           hello->rank, hello->host, hello->pid, algorithm_name(hello->algorithm),
                           algorithm_name(root->algorithm));
    }
    if (hello->thresholds != root->thresholds) {
        return status_fail(DDP_ERROR_MISMATCH,
                           "rank %d (%s, pid %d) and rank 0 differ in LIBDDP_INLINE_BYTES, "
                           "LIBDDP_LATENCY_BYTES, LIBDDP_PIECE_BYTES or LIBDDP_DIRECT_HOSTS. Give "
                           "all ranks the same.",
                           hello->rank, hello->host, hello->pid);
    }
    if (hello->bucket_bytes != root->bucket_bytes) {
        return status_fail(DDP_ERROR_MISMATCH,
                           "rank %d (%s, pid %d) has LIBDDP_BUCKET_BYTES=%" PRIu64
                           ", rank 0 has %" PRIu64 ". Give all ranks the same.",
                           hello->rank, hello->host, hello->pid, hello->bucket_bytes,
                           root->bucket_bytes);
    }
    return DDP_OK;
}

ddp_status admission_fail_duplicate(const meeting *plan, const greeting *first,
                                    const greeting *second) {
    return status_fail(
        DDP_ERROR_MISMATCH,
        "Duplicate rank: pid %d on %s and pid %d on %s both claim to be rank %d. "
        "Give each process a rank of its own. If these are two jobs, %s is taken. %s",
        first->pid, first->host, second->pid, second->host, second->rank, plan->place,
        plan->remedy);
}

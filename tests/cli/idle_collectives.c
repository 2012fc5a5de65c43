/* Preloaded: calls that move data return success and do nothing. */
#define IDLE(name)                                                                                 \
    int name(void);                                                                                \
    int name(void) { return 0; }

IDLE(ddp_allreduce)
IDLE(ddp_reduce)
IDLE(ddp_broadcast)
IDLE(ddp_allgather)
IDLE(ddp_allgatherv)
IDLE(ddp_reduce_scatter)
IDLE(ddp_reduce_scatterv)
IDLE(ddp_gather)
IDLE(ddp_gatherv)
IDLE(ddp_scatter)
IDLE(ddp_scatterv)
IDLE(ddp_alltoall)
IDLE(ddp_alltoallv)
IDLE(ddp_send)
IDLE(ddp_recv)

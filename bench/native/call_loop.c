/* The C side of bench/python_overhead.py, which loads it. */
#include "ddp_abi.h"

/* No calls mean the end. */
ddp_status call_from_c(int calls, double *value);

ddp_status call_from_c(int calls, double *value) {
    static ddp_comm *comm;
    ddp_status status = comm ? DDP_OK : ddp_comm_create(NULL, &comm);
    for (int i = 0; i < calls && status == DDP_OK; i++)
        status = ddp_allreduce(comm, value, value + 1, 1, DDP_FLOAT64, DDP_SUM, NULL, NULL);
    if (calls > 0) return status;
    status = ddp_comm_destroy(comm);
    comm = NULL;
    return status;
}

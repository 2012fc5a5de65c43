/* Exported functions of groups. */
#include "api/checks.h"
#include "comm/group.h"

ddp_status ddp_group_create(ddp_comm *comm, ddp_group **group) {
    ddp_status status = check_not_null((const void *)group, __func__, "group");
    if (status != DDP_OK) return status;
    *group = NULL;
    status = check_comm(comm, __func__);
    return status == DDP_OK ? group_create(comm, group) : status;
}

ddp_status ddp_group_submit(ddp_group *group, ddp_work **work) {
    if (work) *work = NULL;
    if (!group) return check_not_null(NULL, __func__, "group");
    ddp_status status = check_comm(group->comm, __func__);
    return status == DDP_OK ? group_submit(group, work) : status;
}

ddp_status ddp_group_destroy(ddp_group *group) {
    if (!group) return DDP_OK;
    ddp_status status = check_comm(group->comm, __func__);
    if (status == DDP_OK) group_destroy(group);
    return status;
}

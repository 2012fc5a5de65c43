/* A flight is something that a device has been given and has not finished. It lands when nobody
 * holds it and its stream has passed its mark. The watch looks after it until then. */
#ifndef DDP_COMM_DEVICE_FLIGHT_H
#define DDP_COMM_DEVICE_FLIGHT_H

#include "comm/device/attachment.h"
#include "comm/progress.h"

struct flight {
    list node;
    attachment *device;
    gpu_mark *mark;
    uint32_t number;  /* that the mark gets */
    gpu_event *event; /* for its holder; made on first use */

    int holds;
    int host_operations; /* of the holds: those that have deadlines of their own */
    bool is_sealed;      /* its mark is in a stream */
    bool is_awaited;     /* a caller's stream depends on it, so destroy lets it finish */
    double timeout;

    /* For a failure's message: */
    collective call;
    uint64_t call_number;
    int32_t peer; /* or -1 */

    /* May be NULL. `is_idle` is false if the device may still use the flight's memory. */
    void (*on_landed_locked)(void *owner, ddp_status status, bool is_idle);
    void *owner;
};

/* Who is putting work on a device. */
typedef struct launcher {
    attachment *device;
    const char *function;
    bool is_interruptible; /* it is the user's call, not a thread that drives a queue */
    bool awaits_callbacks; /* as in wait_goal: staged calls end on the callback thread */
} launcher;

/* Held once, by the caller. Waits while there are too many, and fails if the communicator has. */
ddp_status flight_start_locked(const launcher *caller, const collective *call, int32_t peer,
                               flight **started);

/* These need gpu_enter, and no lock. */
ddp_status flight_record_event(flight *self, gpu_stream stream);

/* Ends the flight's work in this stream. A failure poisons the communicator. */
void flight_seal(flight *self, gpu_stream stream);

void flight_let_go_locked(flight *self);

/* Cheap, and never calls the driver. */
void flights_land_locked(attachment *device);

/* As progress_wait_locked, but it lands flights meanwhile, and notices a device that has faulted.
 */
wait_end flights_wait_for_locked(attachment *device, wait_goal goal);

/* The same with no limit. An interruption poisons the communicator, which must bring the goal. */
void flights_wait_locked(const launcher *caller, bool (*is_met_locked)(const void *subject),
                         const void *subject);

/* Waits for all, or for those that a stream awaits. */
void flights_drain_locked(const launcher *caller, bool only_awaited);

void flights_free(attachment *device, bool is_entered);

#endif

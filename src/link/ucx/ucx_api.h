/* The part of UCX's ABI that the link uses, so that libddp builds without UCX. The structs end
 * after the last field that we set: UCX reads only those that the mask names. A test compares all
 * of this with UCX's own headers. */
#ifndef DDP_LINK_UCX_UCX_API_H
#define DDP_LINK_UCX_UCX_API_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef struct ucp_config ucx_config;
typedef struct ucp_context ucx_context;
typedef struct ucp_worker ucx_worker;
typedef struct ucp_address ucx_worker_address;
typedef struct ucp_ep ucx_endpoint;
typedef struct ucp_mem ucx_memory;
typedef struct ucp_rkey ucx_key;
typedef struct ucp_recv_desc ucx_tagged;
struct ucp_am_recv_param;
struct ucs_log_component_config;

typedef int8_t ucx_status;

enum {
    UCX_OK = 0,
    UCX_ERROR_NO_MEMORY = -4,
    UCX_ERROR_BUSY = -15,
    UCX_ERROR_LAST = -100,

    UCX_CONTEXT_FEATURES = 1 << 0,
    UCX_QUERY_REQUEST_BYTES = 1 << 0,
    UCX_FEATURE_TAGS = 1 << 0,
    UCX_FEATURE_RMA = 1 << 1,
    UCX_FEATURE_WAKEUP = 1 << 4,
    UCX_FEATURE_MESSAGES = 1 << 6,

    UCX_WORKER_THREAD_MODE = 1 << 0,
    UCX_THREADS_SERIALIZED = 1,
    UCX_QUERY_ADDRESS = 1 << 1,
    UCX_QUERY_ADDRESS_FLAGS = 1 << 2,
    UCX_ADDRESS_NETWORK_ONLY = 1 << 0,

    UCX_HANDLER_ID = 1 << 0,
    UCX_HANDLER_FLAGS = 1 << 1,
    UCX_HANDLER_CALLBACK = 1 << 2,
    UCX_HANDLER_USER = 1 << 3,
    UCX_HANDLER_WHOLE_MESSAGES = 1 << 0,

    UCX_ENDPOINT_ADDRESS = 1 << 0,
    UCX_ENDPOINT_ERROR_MODE = 1 << 1,
    UCX_ENDPOINT_ERROR_HANDLER = 1 << 2,
    UCX_ERRORS_OF_PEER = 1,

    UCX_REQUEST_CALLBACK = 1 << 1,
    UCX_REQUEST_USER = 1 << 2,
    UCX_REQUEST_FLAGS = 1 << 4,
    UCX_REQUEST_MEMORY_TYPE = 1 << 6,
    UCX_REQUEST_MEMORY = 1 << 8,
    UCX_SEND_REPLY = 1 << 0,
    UCX_SEND_EAGER = 1 << 1,
    UCX_CLOSE_FORCE = 1 << 0,
    UCX_MEMORY_HOST = 0,

    UCX_MAP_ADDRESS = 1 << 0,
    UCX_MAP_BYTES = 1 << 1,
    UCX_MAP_MEMORY_TYPE = 1 << 4,

    UCX_LOG_FATAL = 0,
    UCX_LOG_ERROR = 1,
    UCX_LOG_STOP = 0,
    UCX_LOG_CONTINUE = 1,
};

typedef void (*ucx_done_fn)(void *request, ucx_status status, void *user);
typedef void (*ucx_error_fn)(void *user, ucx_endpoint *endpoint, ucx_status status);
typedef ucx_status (*ucx_message_fn)(void *user, const void *header, size_t header_bytes,
                                     void *data, size_t data_bytes,
                                     const struct ucp_am_recv_param *details);
typedef unsigned (*ucx_log_fn)(const char *file, unsigned line, const char *function,
                               unsigned level, const struct ucs_log_component_config *component,
                               const char *format, va_list arguments);

typedef struct ucx_context_params {
    uint64_t mask, features;
} ucx_context_params;

typedef struct ucx_context_facts {
    uint64_t mask;
    size_t request_bytes;
} ucx_context_facts;

typedef struct ucx_worker_params {
    uint64_t mask;
    unsigned thread_mode;
} ucx_worker_params;

typedef struct ucx_worker_facts {
    uint64_t mask;
    unsigned unused;
    uint32_t address_flags;
    ucx_worker_address *address;
    size_t address_bytes;
} ucx_worker_facts;

typedef struct ucx_handler_params {
    uint64_t mask;
    unsigned id;
    uint32_t flags;
    ucx_message_fn callback;
    void *user;
} ucx_handler_params;

typedef struct ucx_endpoint_params {
    uint64_t mask;
    const ucx_worker_address *address;
    unsigned error_mode;
    ucx_error_fn on_error;
    void *user;
} ucx_endpoint_params;

typedef struct ucx_request_params {
    uint32_t mask, flags;
    void *unused_request;
    ucx_done_fn callback;
    uint64_t unused_datatype;
    void *user;
    void *unused_reply;
    unsigned memory_type;
    void *unused_info;
    ucx_memory *memory;
} ucx_request_params;

typedef struct ucx_completion {
    void *callback;
    int count;
    ucx_status status;
} ucx_completion;

typedef struct ucx_tag_facts {
    uint64_t tag;
    size_t bytes;
} ucx_tag_facts;

typedef struct ucx_map_params {
    uint64_t mask;
    void *address;
    size_t bytes;
    unsigned unused[2];
    unsigned memory_type;
} ucx_map_params;

/* libucm copies the whole of its options, which grow from version to version. */
typedef struct ucx_hook_options {
    unsigned log_level;
    int are_enabled;
    uint64_t zeros[63];
} ucx_hook_options;

typedef void (*ucx_set_hooks_fn)(const ucx_hook_options *options);

/* Each has the name of its symbol. Those that return `void *` give NULL when they are done, an
 * error, or a request whose callback will run. */
typedef struct ucx_functions {
    void (*ucp_get_version)(unsigned *major, unsigned *minor, unsigned *release);
    ucx_status (*ucp_config_read)(const char *prefix, const char *file, ucx_config **config);
    ucx_status (*ucp_config_modify)(ucx_config *config, const char *name, const char *value);
    void (*ucp_config_release)(ucx_config *config);
    ucx_status (*ucp_init_version)(unsigned major, unsigned minor, const ucx_context_params *params,
                                   const ucx_config *config, ucx_context **context);
    ucx_status (*ucp_context_query)(ucx_context *context, ucx_context_facts *facts);
    void (*ucp_context_print_info)(ucx_context *context, FILE *stream);
    void (*ucp_cleanup)(ucx_context *context);
    ucx_status (*ucp_worker_create)(ucx_context *context, const ucx_worker_params *params,
                                    ucx_worker **worker);
    ucx_status (*ucp_worker_query)(ucx_worker *worker, ucx_worker_facts *facts);
    void (*ucp_worker_release_address)(ucx_worker *worker, ucx_worker_address *address);
    ucx_status (*ucp_worker_set_am_recv_handler)(ucx_worker *worker,
                                                 const ucx_handler_params *params);
    ucx_status (*ucp_worker_get_efd)(ucx_worker *worker, int *fd);
    unsigned (*ucp_worker_progress)(ucx_worker *worker);
    ucx_status (*ucp_worker_arm)(ucx_worker *worker);
    void (*ucp_worker_destroy)(ucx_worker *worker);
    ucx_status (*ucp_ep_create)(ucx_worker *worker, const ucx_endpoint_params *params,
                                ucx_endpoint **endpoint);
    void *(*ucp_ep_flush_nbx)(ucx_endpoint *endpoint, const ucx_request_params *params);
    void *(*ucp_ep_close_nbx)(ucx_endpoint *endpoint, const ucx_request_params *params);
    void *(*ucp_am_send_nbx)(ucx_endpoint *endpoint, unsigned id, const void *header,
                             size_t header_bytes, const void *data, size_t data_bytes,
                             const ucx_request_params *params);
    void *(*ucp_tag_send_nbx)(ucx_endpoint *endpoint, const void *data, size_t bytes, uint64_t tag,
                              const ucx_request_params *params);
    ucx_tagged *(*ucp_tag_probe_nb)(ucx_worker *worker, uint64_t tag, uint64_t tag_mask, int takes,
                                    ucx_tag_facts *facts);
    void *(*ucp_tag_msg_recv_nbx)(ucx_worker *worker, void *data, size_t bytes, ucx_tagged *message,
                                  const ucx_request_params *params);
    void *(*ucp_get_nbx)(ucx_endpoint *endpoint, void *target, size_t bytes, uint64_t source,
                         ucx_key *key, const ucx_request_params *params);
    void (*ucp_request_free)(void *request);
    ucx_status (*ucp_mem_map)(ucx_context *context, const ucx_map_params *params,
                              ucx_memory **memory);
    ucx_status (*ucp_mem_unmap)(ucx_context *context, ucx_memory *memory);
    ucx_status (*ucp_rkey_pack)(ucx_context *context, ucx_memory *memory, void **packed,
                                size_t *bytes);
    void (*ucp_rkey_buffer_release)(void *packed);
    ucx_status (*ucp_ep_rkey_unpack)(ucx_endpoint *endpoint, const void *packed, ucx_key **key);
    void (*ucp_rkey_destroy)(ucx_key *key);
    const char *(*ucs_status_string)(ucx_status status);
    void (*ucs_log_push_handler)(ucx_log_fn handler);
    ucx_status (*ucs_async_remove_handler)(int fd, int waits);
    void (*ucs_debug_disable_signal)(int number);
} ucx_functions;

static inline bool ucx_is_error(const void *result) {
    return (uintptr_t)result >= (uintptr_t)UCX_ERROR_LAST;
}

#endif

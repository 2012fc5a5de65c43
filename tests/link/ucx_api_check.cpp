// Compiles only if ucx_api.h agrees with the headers of the UCX that is installed.
#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>
#include <ucs/async/async_fwd.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>

#include <type_traits>

#include "../../src/link/ucx/ucx_api.h"

namespace {

// Our pointers lead to our own structs, and our integers stand for UCX's enumerations.
template <typename Ours, typename Theirs> constexpr bool is_passed_alike() {
    if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
        return std::is_same_v<Ours, Theirs>;
    } else {
        return sizeof(Ours) == sizeof(Theirs) &&
               std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
    }
}

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool is_called_alike(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
    return is_passed_alike<OurResult, TheirResult>() && (is_passed_alike<Ours, Theirs>() && ...);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))
#define SAME_CALL(ours, theirs) static_assert(is_called_alike(ours{}, theirs{}))
#define SAME_FUNCTION(name)                                                                        \
    static_assert(is_called_alike(decltype(ucx_functions::name){}, decltype(&(name)){}))
#define SAME_FIELD(Ours, ours, Theirs, theirs)                                                     \
    static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) &&                              \
                  is_passed_alike<decltype(Ours::ours), decltype(Theirs{}.theirs)>())
// NOLINTEND(bugprone-macro-parentheses)

static_assert(is_passed_alike<ucx_status, ucs_status_t>());
SAME_VALUE(UCX_OK, UCS_OK);
SAME_VALUE(UCX_ERROR_NO_MEMORY, UCS_ERR_NO_MEMORY);
SAME_VALUE(UCX_ERROR_BUSY, UCS_ERR_BUSY);
SAME_VALUE(UCX_ERROR_LAST, UCS_ERR_LAST);
SAME_VALUE(UCX_CONTEXT_FEATURES, UCP_PARAM_FIELD_FEATURES);
SAME_VALUE(UCX_QUERY_REQUEST_BYTES, UCP_ATTR_FIELD_REQUEST_SIZE);
SAME_VALUE(UCX_FEATURE_TAGS, UCP_FEATURE_TAG);
SAME_VALUE(UCX_FEATURE_RMA, UCP_FEATURE_RMA);
SAME_VALUE(UCX_FEATURE_WAKEUP, UCP_FEATURE_WAKEUP);
SAME_VALUE(UCX_FEATURE_MESSAGES, UCP_FEATURE_AM);
SAME_VALUE(UCX_WORKER_THREAD_MODE, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
SAME_VALUE(UCX_THREADS_SERIALIZED, UCS_THREAD_MODE_SERIALIZED);
SAME_VALUE(UCX_QUERY_ADDRESS, UCP_WORKER_ATTR_FIELD_ADDRESS);
SAME_VALUE(UCX_QUERY_ADDRESS_FLAGS, UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS);
SAME_VALUE(UCX_ADDRESS_NETWORK_ONLY, UCP_WORKER_ADDRESS_FLAG_NET_ONLY);
SAME_VALUE(UCX_HANDLER_ID, UCP_AM_HANDLER_PARAM_FIELD_ID);
SAME_VALUE(UCX_HANDLER_FLAGS, UCP_AM_HANDLER_PARAM_FIELD_FLAGS);
SAME_VALUE(UCX_HANDLER_CALLBACK, UCP_AM_HANDLER_PARAM_FIELD_CB);
SAME_VALUE(UCX_HANDLER_USER, UCP_AM_HANDLER_PARAM_FIELD_ARG);
SAME_VALUE(UCX_HANDLER_WHOLE_MESSAGES, UCP_AM_FLAG_WHOLE_MSG);
SAME_VALUE(UCX_ENDPOINT_ADDRESS, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
SAME_VALUE(UCX_ENDPOINT_ERROR_MODE, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
SAME_VALUE(UCX_ENDPOINT_ERROR_HANDLER, UCP_EP_PARAM_FIELD_ERR_HANDLER);
SAME_VALUE(UCX_ERRORS_OF_PEER, UCP_ERR_HANDLING_MODE_PEER);
SAME_VALUE(UCX_REQUEST_CALLBACK, UCP_OP_ATTR_FIELD_CALLBACK);
SAME_VALUE(UCX_REQUEST_USER, UCP_OP_ATTR_FIELD_USER_DATA);
SAME_VALUE(UCX_REQUEST_FLAGS, UCP_OP_ATTR_FIELD_FLAGS);
SAME_VALUE(UCX_REQUEST_MEMORY_TYPE, UCP_OP_ATTR_FIELD_MEMORY_TYPE);
SAME_VALUE(UCX_REQUEST_MEMORY, UCP_OP_ATTR_FIELD_MEMH);
SAME_VALUE(UCX_SEND_REPLY, UCP_AM_SEND_FLAG_REPLY);
SAME_VALUE(UCX_SEND_EAGER, UCP_AM_SEND_FLAG_EAGER);
SAME_VALUE(UCX_CLOSE_FORCE, UCP_EP_CLOSE_FLAG_FORCE);
SAME_VALUE(UCX_MEMORY_HOST, UCS_MEMORY_TYPE_HOST);
SAME_VALUE(UCX_MAP_ADDRESS, UCP_MEM_MAP_PARAM_FIELD_ADDRESS);
SAME_VALUE(UCX_MAP_BYTES, UCP_MEM_MAP_PARAM_FIELD_LENGTH);
SAME_VALUE(UCX_MAP_MEMORY_TYPE, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
SAME_VALUE(UCX_LOG_FATAL, UCS_LOG_LEVEL_FATAL);
SAME_VALUE(UCX_LOG_ERROR, UCS_LOG_LEVEL_ERROR);
SAME_VALUE(UCX_LOG_STOP, UCS_LOG_FUNC_RC_STOP);
SAME_VALUE(UCX_LOG_CONTINUE, UCS_LOG_FUNC_RC_CONTINUE);

SAME_CALL(ucx_done_fn, ucp_send_nbx_callback_t);
SAME_CALL(ucx_error_fn, ucp_err_handler_cb_t);
SAME_CALL(ucx_message_fn, ucp_am_recv_callback_t);
SAME_CALL(ucx_log_fn, ucs_log_func_t);
SAME_CALL(ucx_set_hooks_fn, decltype(&ucm_set_global_opts));

SAME_FIELD(ucx_context_params, mask, ucp_params_t, field_mask);
SAME_FIELD(ucx_context_params, features, ucp_params_t, features);
SAME_FIELD(ucx_context_facts, mask, ucp_context_attr_t, field_mask);
SAME_FIELD(ucx_context_facts, request_bytes, ucp_context_attr_t, request_size);
SAME_FIELD(ucx_worker_params, mask, ucp_worker_params_t, field_mask);
SAME_FIELD(ucx_worker_params, thread_mode, ucp_worker_params_t, thread_mode);
SAME_FIELD(ucx_worker_facts, mask, ucp_worker_attr_t, field_mask);
SAME_FIELD(ucx_worker_facts, address_flags, ucp_worker_attr_t, address_flags);
SAME_FIELD(ucx_worker_facts, address, ucp_worker_attr_t, address);
SAME_FIELD(ucx_worker_facts, address_bytes, ucp_worker_attr_t, address_length);
SAME_FIELD(ucx_handler_params, mask, ucp_am_handler_param_t, field_mask);
SAME_FIELD(ucx_handler_params, id, ucp_am_handler_param_t, id);
SAME_FIELD(ucx_handler_params, flags, ucp_am_handler_param_t, flags);
SAME_FIELD(ucx_handler_params, callback, ucp_am_handler_param_t, cb);
SAME_FIELD(ucx_handler_params, user, ucp_am_handler_param_t, arg);
SAME_FIELD(ucx_endpoint_params, mask, ucp_ep_params_t, field_mask);
SAME_FIELD(ucx_endpoint_params, address, ucp_ep_params_t, address);
SAME_FIELD(ucx_endpoint_params, error_mode, ucp_ep_params_t, err_mode);
SAME_FIELD(ucx_endpoint_params, on_error, ucp_ep_params_t, err_handler.cb);
SAME_FIELD(ucx_endpoint_params, user, ucp_ep_params_t, err_handler.arg);
SAME_FIELD(ucx_request_params, mask, ucp_request_param_t, op_attr_mask);
SAME_FIELD(ucx_request_params, flags, ucp_request_param_t, flags);
SAME_FIELD(ucx_request_params, callback, ucp_request_param_t, cb.send);
SAME_FIELD(ucx_request_params, user, ucp_request_param_t, user_data);
SAME_FIELD(ucx_request_params, memory_type, ucp_request_param_t, memory_type);
SAME_FIELD(ucx_request_params, memory, ucp_request_param_t, memh);
SAME_FIELD(ucx_completion, callback, uct_completion_t, func);
SAME_FIELD(ucx_completion, count, uct_completion_t, count);
SAME_FIELD(ucx_completion, status, uct_completion_t, status);
SAME_FIELD(ucx_tag_facts, tag, ucp_tag_recv_info_t, sender_tag);
SAME_FIELD(ucx_tag_facts, bytes, ucp_tag_recv_info_t, length);
SAME_FIELD(ucx_map_params, mask, ucp_mem_map_params_t, field_mask);
SAME_FIELD(ucx_map_params, address, ucp_mem_map_params_t, address);
SAME_FIELD(ucx_map_params, bytes, ucp_mem_map_params_t, length);
SAME_FIELD(ucx_map_params, memory_type, ucp_mem_map_params_t, memory_type);
SAME_FIELD(ucx_hook_options, log_level, ucm_global_config_t, log_level);
SAME_FIELD(ucx_hook_options, are_enabled, ucm_global_config_t, enable_events);
// UCX writes or copies the whole of these.
static_assert(sizeof(ucx_tag_facts) == sizeof(ucp_tag_recv_info_t));
static_assert(sizeof(ucx_hook_options) >= sizeof(ucm_global_config_t));

SAME_FUNCTION(ucp_get_version);
SAME_FUNCTION(ucp_config_read);
SAME_FUNCTION(ucp_config_modify);
SAME_FUNCTION(ucp_config_release);
SAME_FUNCTION(ucp_init_version);
SAME_FUNCTION(ucp_context_query);
SAME_FUNCTION(ucp_context_print_info);
SAME_FUNCTION(ucp_cleanup);
SAME_FUNCTION(ucp_worker_create);
SAME_FUNCTION(ucp_worker_query);
SAME_FUNCTION(ucp_worker_release_address);
SAME_FUNCTION(ucp_worker_set_am_recv_handler);
SAME_FUNCTION(ucp_worker_get_efd);
SAME_FUNCTION(ucp_worker_progress);
SAME_FUNCTION(ucp_worker_arm);
SAME_FUNCTION(ucp_worker_destroy);
SAME_FUNCTION(ucp_ep_create);
SAME_FUNCTION(ucp_ep_flush_nbx);
SAME_FUNCTION(ucp_ep_close_nbx);
SAME_FUNCTION(ucp_am_send_nbx);
SAME_FUNCTION(ucp_tag_send_nbx);
SAME_FUNCTION(ucp_tag_probe_nb);
SAME_FUNCTION(ucp_tag_msg_recv_nbx);
SAME_FUNCTION(ucp_get_nbx);
SAME_FUNCTION(ucp_request_free);
SAME_FUNCTION(ucp_mem_map);
SAME_FUNCTION(ucp_mem_unmap);
SAME_FUNCTION(ucp_rkey_pack);
SAME_FUNCTION(ucp_rkey_buffer_release);
SAME_FUNCTION(ucp_ep_rkey_unpack);
SAME_FUNCTION(ucp_rkey_destroy);
SAME_FUNCTION(ucs_status_string);
SAME_FUNCTION(ucs_log_push_handler);
SAME_FUNCTION(ucs_async_remove_handler);
SAME_FUNCTION(ucs_debug_disable_signal);
static_assert(sizeof(ucx_functions) == 35 * sizeof(void *), "a function is not listed");

} // namespace

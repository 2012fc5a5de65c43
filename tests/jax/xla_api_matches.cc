// Compiles only if the handlers' declarations agree with the c_api.h on the include path.
#include <cstddef>

#include "xla/ffi/api/c_api.h"
#include "xla_api.h"

#define SAME(ours, our_field, theirs, their_field)                                                 \
    static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&                    \
                  sizeof(ours::our_field) == sizeof(theirs::their_field))
#define EQUAL(ours, theirs) static_assert(int{ours} == int{theirs})

EQUAL(XLA_VERSION_MAJOR, XLA_FFI_API_MAJOR);
static_assert(XLA_VERSION_MINOR <= XLA_FFI_API_MINOR);
EQUAL(XLA_EXTENSION_METADATA, XLA_FFI_Extension_Metadata);
EQUAL(XLA_ATTRIBUTE_ARRAY, XLA_FFI_AttrType_ARRAY);
EQUAL(XLA_ATTRIBUTE_STRING, XLA_FFI_AttrType_STRING);
EQUAL(XLA_INT64, XLA_FFI_DataType_S64);
EQUAL(XLA_FLOAT64, XLA_FFI_DataType_F64);
EQUAL(XLA_INVALID_ARGUMENT, XLA_FFI_Error_Code_INVALID_ARGUMENT);
EQUAL(XLA_DEADLINE_EXCEEDED, XLA_FFI_Error_Code_DEADLINE_EXCEEDED);
EQUAL(XLA_FAILED_PRECONDITION, XLA_FFI_Error_Code_FAILED_PRECONDITION);
EQUAL(XLA_ABORTED, XLA_FFI_Error_Code_ABORTED);
static_assert(sizeof(XLA_FFI_AttrType) == sizeof(int));

SAME(xla_metadata_extension, base.type, XLA_FFI_Metadata_Extension, extension_base.type);
SAME(xla_metadata_extension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(xla_version, major, XLA_FFI_Api_Version, major_version);
SAME(xla_version, minor, XLA_FFI_Api_Version, minor_version);
SAME(xla_metadata, version, XLA_FFI_Metadata, api_version);
SAME(xla_metadata, traits, XLA_FFI_Metadata, traits);

SAME(xla_buffer, data, XLA_FFI_Buffer, data);
SAME(xla_text, start, XLA_FFI_ByteSpan, ptr);
SAME(xla_text, length, XLA_FFI_ByteSpan, len);
SAME(xla_array, dtype, XLA_FFI_Array, dtype);
SAME(xla_array, count, XLA_FFI_Array, size);
SAME(xla_array, data, XLA_FFI_Array, data);
SAME(xla_buffers, count, XLA_FFI_Args, size);
SAME(xla_buffers, buffers, XLA_FFI_Args, args);
SAME(xla_buffers, count, XLA_FFI_Rets, size);
SAME(xla_buffers, buffers, XLA_FFI_Rets, rets);
SAME(xla_attributes, count, XLA_FFI_Attrs, size);
SAME(xla_attributes, types, XLA_FFI_Attrs, types);
SAME(xla_attributes, names, XLA_FFI_Attrs, names);
SAME(xla_attributes, values, XLA_FFI_Attrs, attrs);

SAME(xla_error_request, message, XLA_FFI_Error_Create_Args, message);
SAME(xla_error_request, code, XLA_FFI_Error_Create_Args, errc);
SAME(xla_stream_request, context, XLA_FFI_Stream_Get_Args, ctx);
SAME(xla_stream_request, stream, XLA_FFI_Stream_Get_Args, stream);
SAME(xla_api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(xla_api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);

SAME(xla_frame, extensions, XLA_FFI_CallFrame, extension_start);
SAME(xla_frame, api, XLA_FFI_CallFrame, api);
SAME(xla_frame, context, XLA_FFI_CallFrame, ctx);
SAME(xla_frame, operands, XLA_FFI_CallFrame, args);
SAME(xla_frame, results, XLA_FFI_CallFrame, rets);
SAME(xla_frame, attributes, XLA_FFI_CallFrame, attrs);

package ddp

// #include "bridge.h"
import "C"

import (
	"fmt"
	"math"
	"reflect"
	"runtime"
	"unsafe"
)

// F16 holds the bits of an IEEE half-precision number. [Pass.Copy] converts to and from float32.
type F16 uint16

// BF16 holds the bits of a bfloat16 number.
type BF16 uint16

// Element is a type that libddp can reduce.
type Element interface {
	~float32 | ~float64 | ~int8 | ~uint8 | ~int32 | ~int64 | F16 | BF16
}

// A DType names an element type at run time.
type DType int32

// The element types.
const (
	Float32  DType = C.DDP_FLOAT32
	Float64  DType = C.DDP_FLOAT64
	Float16  DType = C.DDP_FLOAT16
	BFloat16 DType = C.DDP_BFLOAT16
	Int8     DType = C.DDP_INT8
	Uint8    DType = C.DDP_UINT8
	Int32    DType = C.DDP_INT32
	Int64    DType = C.DDP_INT64
)

// DTypeOf returns the DType of T.
func DTypeOf[T Element]() DType {
	switch reflect.TypeFor[T]().Kind() {
	case reflect.Float32:
		return Float32
	case reflect.Float64:
		return Float64
	case reflect.Int8:
		return Int8
	case reflect.Uint8:
		return Uint8
	case reflect.Int32:
		return Int32
	case reflect.Int64:
		return Int64
	}
	if _, is := any(T(0)).(F16); is {
		return Float16
	}
	return BFloat16
}

// Size returns the bytes of an element, or 0 for an unknown type.
func (d DType) Size() int {
	if versionError != nil {
		return 0
	}
	return int(C.ddp_dtype_size(C.ddp_dtype(d)))
}

func (d DType) String() string {
	if d.Size() == 0 {
		return fmt.Sprintf("DType(%d)", int32(d))
	}
	return C.GoString(C.ddp_dtype_name(C.ddp_dtype(d)))
}

// An Op is a reduction.
type Op int32

// The reductions. Those from BitAnd on are for integers.
const (
	Sum        Op = C.DDP_SUM
	Avg        Op = C.DDP_AVG
	Prod       Op = C.DDP_PROD
	Min        Op = C.DDP_MIN
	Max        Op = C.DDP_MAX
	BitAnd     Op = C.DDP_BIT_AND
	BitOr      Op = C.DDP_BIT_OR
	BitXor     Op = C.DDP_BIT_XOR
	LogicalAnd Op = C.DDP_LOGICAL_AND
	LogicalOr  Op = C.DDP_LOGICAL_OR
	LogicalXor Op = C.DDP_LOGICAL_XOR
)

func addressOf[T Element](values []T) *C.char {
	if len(values) == 0 {
		return nil
	}
	return (*C.char)(unsafe.Pointer(&values[0]))
}

// narrow saturates, so that a rank or an index that is out of range cannot wrap into it.
func narrow(value int) C.int32_t {
	return C.int32_t(min(max(value, math.MinInt32), math.MaxInt32))
}

func flag(is bool) C.int32_t {
	if is {
		return 1
	}
	return 0
}

// A loan is what the library may point to until it is ended: C memory, and pinned Go memory.
type loan struct {
	blocks []unsafe.Pointer
	pins   runtime.Pinner
}

// allocate returns zeroed C memory.
func (l *loan) allocate(bytes int) unsafe.Pointer {
	block := C.malloc(C.size_t(bytes + 1))
	clear(unsafe.Slice((*byte)(block), bytes+1))
	l.blocks = append(l.blocks, block)
	return block
}

// text returns a C string, or nil for the empty one.
func (l *loan) text(value string) *C.char {
	if value == "" {
		return nil
	}
	copied := C.CString(value)
	l.blocks = append(l.blocks, unsafe.Pointer(copied))
	return copied
}

func (l *loan) pin(data *C.char) *C.char {
	if data != nil {
		l.pins.Pin(data)
	}
	return data
}

func (l *loan) end() {
	l.pins.Unpin()
	for _, block := range l.blocks {
		C.free(block)
	}
	l.blocks = nil
}

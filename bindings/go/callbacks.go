package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/cgo"
	"unsafe"
)

// guarded runs the user's code. A panic must not unwind through the library's frames.
func guarded(what string, run func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%s panicked: %v", what, value)
		}
	}()
	return run()
}

//export ddpGoInterrupted
func ddpGoInterrupted(handle C.uintptr_t) C.int32_t {
	if cgo.Handle(handle).Value().(*waiter).isInterrupted() {
		return 1
	}
	return 0
}

type storeInUse struct {
	Store
	err error
}

func useStore(handle C.uintptr_t, use func(Store) error) C.ddp_status {
	store := cgo.Handle(handle).Value().(*storeInUse)
	if err := guarded("the store", func() error { return use(store.Store) }); err != nil {
		store.err = err
		return C.DDP_ERROR_SYSTEM
	}
	return C.DDP_OK
}

//export ddpGoStoreSet
func ddpGoStoreSet(handle C.uintptr_t, key, value *C.char, bytes C.size_t) C.ddp_status {
	return useStore(handle, func(store Store) error {
		return store.Set(C.GoString(key), C.GoBytes(unsafe.Pointer(value), C.int(bytes)))
	})
}

//export ddpGoStoreGet
func ddpGoStoreGet(handle C.uintptr_t, key, value *C.char, capacity C.size_t,
	bytes *C.size_t) C.ddp_status {
	var stored []byte
	var found bool
	status := useStore(handle, func(store Store) (err error) {
		stored, found, err = store.Get(C.GoString(key))
		return err
	})
	if status == C.DDP_OK && !found {
		return C.DDP_PENDING
	}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(value)), capacity), stored)
	*bytes = C.size_t(len(stored))
	return status
}

//export ddpGoBucket
func ddpGoBucket(handle C.uintptr_t, bucket C.int32_t) {
	b := cgo.Handle(handle).Value().(*Buckets)
	err := guarded("OnBucket", func() error {
		b.options.OnBucket(int(bucket))
		return nil
	})
	if err != nil {
		b.callbackError.CompareAndSwap(nil, &err)
		_ = b.comm.Abort(err.Error()) // fails only if it is closed
	}
}

//export ddpGoReduce
func ddpGoReduce(handle C.uintptr_t, bucket *C.ddp_region) C.ddp_status {
	b := cgo.Handle(handle).Value().(*Buckets)
	err := guarded("Reduce", func() error { return b.options.Reduce(regionOf(bucket)) })
	if err != nil {
		b.callbackError.CompareAndSwap(nil, &err)
		return C.DDP_ERROR_SYSTEM
	}
	return C.DDP_OK
}

//export ddpGoComplete
func ddpGoComplete(handle C.uintptr_t, status C.ddp_status) {
	w := cgo.Handle(handle).Value().(*Work)
	cgo.Handle(handle).Delete()
	w.complete(errorOf(status))
	w.leave()
}

//export ddpGoLog
func ddpGoLog(level C.ddp_log_level, message *C.char) {
	severity := slog.LevelWarn
	if level == C.DDP_LOG_DEBUG {
		severity = slog.LevelDebug
	}
	// There is nowhere to report a logger's panic.
	_ = guarded("the logger", func() error {
		if to := logger.Load(); to != nil {
			to.Log(context.Background(), severity, C.GoString(message))
		}
		return nil
	})
}

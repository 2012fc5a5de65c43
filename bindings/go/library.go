// Package ddp is the Go binding of libddp, a library for distributed training.
//
// [Join] connects a process to the other ranks of its job. Functions such as [Allreduce] describe
// a [Call] on slices, which [Comm.Run] carries out and [Comm.Start] begins in the background.
// [Buckets] reduces a model's gradients while the backward pass goes on.
//
// All ranks must make the same collective calls in the same order. The comments in ddp_abi.h are
// the reference for what each call does.
package ddp

// #cgo pkg-config: ddp
// #include "bridge.h"
import "C"

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
)

// versionError stands in the way of every call but ddp_version, since an older library may lack
// the function.
var versionError = checkVersion(int(C.ddp_version()))

func checkVersion(found int) error {
	const needed = C.DDP_VERSION_MAJOR*1_000_000 + C.DDP_VERSION_MINOR*1000
	if found/1_000_000 == C.DDP_VERSION_MAJOR && found >= needed {
		return nil
	}
	return failf(ErrUnsupported, "The loaded libddp is version %s, but this program needs %s or a "+
		"later %d.x. Install that, or point LD_LIBRARY_PATH at it.",
		formatVersion(found), formatVersion(needed), C.DDP_VERSION_MAJOR)
}

func formatVersion(version int) string {
	return fmt.Sprintf("%d.%d.%d", version/1_000_000, version/1000%1000, version%1000)
}

// Version returns the version of the loaded library, such as "1.0.0".
func Version() string { return formatVersion(int(C.ddp_version())) }

// Info says what the loaded library can do.
type Info struct {
	Version                        string
	SharedMemory, UCX, CUDAKernels bool
	Kernels                        string // the CPU kernels that a new communicator would use
	AvailableKernels, Transports   []string
}

// GetInfo describes the loaded library.
func GetInfo() (Info, error) {
	info := C.ddp_info{struct_size: C.sizeof_ddp_info}
	if err := try(func() C.ddp_status { return C.ddp_get_info(&info) }); err != nil {
		return Info{}, err
	}
	return Info{
		Version:          C.GoString(info.version),
		SharedMemory:     info.capabilities&C.DDP_CAPABILITY_SHARED_MEMORY != 0,
		UCX:              info.capabilities&C.DDP_CAPABILITY_UCX != 0,
		CUDAKernels:      info.capabilities&C.DDP_CAPABILITY_CUDA_KERNELS != 0,
		Kernels:          C.GoString(info.kernels),
		AvailableKernels: strings.Fields(C.GoString(info.available_kernels)),
		Transports:       strings.Fields(C.GoString(info.transports)),
	}, nil
}

// A Setting is one of the LIBDDP_* environment variables.
type Setting struct {
	Name, Value, Default, Meaning string
	IsSet                         bool
}

// Settings lists all settings.
func Settings() ([]Setting, error) {
	if versionError != nil {
		return nil, versionError
	}
	var settings []Setting
	for index := range C.ddp_setting_count() {
		s := C.ddp_setting{struct_size: C.sizeof_ddp_setting}
		if err := try(func() C.ddp_status { return C.ddp_get_setting(index, &s) }); err != nil {
			return nil, err
		}
		settings = append(settings, Setting{C.GoString(s.name), C.GoString(s.value),
			C.GoString(s.default_value), C.GoString(s.meaning), s.value != nil})
	}
	return settings, nil
}

var (
	logger     atomic.Pointer[slog.Logger]
	loggerLock sync.Mutex
)

// SetLogger sends the library's warnings and debug messages to a logger, whose handler must not
// call this package. Nil restores standard error.
func SetLogger(to *slog.Logger) {
	if versionError != nil {
		return
	}
	loggerLock.Lock()
	defer loggerLock.Unlock()
	logger.Store(to)
	C.bridge_set_log(to != nil)
}

package ddp

// #include "bridge.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
)

// A Status is a kind of failure, for errors.Is.
type Status int32

// The statuses of ddp_abi.h.
const (
	ErrStepCancelled Status = C.DDP_CANCELLED
	ErrArgument      Status = C.DDP_ERROR_ARGUMENT
	ErrState         Status = C.DDP_ERROR_STATE
	ErrSetting       Status = C.DDP_ERROR_SETTING
	ErrUnsupported   Status = C.DDP_ERROR_UNSUPPORTED
	ErrResource      Status = C.DDP_ERROR_RESOURCE
	ErrSystem        Status = C.DDP_ERROR_SYSTEM
	ErrTimeout       Status = C.DDP_ERROR_TIMEOUT
	ErrPeerLost      Status = C.DDP_ERROR_PEER_LOST
	ErrMismatch      Status = C.DDP_ERROR_MISMATCH
	ErrInterrupted   Status = C.DDP_ERROR_INTERRUPTED
	ErrAborted       Status = C.DDP_ERROR_ABORTED
	ErrForked        Status = C.DDP_ERROR_FORKED
	ErrExcluded      Status = C.DDP_ERROR_EXCLUDED
	ErrNotFinite     Status = C.DDP_ERROR_NOT_FINITE
	ErrDevice        Status = C.DDP_ERROR_DEVICE
)

// ErrClosed is the cause of an error from a value that is closed or nil.
var ErrClosed = errors.New("closed")

// Error returns the constant's name in C, such as "DDP_ERROR_TIMEOUT".
func (s Status) Error() string {
	if versionError != nil {
		return fmt.Sprintf("libddp's status %d", int32(s))
	}
	return C.GoString(C.ddp_status_name(C.ddp_status(s)))
}

// An Error is a failed call. errors.Is matches both its Status and its Cause.
type Error struct {
	Status  Status
	Message string
	Cause   error // a context's error, ErrClosed, the error of a callback, or nil
}

func (e *Error) Error() string {
	if e.Cause == nil || e.Cause == ErrClosed {
		return e.Message
	}
	return fmt.Sprintf("%s (%v)", e.Message, e.Cause)
}

// Unwrap returns the status and the cause.
func (e *Error) Unwrap() []error {
	if e.Cause == nil {
		return []error{e.Status}
	}
	return []error{e.Status, e.Cause}
}

func failf(status Status, format string, arguments ...any) error {
	return &Error{Status: status, Message: fmt.Sprintf(format, arguments...)}
}

func closedError(what string) error {
	return &Error{ErrState, "The " + what + " is closed or nil. Make a new one.", ErrClosed}
}

// because gives an error of this package a cause, unless it has one.
func because(err, cause error) error {
	if failed, ok := err.(*Error); ok && cause != nil && failed.Cause == nil {
		return &Error{failed.Status, failed.Message, cause}
	}
	return err
}

// errorOf must run on the thread that got the status, which holds the message.
func errorOf(status C.ddp_status) error {
	switch status {
	case C.DDP_OK:
		return nil
	case C.DDP_PENDING:
		return errPending
	}
	return &Error{Status: Status(status), Message: C.GoString(C.ddp_last_error())}
}

// errPending never leaves the package.
var errPending = errors.New("pending")

// try calls the library, and keeps the goroutine on its thread until it has the message.
func try(call func() C.ddp_status) error {
	if versionError != nil {
		return versionError
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return errorOf(call())
}

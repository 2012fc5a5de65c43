package ddp

// #include "bridge.h"
import "C"

import (
	"sync"
	"unsafe"
)

// A Scaler holds a loss scale, and adapts it to the steps' statistics. Any goroutine may use it.
type Scaler struct {
	lock   sync.Mutex
	handle *C.ddp_scaler
}

// ScalerState is all of a scaler but the scale, as in ddp_scaler_state. Zero means the default.
type ScalerState struct {
	GrowthFactor, BackoffFactor          float64
	MinScale, MaxScale                   float64
	GrowthInterval, GoodSteps, Overflows int64
	Hysteresis                           int
	IsStatic                             bool
}

func (s ScalerState) toC() *C.ddp_scaler_state {
	return &C.ddp_scaler_state{struct_size: C.sizeof_ddp_scaler_state,
		growth_factor: C.double(s.GrowthFactor), backoff_factor: C.double(s.BackoffFactor),
		min_scale: C.double(s.MinScale), max_scale: C.double(s.MaxScale),
		growth_interval: C.int64_t(s.GrowthInterval), good_steps: C.int64_t(s.GoodSteps),
		overflows: C.int64_t(s.Overflows), hysteresis: narrow(s.Hysteresis),
		is_static: flag(s.IsStatic)}
}

// NewScaler makes a scaler, which must be closed. A usual first scale is 65536.
func NewScaler(scale float64, state ScalerState) (*Scaler, error) {
	var handle *C.ddp_scaler
	err := try(func() C.ddp_status {
		return C.ddp_scaler_create(C.double(scale), state.toC(), &handle)
	})
	if err != nil {
		return nil, err
	}
	return &Scaler{handle: handle}, nil
}

// enter takes the lock, unless it fails.
func (s *Scaler) enter() error {
	if s != nil {
		if s.lock.Lock(); s.handle != nil {
			return nil
		}
		s.lock.Unlock()
	}
	return closedError("scaler")
}

func (s *Scaler) try(call func() C.ddp_status) error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.lock.Unlock()
	return try(call)
}

// Close frees the scaler. Closing twice does nothing.
func (s *Scaler) Close() error {
	if s.enter() != nil {
		return nil
	}
	defer s.lock.Unlock()
	handle := s.handle
	s.handle = nil
	return try(func() C.ddp_status { return C.ddp_scaler_destroy(handle) })
}

// Scale returns what to multiply the loss by, or 0 once the scaler is closed.
func (s *Scaler) Scale() float64 {
	if s.enter() != nil {
		return 0
	}
	defer s.lock.Unlock()
	return float64(C.ddp_scaler_scale(s.handle))
}

// Update counts a step. It returns ErrNotFinite if steps overflow with the scale at its floor.
func (s *Scaler) Update(statistics Statistics) error {
	return s.try(func() C.ddp_status { return C.ddp_scaler_update(s.handle, statistics.toC()) })
}

// State returns all but the scale.
func (s *Scaler) State() (ScalerState, error) {
	c := ScalerState{}.toC()
	err := s.try(func() C.ddp_status { return C.ddp_scaler_get_state(s.handle, c) })
	return ScalerState{float64(c.growth_factor), float64(c.backoff_factor), float64(c.min_scale),
		float64(c.max_scale), int64(c.growth_interval), int64(c.good_steps), int64(c.overflows),
		int(c.hysteresis), c.is_static != 0}, err
}

// SetState replaces the scale and the state.
func (s *Scaler) SetState(scale float64, state ScalerState) error {
	return s.try(func() C.ddp_status {
		return C.ddp_scaler_set_state(s.handle, C.double(scale), state.toC())
	})
}

// MarshalBinary returns the scale and the state in a form that any later libddp loads.
func (s *Scaler) MarshalBinary() (saved []byte, err error) {
	err = s.try(func() C.ddp_status {
		var bytes C.size_t
		if status := C.ddp_scaler_save(s.handle, nil, 0, &bytes); status != C.DDP_OK {
			return status
		}
		saved = make([]byte, bytes)
		return C.ddp_scaler_save(s.handle, unsafe.Pointer(&saved[0]), bytes, &bytes)
	})
	return saved, err
}

// UnmarshalBinary loads that form into a scaler from NewScaler.
func (s *Scaler) UnmarshalBinary(saved []byte) error {
	copied := C.CBytes(saved)
	defer C.free(copied)
	return s.try(func() C.ddp_status {
		return C.ddp_scaler_load(s.handle, copied, C.size_t(len(saved)))
	})
}

// Move puts the scaler on a GPU for good, and returns where its float32 scale lies there.
func (s *Scaler) Move(stream Stream) (scale unsafe.Pointer, err error) {
	var lent loan
	defer lent.end()
	var moved *C.float
	err = s.try(func() C.ddp_status {
		return C.ddp_scaler_move(s.handle, lent.options(&stream), &moved)
	})
	return unsafe.Pointer(moved), err
}

// UpdateOnDevice counts a step in a stream, so that the host does not wait.
func (s *Scaler) UpdateOnDevice(statistics DeviceStatistics, stream Stream) error {
	var lent loan
	defer lent.end()
	return s.try(func() C.ddp_status {
		return C.ddp_scaler_update_on_device(s.handle, (*C.ddp_device_statistics)(statistics),
			lent.options(&stream))
	})
}

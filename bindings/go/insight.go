package ddp

// #include "bridge.h"
import "C"

import "time"

// A Failure is the first error of a communicator, which stays.
type Failure struct {
	Status    Status
	Rank      int    // that caused it, or -1
	Number    uint64 // of the operation, from 1; 0 if none was running
	Operation string
	Message   string
}

// Failure returns nil while nothing has failed.
func (c *Comm) Failure() (*Failure, error) {
	var failure *Failure
	err := c.try(func() C.ddp_status {
		f := C.ddp_failure{struct_size: C.sizeof_ddp_failure}
		status := C.ddp_comm_failure(c.handle, &f)
		if f.status != C.DDP_OK {
			failure = &Failure{Status(f.status), int(f.rank), uint64(f.number),
				C.GoString(f.operation), C.GoString(f.message)}
		}
		return status
	})
	return failure, err
}

// Counters are this rank's totals, as in ddp_counters.
type Counters struct {
	Operations, BytesRead, BytesWritten    uint64
	NetworkBytesSent, NetworkBytesReceived uint64
	Waiting, Overlapped, ForSlowest        time.Duration
	SlowestRank, Running                   int
}

func durationOf(seconds C.double) time.Duration {
	return time.Duration(float64(seconds) * float64(time.Second))
}

// Counters returns the totals since the communicator was made.
func (c *Comm) Counters() (Counters, error) {
	n := C.ddp_counters{struct_size: C.sizeof_ddp_counters}
	err := c.try(func() C.ddp_status { return C.ddp_comm_counters(c.handle, &n) })
	return Counters{
		Operations:           uint64(n.operations),
		BytesRead:            uint64(n.bytes_read),
		BytesWritten:         uint64(n.bytes_written),
		NetworkBytesSent:     uint64(n.network_bytes_sent),
		NetworkBytesReceived: uint64(n.network_bytes_received),
		Waiting:              durationOf(n.seconds_waiting),
		Overlapped:           durationOf(n.seconds_overlapped),
		ForSlowest:           durationOf(n.seconds_for_slowest),
		SlowestRank:          int(n.slowest_rank),
		Running:              int(n.running),
	}, err
}

// An Operation is an entry of the history, as in ddp_operation.
type Operation struct {
	Name, Label              string
	Number, BucketSet, Count uint64
	Start                    time.Time
	Duration                 time.Duration
	IsRunning                bool
	Err                      error // a Status, if it failed
	DType                    DType
	Op                       Op
	Peer, Tag, Communicator  int
}

func operationOf(o *C.ddp_operation) Operation {
	operation := Operation{
		Name: C.GoString(o.name), Label: C.GoString(&o.label[0]),
		Number: uint64(o.number), BucketSet: uint64(o.bucket_set), Count: uint64(o.count),
		Start: time.Unix(0, 0).Add(durationOf(o.start)), Duration: durationOf(o.seconds),
		IsRunning: o.status == C.DDP_PENDING, DType: DType(o.dtype), Op: Op(o.op),
		Peer: int(o.peer), Tag: int(o.tag), Communicator: int(o.communicator),
	}
	if o.status != C.DDP_OK && !operation.IsRunning {
		operation.Err = Status(o.status)
	}
	return operation
}

// History returns this rank's last operations, oldest first. It works while another goroutine is
// stuck in one.
func (c *Comm) History() ([]Operation, error) {
	var count C.size_t
	err := c.try(func() C.ddp_status { return C.ddp_comm_history(c.handle, nil, 0, &count) })
	if err != nil || count == 0 {
		return nil, err
	}
	kept := make([]C.ddp_operation, count)
	kept[0].struct_size = C.sizeof_ddp_operation
	err = c.try(func() C.ddp_status {
		return C.ddp_comm_history(c.handle, &kept[0], count, &count)
	})
	if err != nil {
		return nil, err
	}
	history := make([]Operation, count)
	for i := range history {
		history[i] = operationOf(&kept[i])
	}
	return history, nil
}

// WriteTimeline writes the history to a JSON file that Perfetto opens.
func (c *Comm) WriteTimeline(path string) error {
	var lent loan
	defer lent.end()
	return c.try(func() C.ddp_status { return C.ddp_comm_write_timeline(c.handle, lent.text(path)) })
}

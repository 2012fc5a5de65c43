package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"sync"
)

// A Server serves the parameter server and BytePS strategies on a thread of its own. Any goroutine
// may use it.
type Server struct {
	lock    sync.Mutex
	handle  *C.ddp_server
	address string
}

// ServerOptions are as ddp_server_options. Zero means the default.
type ServerOptions struct {
	Address string // "host:port", where port 0 takes a free one, or "@name"
	Token   string
}

// ServerLoad is what a server has done so far, and its memory for optimizers' state now.
type ServerLoad struct {
	OpenSets, ServedSets, BytesReceived, BytesSent, StateBytes uint64
}

// NewServer starts a server, which must be closed.
func NewServer(options ServerOptions) (*Server, error) {
	var lent loan
	defer lent.end()
	chosen := C.ddp_server_options{struct_size: C.sizeof_ddp_server_options,
		address: lent.text(options.Address), token: lent.text(options.Token)}
	var handle *C.ddp_server
	if err := try(func() C.ddp_status { return C.ddp_server_create(&chosen, &handle) }); err != nil {
		return nil, err
	}
	return &Server{handle: handle, address: C.GoString(C.ddp_server_address(handle))}, nil
}

// Address returns what the workers give in BucketOptions.Servers.
func (s *Server) Address() string { return s.address }

// Load returns the server's sets, traffic and memory.
func (s *Server) Load() (ServerLoad, error) {
	s.lock.Lock()
	defer s.lock.Unlock()
	if s.handle == nil {
		return ServerLoad{}, closedError("server")
	}
	raw := C.ddp_server_load{struct_size: C.sizeof_ddp_server_load}
	err := try(func() C.ddp_status { return C.ddp_server_get_load(s.handle, &raw) })
	return ServerLoad{uint64(raw.open_sets), uint64(raw.served_sets), uint64(raw.bytes_received),
		uint64(raw.bytes_sent), uint64(raw.state_bytes)}, err
}

// Close stops the server, and sets that still use it fail. Closing twice does nothing.
func (s *Server) Close() error {
	if s == nil {
		return nil
	}
	s.lock.Lock()
	defer s.lock.Unlock()
	handle := s.handle
	s.handle = nil
	return try(func() C.ddp_status { return C.ddp_server_destroy(handle) })
}

// Settle waits until all living workers have called it, and gives them the same parameters. It does
// nothing if the staleness is 0.
func (b *Buckets) Settle(ctx context.Context) error {
	return b.block(ctx, func() C.ddp_status { return C.ddp_buckets_settle(b.handle) })
}

// LostWorkers returns the ranks that have died or failed while the others trained on.
func (b *Buckets) LostWorkers() ([]int, error) {
	raw := make([]C.int32_t, b.comm.Size()+1)
	var count C.size_t
	err := b.try(func() C.ddp_status {
		return C.ddp_buckets_lost_workers(b.handle, &raw[0], C.size_t(len(raw)), &count)
	})
	var ranks []int
	for _, rank := range raw[:count] {
		ranks = append(ranks, int(rank))
	}
	return ranks, err
}

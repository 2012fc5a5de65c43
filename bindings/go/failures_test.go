package ddp_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"libddp/ddp"
)

func TestAKilledPeerIsNamedAndTheRestGoOn(t *testing.T) {
	job{size: 3, lastDies: true}.run(t, func(c *ddp.Comm) {
		if c.Rank() == 2 {
			await(t, "started 0")
			await(t, "started 1")
			ok(t, syscall.Kill(os.Getpid(), syscall.SIGKILL))
			select {}
		}
		values := []float64{1}
		work := must(c.Start(ddp.Allreduce(values, values, ddp.Sum)))
		announce(t, fmt.Sprint("started ", c.Rank()))
		if c.Rank() == 0 {
			<-work.Done() // so the message is the one that the callback has read
		}
		fails(t, work.Wait(ctx), ddp.ErrPeerLost, "ank 2")
		fails(t, c.Run(ctx, ddp.Barrier()), ddp.ErrPeerLost, "ank 2")
		failure := must(c.Failure())
		equal(t, []any{failure.Status, failure.Rank}, []any{ddp.ErrPeerLost, 2})

		survivors, furthest, err := c.Shrink(ctx, int64(c.Rank()), 0)
		ok(t, err)
		defer survivors.Close()
		values[0] = 1
		ok(t, survivors.Run(ctx, ddp.Allreduce(values, values, ddp.Sum)))
		equal(t, []any{values[0], furthest}, []any{2.0, 1})
	})
}

func TestLengthsThatDifferBetweenRanks(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		values := make([]float32, 317+c.Rank())
		fails(t, c.Run(ctx, ddp.Allreduce(values, values, ddp.Sum)), ddp.ErrMismatch, "317", "318")
	})
}

func TestAMessageOfAnotherLength(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		if c.Rank() == 0 {
			_ = c.Run(ctx, ddp.Send(make([]int8, 317), 1, 0)) // may complete before the failure
			await(t, "received")
			return
		}
		fails(t, c.Run(ctx, ddp.Recv(make([]int8, 318), 0, 0)), ddp.ErrMismatch, "317", "318")
		announce(t, "received")
	})
}

func TestOneRanksMisuseReachesTheOthers(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		err := c.Run(ctx, ddp.Allreduce(make([]float32, 4), make([]float32, 4-c.Rank()), ddp.Sum))
		fails(t, err, []error{ddp.ErrMismatch, ddp.ErrArgument}[c.Rank()], "out has 3 elements")
		announce(t, fmt.Sprint("failed ", c.Rank()))
		await(t, fmt.Sprint("failed ", 1-c.Rank()))
	})
}

func TestMisuseOnAllRanksHarmsNothing(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		of := func(count int) []float32 { return make([]float32, count) }
		counts := func(counts ...int) ddp.Blocks { return ddp.Blocks{Counts: counts} }
		shared, me := of(5), c.Rank()
		for _, each := range []struct {
			call   ddp.Call
			phrase string
		}{
			{ddp.Call{}, "empty"},
			{ddp.Allreduce(of(4), nil, ddp.Sum), "out has 0 elements. Give it 4"},
			{ddp.Allreduce(shared[:4], shared[1:], ddp.Sum), "overlap"},
			{ddp.Allreduce(of(1), of(1), 99), "op 99"},
			{ddp.Allreduce(of(1), of(1), ddp.BitOr), "for integers"},
			{ddp.Broadcast(of(1), 1<<32), "root"},
			{ddp.Allgather(of(2), of(3)), "Give it 4"},
			{ddp.Reduce(of(2), of(1), ddp.Sum, me), "Give it 2"},
			{ddp.ReduceScatter(of(3), of(2), ddp.Sum), "in has 3"},
			{ddp.Gather(of(2), of(2), me), "Give it 4"},
			{ddp.Scatter(of(2), of(2), me), "Give it 4"},
			{ddp.Alltoall(of(3), of(3)), "multiple"},
			{ddp.Alltoall(of(4), of(2)), "Give it 4"},
			{ddp.Allgatherv(of(1), of(2), counts(1)), "1 counts"},
			{ddp.Allgatherv(of(2), of(3), counts(2, 2)), "block of rank 1"},
			{ddp.Allgatherv(of(1), of(4), counts(2, 2)), "in has 1"},
			{ddp.ReduceScatterv(of(4), counts(2, 2), of(1), ddp.Sum), "out has 1"},
			{ddp.Gatherv(of(1), of(2), counts(1, -1), me), "block of rank 1"},
			{ddp.Scatterv(of(2), ddp.Blocks{Counts: []int{1, 1}, Offsets: []int{0, 2}}, of(1), me), "element 2"},
			{ddp.Alltoallv(of(2), counts(1, 1), of(2), counts(1, 1<<63-1)), "block of rank 1"},
			{ddp.Send(of(1), 2, 0), "to"},
			{ddp.Send(of(1), 0, 1<<32), "tag"},
			{ddp.Barrier().Timeout(-time.Second), "timeout"},
		} {
			fails(t, c.Run(ctx, each.call), ddp.ErrArgument, each.phrase)
			fails(t, errorOf(c.Start(each.call)), ddp.ErrArgument, each.phrase)
			fails(t, c.RunGroup(ctx, ddp.Broadcast(of(1), 0), each.call), ddp.ErrArgument, each.phrase)
		}
		fails(t, errorOf(ddp.Alloc[int64](c, -1)), ddp.ErrArgument, "-1")
		fails(t, errorOf(c.Split(ctx, 1<<32, 0)), ddp.ErrArgument, "32 bits")
		ones := []int32{1}
		ok(t, c.Run(ctx, ddp.Allreduce(ones, ones, ddp.Sum)))
		equal(t, ones[0], 2)
	})
}

func TestClosedAndNilValuesGiveErrors(t *testing.T) {
	closed := alone(t)
	set, scaler := must(ddp.NewBuckets(closed, nil)), must(ddp.NewScaler(1, ddp.ScalerState{}))
	ok(t, errors.Join(closed.Close(), set.Close(), scaler.Close()))
	var all []error
	for _, c := range []*ddp.Comm{closed, nil, {}} {
		ok(t, c.Close())
		c.RequestStop()
		equal(t, []any{c.Host(0), c.JobRank(0), c.DeviceTransport()}, []any{-1, -1, ""})
		all = append(all, c.Run(ctx, ddp.Barrier()), errorOf(c.Start(ddp.Barrier())), c.RunGroup(ctx),
			errorOf(c.StartGroup()), errorOf(c.Split(ctx, 0, 0)), c.Abort(""), errorOf(c.History()),
			errorOf(ddp.Alloc[int8](c, 1)), errorOf(ddp.NewBuckets(c, nil)), c.CheckReplicas(ctx))
	}
	for _, b := range []*ddp.Buckets{set, nil, {}} {
		ok(t, b.Close())
		equal(t, b.Count(), -1)
		all = append(all, errorOf(b.Declare("w", 1, ddp.Float32)), b.Commit(ctx), b.Begin(1, 1, 1),
			b.Ready(0), b.Finish(ctx), errorOf(b.StartFinish()), errorOf(b.Gradient(0)),
			errorOf(b.Result()), b.Watch(0, ddp.Tensor{}))
	}
	for _, s := range []*ddp.Scaler{scaler, nil, {}} {
		ok(t, s.Close())
		equal(t, s.Scale(), 0)
		all = append(all, s.Update(ddp.Statistics{}), errorOf(s.MarshalBinary()))
	}
	all = append(all, errorOf(ddp.Pass{Unscale: scaler}.Scale(nil, 1)), (*ddp.Work)(nil).Wait(ctx))
	for _, err := range all {
		fails(t, err, ddp.ErrClosed)
		fails(t, err, ddp.ErrState, "closed")
	}
}

func TestCloseEndsCallsThatBlock(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		if c.Rank() == 1 {
			announce(t, "joined")
			await(t, "closed")
			return
		}
		await(t, "joined")
		blocked := make(chan error)
		go func() { blocked <- c.Run(ctx, ddp.Barrier()) }()
		eventually(t, isWaiting(c))
		ok(t, c.Close())
		fails(t, <-blocked, ddp.ErrClosed)
		announce(t, "closed")
	})
}

func TestCloseRacesWithCalls(t *testing.T) {
	c := alone(t)
	var callers sync.WaitGroup
	for range 4 {
		callers.Add(1)
		go func() {
			defer callers.Done()
			var err error
			for err == nil {
				err = c.Run(ctx, ddp.Barrier())
			}
			if !errors.Is(err, ddp.ErrClosed) && !errors.Is(err, ddp.ErrInterrupted) {
				t.Error(err)
			}
		}()
	}
	eventually(t, func() bool { return must(c.Counters()).Operations > 100 })
	ok(t, c.Close())
	callers.Wait()
}

func TestAContextEndsABlockedCallOnAllRanks(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		if c.Rank() == 1 {
			announce(t, "joined")
			eventually(t, func() bool { return must(c.Failure()) != nil })
			fails(t, c.Run(ctx, ddp.Barrier()), ddp.ErrInterrupted, "ank 0")
			announce(t, "seen")
			return
		}
		await(t, "joined")
		limited, cancel := context.WithCancel(ctx)
		blocked := make(chan error)
		go func() { blocked <- c.Run(limited, ddp.Barrier()) }()
		eventually(t, isWaiting(c))
		cancel()
		err := <-blocked
		fails(t, err, context.Canceled)
		fails(t, err, ddp.ErrInterrupted)
		await(t, "seen")
	})
}

func TestAContextThatHasEndedLeavesNoRankWaiting(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		if c.Rank() == 1 {
			announce(t, "joined")
			fails(t, c.Run(ctx, ddp.Barrier()), ddp.ErrAborted, "deadline exceeded")
			announce(t, "seen")
			return
		}
		await(t, "joined")
		past, cancel := context.WithTimeout(ctx, 0)
		defer cancel()
		fails(t, c.Run(past, ddp.Barrier()), context.DeadlineExceeded)
		await(t, "seen")
	})
}

func TestADeadlineEndsAJoin(t *testing.T) {
	limited, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	_, err := ddp.Join(limited, &ddp.Options{Size: 2, Store: folderStore(t.TempDir())})
	fails(t, err, context.DeadlineExceeded)
}

func TestACallsTimeoutNamesTheMissingRank(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		if c.Rank() == 1 {
			announce(t, "joined")
			await(t, "timed out")
			return
		}
		await(t, "joined")
		fails(t, c.Run(ctx, ddp.Barrier().Timeout(100*time.Millisecond)), ddp.ErrTimeout, "ank 1")
		announce(t, "timed out")
	})
}

type brokenStore func() error

func (b brokenStore) Set(string, []byte) error         { return b() }
func (b brokenStore) Get(string) ([]byte, bool, error) { return nil, false, b() }

func TestAStoresErrorOrPanicComesBack(t *testing.T) {
	join := func(store brokenStore) error {
		return errorOf(ddp.Join(ctx, &ddp.Options{Size: 2, Store: store}))
	}
	fails(t, join(func() error { return os.ErrPermission }), os.ErrPermission)
	fails(t, join(func() error { panic("out of order") }), ddp.ErrSystem, "out of order")
}

// The library keeps a message for each thread, and here many goroutines share few threads. The
// collector makes them change threads also between two calls into C.
func TestEachGoroutineGetsItsOwnMessage(t *testing.T) {
	c := alone(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	var callers sync.WaitGroup
	for caller := range 32 {
		callers.Add(1)
		go func() {
			defer callers.Done()
			own := 70000 + caller
			for round := range 400 {
				if round%100 == caller {
					runtime.GC()
				}
				for _, err := range []error{c.Run(ctx, ddp.Send([]int8{1}, own, 0)),
					errorOf(c.Subset(ctx, []int{own}))} {
					if err == nil || !strings.Contains(err.Error(), fmt.Sprint(own)) {
						t.Errorf("caller %d got %v", own, err)
						return
					}
				}
			}
		}()
	}
	callers.Wait()
}

package ddp_test

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"libddp/ddp"
)

func TestAWaitThatEndsHarmsNothing(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		values := []int32{1}
		if c.Rank() == 1 {
			await(t, "gave up")
			ok(t, c.Run(ctx, ddp.Allreduce(values, values, ddp.Sum)))
			return
		}
		work := must(c.Start(ddp.Allreduce(values, values, ddp.Sum)))
		limited, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		defer cancel()
		equal(t, work.Wait(limited), context.DeadlineExceeded)
		equal(t, must(work.Test()), false)
		announce(t, "gave up")

		var waiters sync.WaitGroup
		for range 4 {
			waiters.Add(1)
			go func() {
				defer waiters.Done()
				if err := work.Wait(ctx); err != nil || values[0] != 2 {
					t.Error(err, values)
				}
			}()
		}
		waiters.Wait()
		equal(t, must(work.Test()), true)
		ok(t, work.Wait(limited))
	})
}

func TestDroppedWorkKeepsItsSliceUntilItCompletes(t *testing.T) {
	const count = 1 << 16
	ranks(t, 2, func(c *ddp.Comm) {
		if c.Rank() == 1 {
			await(t, "collected")
			got := make([]int32, count)
			ok(t, c.Run(ctx, ddp.Broadcast(got, 0)))
			equal(t, []int32{got[1], got[count-1]}, []int32{1, count - 1})
			await(t, "freed")
			return
		}
		var isFreed atomic.Bool
		func() {
			values := make([]int32, count)
			for i := range values {
				values[i] = int32(i)
			}
			runtime.AddCleanup(&values[0], isFreed.Store, true)
			must(c.Start(ddp.Broadcast(values, 0)))
		}()
		for range 5 {
			runtime.GC()
			time.Sleep(5 * time.Millisecond)
		}
		equal(t, isFreed.Load(), false)
		announce(t, "collected")
		eventually(t, func() bool { runtime.GC(); return isFreed.Load() })
		announce(t, "freed")
	})
}

func TestCloseFailsPendingWork(t *testing.T) {
	c := alone(t)
	work := must(c.Start(ddp.Recv(make([]int8, 1), 0, 0)))
	ok(t, c.Close())
	<-work.Done()
	fails(t, work.Wait(ctx), ddp.ErrAborted, "destroyed")
}

// cgo panics if it is shown such memory as a void *.
func TestSlicesOfAStructWithPointers(t *testing.T) {
	c := alone(t)
	layer := &struct {
		name    *string
		in, out [2]float32
	}{name: new(string), in: [2]float32{1, 2}}
	call := ddp.Allreduce(layer.in[:], layer.out[:], ddp.Sum)
	ok(t, c.Run(ctx, call))
	ok(t, must(c.Start(call)).Wait(ctx))
	ok(t, c.RunGroup(ctx, call))
	tensor := ddp.TensorOf("out", layer.out[:])
	ok(t, c.CheckReplicas(ctx, tensor))
	must(ddp.Pass{}.Scale([]ddp.Tensor{tensor}, 2))
	equal(t, layer.out, [2]float32{2, 4})

	b := must(ddp.NewBuckets(c, nil))
	defer b.Close()
	must(b.Register(tensor))
	ok(t, b.Commit(ctx))
	ok(t, b.Watch(0, ddp.TensorOf("in", layer.in[:])))
}

func TestMuchWorkAtOnce(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		values := make([][]int64, 300)
		var pending []*ddp.Work
		for i := range values {
			values[i] = []int64{int64(i)}
			pending = append(pending, must(c.Start(ddp.Allreduce(values[i], values[i], ddp.Sum))))
		}
		runtime.GC()
		for i, work := range pending {
			ok(t, work.Wait(ctx))
			equal(t, values[i][0], int64(2*i))
		}
	})
}
